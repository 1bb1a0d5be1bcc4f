"""What the demo shows in a terminal, or in a log."""

import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from rich import box
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table

from lasar.evaluation import Scores

Item = TypeVar("Item")

COLUMNS = {
    "sr": "SR",
    "spl": "SPL",
    "ndtw": "nDTW",
    "qa_acc": "QA-Acc",
    "gca": "GCA",
    "cmc": "CMC",
    "sr_at_wa": "SR@WA",
}


class Display:
    """A progress bar for each stage, which gives way to a line with the stage's time."""

    def __init__(self) -> None:
        self.console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        self._bars = Progress(*columns, console=self.console, transient=True, refresh_per_second=2)
        if self.console.is_terminal:
            self._bars.start()

    def close(self) -> None:
        """Give the terminal its cursor back."""
        if self.console.is_terminal:
            self._bars.stop()

    def track(self, stage: str, items: Iterable[Item], total: int) -> Iterator[Item]:
        started, bar = time.perf_counter(), self._bars.add_task(stage, total=total)
        for item in items:
            yield item
            self._bars.advance(bar)
        self._bars.remove_task(bar)
        self._bars.refresh()
        self.console.print(f"{time.perf_counter() - started:5.0f} s  {stage}")

    def figures(self, values: dict[str, float]) -> None:
        """The means of some training steps."""
        losses = {name.removesuffix("_loss"): value for name, value in values.items() if name.endswith("_loss")}
        fills = {name.split("_")[1]: value for name, value in values.items() if name.endswith("_fill")}
        lines = (
            "losses: " + ", ".join(f"{name} {value:.2f}" for name, value in losses.items()),
            "ST-CRL filled: " + ", ".join(f"{name} {value:.0%}" for name, value in fills.items()),
            f"atlas perplexity: {values['atlas_perplexity']:.0f}",
        )
        for line in lines:
            self.console.print(f"{'':11}{line}", style="dim")

    def scores(self, metrics: Scores) -> None:
        title = f"{metrics['agent']['episodes']} episodes in houses never seen in training (%)"
        table = Table("", title=title, box=box.SIMPLE_HEAD, collapse_padding=True)
        for heading in COLUMNS.values():
            table.add_column(heading, justify="right")
        blind = {f"blind: {name.replace('_', ' ')}": scores for name, scores in metrics["baselines"].items()}
        for name, scores in {"agent": metrics["agent"], **blind, "expert": metrics["expert"]}.items():
            cells = (f"{100 * scores[key]:.1f}" if key in scores else "" for key in COLUMNS)
            table.add_row(name, *cells, style="bold" if name == "agent" else None)
        self.console.print()
        self.console.print(table)

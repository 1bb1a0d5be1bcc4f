"""What the demo shows in a terminal, or in a log."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TaskID

from lasar.training.recipe import Item, Journal


class Display(Journal):
    """A progress bar for each stage, which gives way to a line with the stage's time."""

    def __init__(self) -> None:
        super().__init__()
        self.console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        self._bars = Progress(*columns, console=self.console, transient=True, refresh_per_second=2)
        if self.console.is_terminal:
            self._bars.start()

    def close(self) -> None:
        """Give the terminal its cursor back."""
        if self.console.is_terminal:
            self._bars.stop()

    @contextmanager
    def waiting(self, stage: str, total: int | None = None) -> Iterator[TaskID]:
        started, bar = time.perf_counter(), self._bars.add_task(stage, total=total)
        yield bar
        self._bars.remove_task(bar)
        self._bars.refresh()
        self.console.print(f"{time.perf_counter() - started:5.0f} s  {stage}")

    def track(self, stage: str, items: Iterable[Item], total: int) -> Iterator[Item]:
        with self.waiting(stage, total) as bar:
            for item in items:
                yield item
                self._bars.advance(bar)

    def end_round(self) -> None:
        values = self.latest()
        losses = {name.removesuffix("_loss"): value for name, value in values.items() if name.endswith("_loss")}
        fills = {name.split("_")[1]: value for name, value in values.items() if name.endswith("_fill")}
        lines = (
            "losses: " + ", ".join(f"{name} {value:.2f}" for name, value in losses.items()),
            "ST-CRL filled: " + ", ".join(f"{name} {value:.0%}" for name, value in fills.items()),
            f"atlas perplexity: {values['atlas_perplexity']:.0f}, spread of the maps: {values['map_spread']:.2f}",
        )
        for line in lines:
            self.console.print(f"{'':11}{line}", style="dim")

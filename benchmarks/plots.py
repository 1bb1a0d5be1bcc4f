"""One figure for each device: the usual shapes beside their targets, and the sweep."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullLocator

from benchmarks.results import Record, label, speedup
from benchmarks.verdicts import clock_of

COLOURS = {"fp32": "#2166ac", "bf16": "#e08214"}


def plot(title: str, usual: Sequence[Record], sweep: Sequence[Record], path: Path) -> None:
    rows = len({label(case) for case in usual})
    figure = Figure(figsize=(12 if usual and sweep else 8, max(1.4 + 0.4 * rows, 4.5)), layout="constrained")
    figure.suptitle(title)
    panels = [(draw, cases) for draw, cases in ((_bars, usual), (_scatter, sweep)) if cases]
    for axes, (draw, cases) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        draw(axes, cases)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=4, frameon=False, columnspacing=1)
    figure.savefig(path, dpi=90)


def _bars(axes: Axes, cases: Sequence[Record]) -> None:
    names = list(dict.fromkeys(label(case) for case in cases))
    for offset, (dtype, colour) in zip((-0.2, 0.2), COLOURS.items(), strict=True):
        chosen = [case for case in cases if case["dtype"] == dtype]
        places = [names.index(label(case)) + offset for case in chosen]
        ratios = [speedup(case, clock_of(case)) or 0 for case in chosen]
        axes.barh(places, ratios, 0.38, color=colour, label=dtype)
        targets = [case["target"] for case in chosen]
        axes.scatter(targets, places, marker="|", color="black", zorder=3, label="target" if offset > 0 else None)
        for place, ratio, target in zip(places, ratios, targets, strict=True):
            axes.text(max(ratio, target), place, f"  {ratio:.2f}×", va="center", fontsize=8)
    axes.set_yticks(range(len(names)), names)
    axes.margins(x=0.1, y=0.02)
    axes.invert_yaxis()
    axes.set_xlabel("speed-up over tuned PyTorch, usual shapes")


def _scatter(axes: Axes, cases: Sequence[Record]) -> None:
    for dtype, colour in COLOURS.items():
        chosen = [case for case in cases if case["dtype"] == dtype]
        ratios = [speedup(case) or 0 for case in chosen]
        times = [ratio * case["contenders"]["ours"]["ms"] for ratio, case in zip(ratios, chosen, strict=True)]
        axes.scatter(times, ratios, s=20, color=colour, alpha=0.8, label=dtype)
    axes.axhline(1, color="black", linewidth=0.8, label="tuned PyTorch")
    axes.set_xscale("log")
    axes.set_yscale("log", base=2)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.3g}×"))
    axes.yaxis.set_minor_locator(NullLocator())
    axes.set(xlabel="tuned PyTorch's time for each shape of the sweep, ms", ylabel="speed-up")

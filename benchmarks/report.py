"""`python -m benchmarks.report` writes the tables and plots of docs/performance.md from benchmarks/results/."""

import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from benchmarks import verdicts
from benchmarks.cases import all_cases
from benchmarks.plots import plot
from benchmarks.results import Record, fastest, faults, label, load, number, speedup

ROOT = Path(__file__).parent.parent
BEGIN, END = "<!-- begin: python -m benchmarks.report -->", "<!-- end: python -m benchmarks.report -->"

Row = Mapping[str, object]


def write_report(folder: Path, page: Path) -> None:
    before, begin, rest = page.read_text().partition(BEGIN)
    _, end, after = rest.partition(END)
    if not (begin and end):
        raise ValueError(f"{page} needs the lines {BEGIN} and {END}, in that order")
    paths = sorted(folder.glob("*.json"), key=lambda path: (load(path)["machine"]["device"] != "cuda", path.stem))
    blocks = [block for path in paths for block in _device(load(path), page.parent, f"images/speed-{path.stem}.png")]
    page.write_text("\n\n".join([before + BEGIN, *(blocks or ["No results are saved."]), END + after]))


def _device(results: Record, docs: Path, image: str) -> Iterator[str]:
    machine, saved = results["machine"], results.get("cases", {})
    order = {case.id: place for place, case in enumerate(all_cases(on_gpu=machine["device"] == "cuda"))}
    saved = dict(sorted(saved.items(), key=lambda item: order.get(item[0], len(order))))
    unfit = {name: reason for name, case in saved.items() if (reason := _unfit(case))}
    cases = {name: case for name, case in saved.items() if name not in unfit}
    contract, modules, dispatch, sweep = (
        [case for case in cases.values() if case["tier"] == tier]
        for tier in ("contract", "modules", "dispatch", "sweep")
    )
    targeted = [case for case in contract if case["target"]]

    yield f"## {machine['name']}"
    yield ", ".join(f"{name} {version}" for name, version in machine["versions"].items()) + "."
    if ceilings := results.get("ceilings"):
        products = ", ".join(f"{unit} {number(rate / 1e3)}" for unit, rate in ceilings.items() if unit != "memory")
        yield f"Measured ceilings: memory {number(ceilings['memory'])} GB/s; products in TFLOP/s: {products}."
    if targeted or sweep:
        (docs / image).parent.mkdir(exist_ok=True)
        plot(machine["name"], targeted, sweep, docs / image)
        yield f"![Speed-up over tuned PyTorch]({image})"
    usual = contract + modules
    yield from _section("Targets", map(_timing_row, targeted))
    yield from _section("Other passes and modules", (_timing_row(case) for case in usual if not case["target"]))
    yield from _section("Against today's libraries", (row for case in usual for row in _peer_rows(case)), folded=True)
    yield from _section("Sweep", _sweep_rows(sweep, cases))
    yield from _section("Fixed cost of a call", map(_dispatch_row, dispatch), folded=True)
    yield from _section("Shapes and work", map(_work_row, usual), folded=True)
    yield from _section("Left out", ({"Case": name, "Reason": reason} for name, reason in unfit.items()))
    yield from _model(results.get("model", {}))


def _model(runs: Mapping[str, Record]) -> Iterator[str]:
    """A column for each run of benchmarks/model.py, which names its runs "PRESET step|train PRECISION"."""
    for word, title in (("step", "The agent: a streaming step"), ("train", "The agent: training")):
        chosen = {name.replace(f" {word}", ","): run for name, run in runs.items() if word in name.split()}
        figures = dict.fromkeys(figure for run in chosen.values() for figure in run if figure != "machine")
        rows = ({"Random weights": figure} | {n: run.get(figure) for n, run in chosen.items()} for figure in figures)
        yield from _section(title, rows)
    yield from (f"The agent ran on {machine}." for machine in dict.fromkeys(run["machine"] for run in runs.values()))


def _unfit(case: Record) -> str | None:
    if found := faults(case):
        return found[0]
    if case["backend"] == "reference":
        return "ran on the reference back end"
    return None if case["all_baselines"] and speedup(case) else "ran without some baselines"


def _section(title: str, rows: Iterable[Row], *, folded: bool = False) -> Iterator[str]:
    rows = list(rows)
    if not rows:
        return
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, ["---"] * len(columns), *([_cell(row.get(column)) for column in columns] for row in rows)]
    table = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    yield f"<details><summary>{title}</summary>\n\n{table}\n\n</details>" if folded else f"### {title}\n\n{table}"


def _cell(value: object) -> str:
    if value is None or isinstance(value, float):
        return number(value)
    return str(value).replace("|", "\\|").replace("<", "&lt;")


def _times(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2f}×"


def _timing_row(case: Record) -> Row:
    rows, clock = case["contenders"], verdicts.clock_of(case)
    row = {
        "Work": label(case) + (", in a CUDA graph" if clock == "graph_ms" else ""),
        "dtype": case["dtype"],
        "Ours, ms": float(rows["ours"][clock]),
        "Tuned, ms": float(rows[fastest(case, clock, "eager", "compiled")][clock]),
        "Speed-up": f"**{_times(speedup(case, clock))}**",
    }
    if "graph_ms" in rows["ours"]:
        row["In CUDA graphs"] = _times(speedup(case, "graph_ms"))
    elif any("convolution" in name for name in rows):
        row["Over `mm` forms"] = _times(verdicts.speedup_without_convolution(case))
    if case["target"]:
        shares = [f" {word} {case[f'{word}_roofline']:.0%}" for word in ("or", "and") if case[f"{word}_roofline"]]
        row["Target"] = f"{case['target']:g}×{''.join(shares)}: {'met' if verdicts.meets_speed(case) else 'missed'}"
    row["Roofline"] = "{:.0%} of {}".format(*case["roofline"]) if case["roofline"] else "above the ceilings"
    memory = " / ".join(f"{size / 1e6:.0f}" for size in verdicts.extra_bytes(case))
    return row | {"Extra MB, ours / tuned": memory + ("" if verdicts.meets_memory(case) else ": over half")}


def _peer_rows(case: Record) -> Iterator[Row]:
    for name, row in case["contenders"].items():
        if row["kind"] == "peer":
            ratio = _times(row["ms"] / case["contenders"]["ours"]["ms"]) if "ms" in row else row["skipped"]
            yield {"Work": label(case), "dtype": case["dtype"], "Library": name, "ms": row.get("ms"), "Speed-up": ratio}


def _shape(case: Record) -> str:
    return " ".join(f"{axis}{size}" for axis, size in case["shape"].items())


def _sweep_rows(sweep: Sequence[Record], cases: Mapping[str, Record]) -> Iterator[Row]:
    for op in dict.fromkeys(case["op"] for case in sweep):
        chosen = [case for case in sweep if case["op"] == op]
        net = [verdicts.speedup_less_dispatch(case, cases) or 0 for case in chosen]
        ratios, worst = [speedup(case) or 0 for case in chosen], chosen[net.index(min(net))]
        yield {
            "Work": op,
            "Median": _times(statistics.median(ratios)),
            "Worst": _times(min(ratios)),
            "Worst, fixed cost aside": _times(min(net)),
            "There": f"{_shape(worst)}, {worst['dtype']}{', with backward' if worst['backward'] else ''}",
            "Over 10% slower, fixed cost aside": f"{sum(ratio < verdicts.SWEEP_FLOOR for ratio in net)} of {len(net)}",
        }


def _dispatch_row(case: Record) -> Row:
    ours = 1e3 * case["contenders"]["ours"]["ms"]
    return {"Work": label(case), "Ours, µs": ours, "Eager PyTorch, µs": ours * (speedup(case) or 0)}


def _work_row(case: Record) -> Row:
    return {
        "Work": label(case),
        "dtype": case["dtype"],
        "Shape": _shape(case),
        "MB": case["bytes"] / 1e6,
        "GFLOP": case["flops"] / 1e9,
        "Fastest PyTorch form": fastest(case, verdicts.clock_of(case), "eager", "compiled"),
    }


if __name__ == "__main__":
    write_report(ROOT / "benchmarks" / "results", ROOT / "docs" / "performance.md")

"""The table that ends a run."""

from collections.abc import Iterator, Mapping

from benchmarks.results import Record, fastest, faults, number, speedup

HEADER = "case | ours ms | tuned ms | ratio (target) | graph ms, ratio | roofline | extra MB ours/tuned | tuned form"


def case_lines(cases: Mapping[str, Record], *, details: bool = False) -> Iterator[str]:
    yield HEADER
    for name, record in cases.items():
        label = name.split("-", 1)[1].replace("-forward", " f").replace("-backward", " f+b")
        if "contenders" in record:
            yield f"{label} | {' | '.join(_cells(record))}"
            if details:
                yield from _details(record)
        yield from (f"{label} FAILED {fault}" for fault in faults(record))


def _cells(record: Record) -> Iterator[str]:
    ours, form = record["contenders"]["ours"], fastest(record, "ms", "eager", "compiled")
    tuned = record["contenders"].get(form, {})
    yield number(ours["ms"])
    yield number(tuned.get("ms"))
    yield number(speedup(record)) + (f" ({record['target']:g})" if record["target"] else "")
    yield f"{number(ours['graph_ms'])} {number(speedup(record, 'graph_ms'))}" if "graph_ms" in ours else "-"
    yield "{:.0%} {}".format(*record["roofline"]) if record["roofline"] else "-"
    yield "/".join(f"{row['extra_bytes'] / 1e6:.0f}" for row in (ours, tuned) if row)
    warnings = {" [reference back end]": record["backend"] == "reference", " [partial]": not record["all_baselines"]}
    yield (form or "-") + "".join(text for text, applies in warnings.items() if applies)


def _details(record: Record) -> Iterator[str]:
    for name, row in record["contenders"].items():
        facts = [f"{number(row[clock])} {clock}" for clock in ("ms", "graph_ms") if clock in row]
        facts += [f"{reason}: {row[reason]}" for reason in ("skipped", "no_graph", "disagrees") if reason in row]
        yield f"    {name}: {', '.join(facts)}"
    yield from (f"    {us:9.1f} us  {kernel}" for kernel, us in record.get("kernels_us", {}).items())

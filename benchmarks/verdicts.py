"""Whether a case meets its targets."""

from collections.abc import Mapping

from benchmarks.results import Record, fastest, speedup

LARGE_BYTES = 16e6
SWEEP_FLOOR = 0.9


def clock_of(case: Record) -> str:
    """The memory step's GPU target is set under a CUDA graph. Every other is for plain calls."""
    return "graph_ms" if case["op"] == "memory_step" and "graph_ms" in case["contenders"]["ours"] else "ms"


def meets_speed(case: Record) -> bool:
    share = case["roofline"][0] if case["roofline"] else 0
    fast = (speedup(case, clock_of(case)) or 0) >= case["target"] or share >= (case["or_roofline"] or 2)
    return fast and share >= (case["and_roofline"] or 0)


def extra_bytes(case: Record) -> tuple[int, int]:
    """Ours, and tuned PyTorch's."""
    rows = case["contenders"]
    return rows["ours"]["extra_bytes"], rows[fastest(case, "ms", "eager", "compiled")]["extra_bytes"]


def meets_memory(case: Record) -> bool:
    ours, tuned = extra_bytes(case)
    return tuned <= LARGE_BYTES or ours <= tuned / 2


def speedup_without_convolution(case: Record) -> float | None:
    rows = {name: row for name, row in case["contenders"].items() if "convolution" not in name}
    return speedup({"contenders": rows})


def speedup_less_dispatch(case: Record, cases: Mapping[str, Record]) -> float | None:
    """The speed-up without what a call of ours costs beyond PyTorch's at no size. A CUDA graph leaves that out."""
    if "graph_ms" in case["contenders"]["ours"]:
        return speedup(case, "graph_ms")
    ratio, ours = speedup(case), case["contenders"]["ours"]["ms"]
    for tiny in cases.values():
        if (tiny["tier"], tiny["op"], tiny["backward"]) == ("dispatch", case["op"], case["backward"]):
            fixed = tiny["contenders"]["ours"]["ms"] * max(1 - (speedup(tiny) or 1), 0)
            # Allowed on top of the baseline's time, not taken from ours, where it could leave nothing to divide by.
            return None if ratio is None else ratio + fixed / ours
    return ratio

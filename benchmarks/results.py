"""Saved results: one compact JSON file for each device, and the figures that follow from a case's record."""

import json
from pathlib import Path
from typing import Any

FORMAT = 1

Record = dict[str, Any]


def fastest(record: Record, clock: str, *kinds: str) -> str | None:
    """The name of the fastest contender of these kinds, by "ms" or "graph_ms"."""
    rows = record.get("contenders", {})
    timed = [name for name, row in rows.items() if row["kind"] in kinds and clock in row]
    return min(timed, key=lambda name: rows[name][clock], default=None)


def speedup(record: Record, clock: str = "ms") -> float | None:
    """Tuned PyTorch's time over ours."""
    tuned = fastest(record, clock, "eager", "compiled")
    if tuned is None or clock not in record["contenders"]["ours"]:
        return None
    return record["contenders"][tuned][clock] / record["contenders"]["ours"][clock]


def faults(record: Record) -> list[str]:
    """Why the record's figures cannot be trusted."""
    if "error" in record:
        return [record["error"]]
    rows = record["contenders"]
    # Some bf16 baselines drift, as they add up in bf16. One that agrees vouches for us; the others' times still count.
    vouched = any(
        row["kind"] in ("eager", "compiled") and "ms" in row and "disagrees" not in row for row in rows.values()
    )
    if vouched and record["dtype"] == "bf16":
        return []
    return [f"{name}: {row['disagrees']}" for name, row in rows.items() if "disagrees" in row]


def label(record: Record) -> str:
    heads = f", H={record['shape']['H']}" if record["op"] == "atlas_attention" else ""
    return record["op"] + heads + (" + backward" if record["backward"] else "")


def number(value: float | None) -> str:
    return "-" if value is None else f"{value:.0f}" if value >= 999.5 else f"{value:.3g}"


def load(path: Path) -> Record:
    results = json.loads(path.read_text())
    if not isinstance(results, dict) or results.get("format") != FORMAT:
        raise ValueError(f"{path} does not hold benchmark results of format {FORMAT}")
    return results


def save(path: Path, update: Record) -> None:
    """Merge `update` into the file, so that partial runs add up. Each case gets one line."""
    results: Record = load(path) if path.exists() else {"format": FORMAT}
    for key, value in update.items():
        if key == "machine" and results.setdefault(key, value) != value:
            raise ValueError(f"{path} holds results for {results[key]}, not {value}: save to another file")
        results[key] = results.get(key, {}) | value
    cases = ",\n".join(f"{_compact(name)}:{_compact(case)}" for name, case in sorted(results.pop("cases", {}).items()))
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    partial.write_text(f'{_compact(results)[:-1]},"cases":{{\n{cases}\n}}}}\n')
    partial.replace(path)


def _compact(value: object) -> str:
    rounded = json.loads(json.dumps(value), parse_float=lambda text: float(f"{float(text):.4g}"))
    return json.dumps(rounded, separators=(",", ":"))

"""`lasar score`."""

import gc
import json
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

SUMMARY = "score anybody's predictions, with no model or simulator"
IDS_SHOWN = 10


def add_arguments(parser: ArgumentParser) -> None:
    benchmarks = parser.add_subparsers(dest="benchmark", metavar="BENCHMARK", required=True)

    def add(name: str, summary: str, predictions: str, **more: Any) -> ArgumentParser:
        benchmark = benchmarks.add_parser(name, help=summary, description=summary)
        benchmark.add_argument("--predictions", type=Path, metavar="F", required=True, help=predictions, **more)
        benchmark.add_argument("--json", action="store_true", help="print one JSON object, with scores as fractions")
        return benchmark

    vlnce = add("vlnce", "score paths in R2R-CE or RxR-CE", "a file in either leaderboard's format")
    vlnce.add_argument("--episodes", type=Path, metavar="F", required=True, help="the split: val_unseen.json.gz, say")
    vlnce.add_argument("--ground-truth", type=Path, metavar="F", help="its expert paths (default: the _gt file by it)")
    vlnce.add_argument(
        "--scenes", type=Path, metavar="DIR", help="the folder that holds mp3d: adds the geodesic metrics (habitat-sim)"
    )
    vlnce.add_argument("--language", action="append", metavar="CODE", help="of RxR's instructions; may repeat")
    vsibench = add("vsibench", "score answers to VSI-Bench", "JSON Lines, or a JSON array, of id and prediction")
    vsibench.add_argument("--questions", type=Path, metavar="F", required=True, help="Parquet or JSON Lines")
    answers = "answers.jsonl from lasar eval, or the published evaluation's predictions_chunk_*.json"
    add("mindcraft", "score answers to MindCraft", answers, nargs="+", action="extend")


def run(options: Namespace) -> int:
    gc.disable()  # It would search a million parsed steps for cycles, again and again.
    try:
        scores = _score(options)
    finally:
        gc.enable()
    print(json.dumps(scores) if options.json else as_table(scores))
    if options.benchmark == "vlnce" and not options.scenes and not options.json:
        print("ne, os, sr, spl and sdtw are measured along the floor: they need --scenes.")
    return 0


def _score(options: Namespace) -> Mapping[str, Any]:
    if options.benchmark == "vlnce":
        from lasar.evaluation import leaderboard

        files = options.episodes, options.predictions, options.ground_truth, options.scenes
        return leaderboard.score_files(*files, options.language or ())
    if options.benchmark == "vsibench":
        from lasar.evaluation import vsibench

        return vsibench.score_files(options.questions, options.predictions)
    from lasar.evaluation import answers

    return answers.score_files(options.predictions)


def as_table(scores: Mapping[str, Any]) -> str:
    from lasar.evaluation.protocol import METRES

    numbers = {name: value for name, value in scores.items() if isinstance(value, int | float)}
    width, lines = max(map(len, numbers)), []
    for name, value in numbers.items():
        show = ("{:,}" if isinstance(value, int) else "{:.2f} m" if name in METRES else "{:.1%}").format
        interval = " to ".join(map(show, scores.get("intervals", {}).get(name, ())))
        lines.append(f"{name:<{width}}  {show(value):>8}" + f"  ({interval})" * bool(interval))
    if missing := scores.get("missing_ids"):
        more = f" and {len(missing) - IDS_SHOWN:,} more" if missing[IDS_SHOWN:] else ""
        lines.append(f"Counted as failures, for they have no prediction: {', '.join(missing[:IDS_SHOWN])}{more}.")
    return "\n".join([*lines, *scores.get("notes", ())])

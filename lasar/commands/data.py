"""`lasar data`."""

import re
import shlex
import sys
import time
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from lasar.options import SCANS, add_scan_arguments, given, open_scans, refuse

if TYPE_CHECKING:
    from lasar.embodiment import Embodiment
    from lasar.mindcraft import Houses, Suite

SUMMARY = "write the expert's walks, with MindCraft questions, to an episode store"

EPISODES, MAX_PIXELS = 1000, 2048


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", type=Path, required=True, metavar="DIR", help="a new or empty folder, or a store to resume or extend")
    add("--episodes", type=int, metavar="N", help=f"how many (default: {EPISODES} houses, or all of a VLN-CE file)")
    add("--image-size", type=_size, metavar="W[xH]", help="in pixels; the demo's is 64 (default: the body's camera's)")
    add("--questions", type=int, metavar="N", help="at most this many an episode (default: 16)")
    add("--detours", type=float, metavar="P", help="the chance at each step of a few wrong steps (default: 0.03)")
    add("--workers", type=int, metavar="N", help="processes (default: one a core, up to 8)")
    add = parser.add_argument_group("generated houses, the default").add_argument
    add("--split", choices=("train", "val", "test"), help="no two share a house (default: train)")
    add("--seed", type=int, help="no two share a house (default: 0)")
    add("--body", choices=("r2r", "rxr"), help="the benchmark whose body and camera to use (default: r2r)")
    add("--as-vlnce", action="store_true", default=None, help="write no store, but Matterport3D's and VLN-CE's files")
    add_scan_arguments(parser)
    add = parser.add_argument_group("the published MindCraft; takes --split, --body and --image-size").add_argument
    add("--import-mindcraft", type=Path, metavar="DIR", help="the folder that holds a folder for each episode")


def run(options: Namespace) -> int:
    from lasar.mindcraft.recording import record_suite
    from lasar.mindcraft.workers import default_workers

    started, workers = time.perf_counter(), options.workers
    if workers is None:
        workers = default_workers()
    elif workers < 1:
        raise ValueError(f"the number of workers must be at least 1, not {workers}")

    if options.import_mindcraft:
        from lasar.mindcraft.published import import_episodes

        refuse(options, "with --import-mindcraft", "episodes", "questions", "detours", "seed", "as_vlnce", *SCANS)
        body = _body(options.body, options.image_size) if options.body or options.image_size else None
        store = import_episodes(options.import_mindcraft, options.out, options.split or "train", body, workers)
    elif options.as_vlnce:
        from lasar.mindcraft.export import export_houses

        refuse(options, "with --as-vlnce", "image_size", "questions", "detours", *SCANS)
        episodes = export_houses(_houses(options), options.out, workers)
        print(shlex.join(["--vlnce", str(episodes), "--scenes", str(options.out / "scenes")]))
        return 0
    else:
        suite = _scans(options) if options.vlnce else _houses(options)
        store, left_out = record_suite(suite, options.out, workers=workers, **given(options, "questions", "detours"))
        if left_out:
            print(f"Left out, as the expert does not reach their goals: {', '.join(left_out)}", file=sys.stderr)

    frames, queries = (sum(getattr(entry, part) for entry in store.entries) for part in ("steps", "queries"))
    size = f"{store.embodiment.image_width}×{store.embodiment.image_height}"
    print(
        f"{options.out} holds {_counted(len(store), 'episode')}, with {_counted(frames, 'frame')} of {size} "
        f"and {_counted(queries, 'question')} ({time.perf_counter() - started:.0f} s)."
    )
    return 0


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _houses(options: Namespace) -> "Houses":
    from lasar.mindcraft import Houses

    refuse(options, "without --vlnce", *SCANS)
    episodes = EPISODES if options.episodes is None else options.episodes
    return Houses(options.split or "train", _body(options.body, options.image_size), episodes, options.seed or 0)


def _scans(options: Namespace) -> "Suite":
    refuse(options, "with --vlnce", "split", "seed", "body")
    scans = open_scans(options, None)
    scans.embodiment = _body(scans.benchmark, options.image_size)
    return scans


def _body(benchmark: str | None, size: tuple[int, int] | None) -> "Embodiment":
    """A size with no height keeps the camera's shape."""
    from lasar.mindcraft.vlnce import BODIES

    body = BODIES[benchmark or "r2r"]
    width, height = size or (body.image_width, 0)
    return replace(body, image_width=width, image_height=height or round(width * body.image_height / body.image_width))


def _size(text: str) -> tuple[int, int]:
    sides = [int(side) for side in re.split("[xX×]", text) if side.isdecimal()]
    if not re.fullmatch(r"\d+([xX×]\d+)?", text) or not all(16 <= side <= MAX_PIXELS for side in sides):
        raise ArgumentTypeError(f"expected a size like 64 or 640x480, from 16 to {MAX_PIXELS} a side, not {text!r}")
    return sides[0], sides[1] if sides[1:] else 0

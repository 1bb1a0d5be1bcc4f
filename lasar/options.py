"""Command-line options that `lasar data` and `lasar eval` share. An option that is not given is None."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lasar.embodiment import Embodiment

if TYPE_CHECKING:
    from lasar.mindcraft.scans import Scans

SCANS = "vlnce", "scenes", "ground_truth", "language", "render_gpu"


def add_scan_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("R2R-CE and RxR-CE, in habitat-sim").add_argument
    add("--vlnce", type=Path, metavar="FILE", help="a split's episodes, such as val_unseen.json.gz")
    add("--scenes", type=Path, metavar="DIR", help="the folder that holds mp3d")
    add("--ground-truth", type=Path, metavar="FILE", help="the expert's paths (default: the _gt file beside --vlnce)")
    add("--language", action="append", metavar="CODE", help="of RxR's instructions, such as en; may repeat")
    add("--render-gpu", type=int, metavar="N", help="the CUDA device to draw on (default: the first EGL device)")


def open_scans(options: Namespace, embodiment: Embodiment | None) -> "Scans":
    from lasar.mindcraft.scans import Scans

    if options.scenes is None:
        raise ValueError("--vlnce needs --scenes, the folder that holds mp3d")
    return Scans(
        options.vlnce,
        options.scenes,
        embodiment,
        languages=options.language or (),
        limit=options.episodes,
        questions=options.questions != 0,
        **given(options, "ground_truth", "render_gpu"),
    )


def given(options: Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(options, name) for name in names if getattr(options, name) is not None}


def refuse(options: Namespace, when: str, *names: str) -> None:
    """An option that would have no effect is a mistake to point out."""
    for name in given(options, *names):
        raise ValueError(f"--{name.replace('_', '-')} does not apply {when}")

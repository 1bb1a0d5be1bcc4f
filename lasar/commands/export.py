"""`lasar export`."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path
from random import Random
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lasar.embodiment import Embodiment
    from lasar.mindcraft.store import Store
    from lasar.model import Episode, Lasar

SUMMARY = "write a checkpoint for deployment, quantized or with its adapters merged"

CALIBRATION_EPISODES = 8


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("checkpoint", type=Path, metavar="CHECKPOINT", help="a checkpoint folder")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--quantization", choices=("int8", "nf4"), help="of the reasoner (default: as it is stored)")
    parser.add_argument("--calibrate", type=Path, metavar="STORE", help="correct NF4's rounding on training episodes")
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: the GPU if there is one)")


def run(options: Namespace) -> int:
    if options.calibrate and options.quantization != "nf4":
        raise ValueError("--calibrate needs --quantization nf4")
    from lasar.folders import claim
    from lasar.model.text import Text

    # Whatever can be refused is, before the slow imports and before `--out` is made.
    body = Text.from_checkpoint(options.checkpoint).config.embodiment
    store = _open_store(options.calibrate, body) if options.calibrate else None
    claim(options.out)

    from lasar.devices import choose_device
    from lasar.model import load_model, save_model
    from lasar.model.calibration import calibrate

    device = choose_device(options.device)
    model = load_model(options.checkpoint, device=device, quantization=options.quantization)
    if store is not None:
        exact = load_model(options.checkpoint)
        if exact.reasoner.quantization:
            raise ValueError(f"{options.checkpoint} is stored quantized, so there is nothing to calibrate against")
        calibrate(model, exact, _episodes(model, store))
    save_model(model, options.out)
    precision = model.reasoner.quantization or model.config.dtype
    print(f"Wrote {options.out}: {precision}, {_megabytes(options.out)} (from {_megabytes(options.checkpoint)})")
    return 0


def _open_store(path: Path, body: "Embodiment") -> "Store":
    from lasar.evaluation.protocol import require_same_body
    from lasar.mindcraft.store import Store

    if not len(store := Store(path)):
        raise ValueError(f"the store {path} holds no episodes")
    require_same_body(body, store.embodiment.with_frames_of(body), f"that of {path}")  # the encoders resize frames
    return store


def _episodes(model: "Lasar", store: "Store") -> Iterator["Episode"]:
    """A few of the store's episodes, as training would see them."""
    from lasar.training.samples import Sample

    random = Random(0)
    for index in random.sample(range(len(store)), min(CALIBRATION_EPISODES, len(store))):
        yield Sample.exact(store.record(index), model.encode_episode(store.frames(index))).draw(random)


def _megabytes(folder: Path) -> str:
    from lasar.model.manifest import checkpoint_files

    weights = (file for file in checkpoint_files(folder) if file.suffix == ".safetensors")
    return f"{sum(file.stat().st_size for file in weights) / 1e6:,.1f} MB"

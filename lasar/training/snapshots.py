"""What a run resumes from: a folder of safetensors and JSON, which does not depend on how many processes wrote it.

snapshot.json        the format's version, the counters, and a digest of the frozen weights, which are not stored
000.safetensors ...  `Trainer.state()`: the weights that train, the optimizer's moments, the atlas's and ST-CRL's state

No random state is stored, since each update seeds its own from the run's seed and its number.
"""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from lasar.folders import read_json, write_json
from lasar.model.config import parse
from lasar.model.drafts import new_folder
from lasar.training.loop import Trainer
from lasar.training.optimizer import whole

FORMAT_VERSION = 1
HEADER = "snapshot.json"
FILE_BYTES = 2**32  # about as much is ever in memory at once


@dataclass(frozen=True)
class _Header:
    format_version: int
    frozen_weights: str
    updates: int  # skipped ones included
    taken: int
    skipped_in_a_row: int


def save_snapshot(path: Path, trainer: Trainer, updates: int, frozen_weights: str, *, writes: bool) -> None:
    """Every process must make the call, and one `writes`."""
    state, optimizer = trainer.state(), trainer.optimizer
    if not writes:
        for tensor in state.values():
            whole(tensor.detach())
        return
    header = _Header(FORMAT_VERSION, frozen_weights, updates, optimizer.taken, optimizer.skipped_in_a_row)
    with new_folder(path) as draft:
        for number, tensors in enumerate(_files(state)):
            save_file(tensors, draft / f"{number:03d}.safetensors")
        write_json(draft / HEADER, asdict(header))


def load_snapshot(path: Path, trainer: Trainer, frozen_weights: str) -> int:
    """Put `trainer` back as it was, and return how many updates it had made."""
    described = read_json(path / HEADER)
    if (version := described.get("format_version") if isinstance(described, dict) else None) != FORMAT_VERSION:
        raise ValueError(f"{path} has format {version!r} and this release reads {FORMAT_VERSION}")
    header = parse(_Header, described, str(path / HEADER))
    if header.frozen_weights != frozen_weights:
        raise ValueError(f"the pretrained weights or checkpoint that {path} was trained from have changed since")
    if missing := fill(trainer.state(), path):
        raise ValueError(f"{path} is damaged: it lacks {min(missing)}")
    trainer.optimizer.taken, trainer.optimizer.skipped_in_a_row = header.taken, header.skipped_in_a_row
    return header.updates


@torch.no_grad()
def fill(tensors: Mapping[str, Any], path: Path) -> set[str]:
    """Overwrite each of `tensors`, or this process's shard of it, from a snapshot. Returns the names that it lacks."""
    missing = set(tensors)
    for file in sorted(path.glob("*.safetensors")):
        try:
            stored = safe_open(file, "pt")
        except SafetensorError as error:
            raise ValueError(f"{file} is damaged: {error}") from None
        for name in sorted(missing.intersection(stored.keys())):
            target, value = tensors[name], stored.get_tensor(name)
            if value.shape != target.shape:
                raise ValueError(f"{file} does not fit the model, starting with {name}")
            target.copy_(_shard_like(target, value) if hasattr(target, "device_mesh") else value)
            missing.remove(name)
    return missing


def _shard_like(target: Any, value: Tensor) -> Tensor:
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value, target.device_mesh, target.placements, src_data_rank=None)


def _files(state: Mapping[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    tensors: dict[str, Tensor] = {}
    size = 0
    for name, tensor in state.items():
        if size >= FILE_BYTES:
            yield tensors
            tensors, size = {}, 0
        tensors[name] = whole(tensor.detach()).to("cpu", copy=True, memory_format=torch.contiguous_format)
        size += tensors[name].nbytes
    yield tensors

"""The frozen encoders' features of stored episodes: kept on disk where they fit, and otherwise encoded at each visit.

A store's features lie in a folder that is named by a digest of all that they depend on, so stale ones are never found.
"""

import hashlib
import json
import math
import shutil
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from lasar.folders import atomically
from lasar.model import Features, Lasar
from lasar.training.corpus import Corpus

FORMAT_VERSION = 1  # raise it also when the same weights and settings come to give other features
DISK_SHARE = 0.5  # of the free space; the rest is for checkpoints
_PROVENANCE = ("_name_or_path", "architectures", "dtype", "transformers_version")  # these change no feature


class FeatureCache:
    """Fills as episodes are first visited. Any number of processes and runs may share `folder`."""

    def __init__(self, model: Lasar, corpus: Corpus, folder: Path) -> None:
        self.model, self.corpus, self.folder = model, corpus, folder
        self.writes = True
        encoders = _encoders_digest(model)
        self._folders = {
            store: folder / digest([FORMAT_VERSION, encoders, fingerprint])
            for store, fingerprint in corpus.fingerprints.items()
        }

    def missing_bytes(self) -> int:
        """What the episodes that are not yet cached would take."""
        model = self.model
        values = math.prod(model.config.feature_grid) * (model.semantic.width + model.geometric.width)
        frames = sum(length for number, length in enumerate(self.corpus.lengths) if not self._file(number).exists())
        return frames * values * model.dtype.itemsize

    def room(self) -> int:
        """The bytes that the cache may yet take."""
        self.folder.mkdir(parents=True, exist_ok=True)
        return int(DISK_SHARE * shutil.disk_usage(self.folder).free)

    def read(self, number: int) -> Features | Tensor:
        """An episode's features or, failing that, its frames. This never touches the model, so it may run ahead."""
        try:
            return Features(**load_file(self._file(number)))
        except (FileNotFoundError, SafetensorError):
            store, index = self.corpus.places[number]
            return torch.from_numpy(store.frames(index))

    def encode(self, number: int, frames: Tensor) -> Features:
        """They stay in the encoders' own dtype, so that a run is the same with the cache as without it."""
        features = self.model.encode_episode(frames)
        if self.writes:
            try:
                self._file(number).parent.mkdir(parents=True, exist_ok=True)
                with atomically(self._file(number)) as partial:
                    partial.write_bytes(save(features._asdict()))
            except OSError as error:  # A quota does not show in the free space, and would stop each snapshot too.
                raise OSError(
                    f"cannot cache features in {self.folder}: {error.strerror}. "
                    "Free some space, and resume with cache_features=false or another cache_folder"
                ) from error
        return features

    def _file(self, number: int) -> Path:
        store, index = self.corpus.places[number]
        return self._folders[store] / f"{index:06d}.safetensors"


def digest(description: Any, tensors: Iterable[Tensor] = ()) -> str:
    """A short hash of a JSON value and of the bytes of `tensors`."""
    hashed = hashlib.sha256(json.dumps(description, sort_keys=True, default=str).encode())
    for tensor in tensors:
        hashed.update(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
    return hashed.hexdigest()[:24]


def _encoders_digest(model: Lasar) -> str:
    encoders = model.semantic, model.geometric
    configs = [asdict(encoder.config) for encoder in encoders]
    for config in configs:
        config["architecture"] = {key: value for key, value in config["architecture"].items() if key not in _PROVENANCE}
    weights = (tensor for encoder in encoders for tensor in encoder.state_dict().values())
    return digest([configs, model.config.feature_grid, model.config.dtype], weights)

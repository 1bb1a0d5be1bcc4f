"""Finished rollouts on disk, a small file each, so that a stopped evaluation resumes. They hold no frames."""

import base64
import gzip
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from lasar.embodiment import Action
from lasar.evaluation.outcomes import Answer, Rollout
from lasar.folders import atomically
from lasar.mindcraft import Episode, Task
from lasar.mindcraft.store import Record
from lasar.mindcraft.typed_json import from_json, to_json
from lasar.worlds import Pose, Scene


@dataclass(frozen=True)
class _Entry:
    task: Task
    scene: Scene  # its rooms alone
    poses: list[Pose]
    actions: list[Action]
    regions: list[int]
    distances: list[float]
    answers: list[Answer]
    answers_without_recall: list[Answer]
    cognitive_maps: list[str]  # float16, in base 64
    atlas_usage: list[int]


@dataclass(frozen=True)
class RolloutFolder:
    """`folder/CONTENDER/TASK.json.gz`. Any number of processes may write through a copy."""

    folder: Path

    def has(self, contender: str, task_id: str) -> bool:
        return self._file(contender, task_id).exists()

    def count(self, contender: str) -> int:
        return sum(1 for _ in (self.folder / contender).glob("[!.]*.json.gz"))

    def write(self, contender: str, rollout: Rollout) -> None:
        episode = rollout.episode
        maps = [base64.b64encode(one.astype("<f2").tobytes()).decode() for one in rollout.cognitive_maps]
        walked = episode.poses, episode.actions, episode.regions, rollout.distances
        scene = replace(episode.scene, objects=(), walls=())
        said = rollout.answers, rollout.answers_without_recall
        entry = _Entry(episode.task, scene, *walked, *said, maps, rollout.atlas_usage)
        _write(self._file(contender, episode.task.id), _Entry, entry)

    def read(self, contender: str, task_id: str) -> Rollout:
        file = self._file(contender, task_id)
        entry: _Entry = _read(file, _Entry)
        if entry.task.id != task_id:
            raise ValueError(f"{file} holds task {entry.task.id}: delete it, and repeat the command")
        maps = [np.frombuffer(base64.b64decode(one), "<f2").astype(np.float32) for one in entry.cognitive_maps]
        queries, no_frames = list(dict.fromkeys(asked.query for asked in entry.answers)), np.empty(0, np.uint8)
        episode = Episode(entry.task, entry.scene, no_frames, entry.actions, [], entry.poses, entry.regions, queries)
        return Rollout(episode, entry.distances, entry.answers, maps, entry.answers_without_recall, entry.atlas_usage)

    def training_records(self, generate: Callable[[], list[Record]]) -> list[Record]:
        """The episodes that the blind baselines are fitted to. Only a job's first start has to `generate` them."""
        if (file := self.folder / "training.json.gz").exists():
            return _read(file, list[Record])
        _write(file, list[Record], records := generate())
        return records

    @property
    def is_empty(self) -> bool:
        return not any(self.folder.glob("*/*.json.gz"))

    def _file(self, contender: str, task_id: str) -> Path:
        return self.folder / contender / f"{quote(task_id, safe='')}.json.gz"


def _write(file: Path, kind: Any, value: Any) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    with atomically(file) as partial:
        partial.write_bytes(gzip.compress(to_json(kind, value), compresslevel=6, mtime=0))


def _read(file: Path, kind: Any) -> Any:
    try:
        return from_json(kind, gzip.decompress(file.read_bytes()), file.name)
    except (gzip.BadGzipFile, zlib.error, EOFError, ValueError) as error:
        raise ValueError(f"{file} is damaged ({error}): delete it, and repeat the command") from None

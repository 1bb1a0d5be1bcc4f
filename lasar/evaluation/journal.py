"""Finished rollouts on disk, a small file each, so that a stopped evaluation resumes. They hold no frames."""

import base64
import gzip
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import quote

import numpy as np

from lasar.embodiment import Action
from lasar.evaluation.outcomes import Answer, Rollout
from lasar.folders import atomically
from lasar.mindcraft import Episode, Task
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


@dataclass(frozen=True)
class Journal:
    """`folder/CONTENDER/TASK.json.gz`. Any number of processes may write through a copy."""

    folder: Path

    def has(self, contender: str, task_id: str) -> bool:
        return self._file(contender, task_id).exists()

    def write(self, contender: str, rollout: Rollout) -> None:
        episode = rollout.episode
        maps = [base64.b64encode(one.astype("<f2").tobytes()).decode() for one in rollout.cognitive_maps]
        walked = episode.poses, episode.actions, episode.regions, rollout.distances
        scene = replace(episode.scene, objects=(), walls=())
        entry = _Entry(episode.task, scene, *walked, rollout.answers, rollout.answers_without_recall, maps)
        file = self._file(contender, episode.task.id)
        file.parent.mkdir(parents=True, exist_ok=True)
        with atomically(file) as partial:
            partial.write_bytes(gzip.compress(to_json(_Entry, entry), mtime=0))

    def read(self, contender: str, task_id: str) -> Rollout:
        file = self._file(contender, task_id)
        try:
            entry: _Entry = from_json(_Entry, gzip.decompress(file.read_bytes()), file.name)
            if entry.task.id != task_id:
                raise ValueError(f"it holds task {entry.task.id}")
        except (gzip.BadGzipFile, zlib.error, EOFError, ValueError) as error:
            raise ValueError(f"{file} is damaged ({error}): delete it, and repeat the command") from None
        maps = [np.frombuffer(base64.b64decode(one), "<f2").astype(np.float32) for one in entry.cognitive_maps]
        queries, no_frames = list(dict.fromkeys(asked.query for asked in entry.answers)), np.empty(0, np.uint8)
        episode = Episode(entry.task, entry.scene, no_frames, entry.actions, [], entry.poses, entry.regions, queries)
        return Rollout(episode, entry.distances, entry.answers, maps, entry.answers_without_recall)

    def _file(self, contender: str, task_id: str) -> Path:
        return self.folder / contender / f"{quote(task_id, safe='')}.json.gz"

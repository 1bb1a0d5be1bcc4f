"""The part of `lasar eval` that loads models and rolls them out, in one process or several."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

import joblib
import numpy as np
import torch

from lasar.devices import choose_device
from lasar.evaluation.baselines import AGENT, NO_IMAGES, SAME_QUESTIONS, follow
from lasar.evaluation.outcomes import Rollout
from lasar.evaluation.rollouts import retrace, roll_out
from lasar.mindcraft.workers import default_workers, run_lots, with_progress, worker_number
from lasar.model import Stream, load_model
from lasar.model.manifest import checkpoint_files
from lasar.model.memory import normalize
from lasar_kernels import nearest_code

if TYPE_CHECKING:
    from lasar.evaluation.job import Evaluation

MAPPED_EPISODES = 48  # whose cognitive maps and atlas usage are kept, which is enough for the report's pictures
ATLAS_FRAMES = 32  # of each of those
SMALL_BYTES = 40e6  # a smaller checkpoint gains little from threads, and stalls on them if the cores are busy
EPISODES_A_WORKER = 50  # fewer do not repay the seconds that a process takes to start


def roll_out_missing(job: "Evaluation", groups: Sequence[Sequence[str]], rollouts: int) -> None:
    """Saves the `rollouts` that the tasks of `groups` still lack."""
    workers, threads = job.workers or _default_workers(job, sum(map(len, groups))), torch.get_num_threads()
    try:
        for _ in with_progress("Rolling out", run_lots(_Worker(job, workers), groups, workers), rollouts):
            pass
    finally:
        torch.set_num_threads(threads)


class _Worker:
    """Loads each model once, when it is first needed."""

    def __init__(self, job: "Evaluation", workers: int) -> None:
        self.job, self._workers, self._mapped = job, workers, set(job.task_ids[:MAPPED_EPISODES])
        self._streams: dict[Path, Stream] = {}

    def __call__(self, lot: Sequence[str]) -> Iterator[None]:
        for contender, rollout in chain(self._models(lot), self._rules(lot)):
            if contender == AGENT and rollout.episode.task.id in self._mapped:
                rollout = replace(rollout, atlas_usage=self._atlas_usage(rollout))
            else:
                rollout = replace(rollout, cognitive_maps=[])
            self.job.saved.write(contender, rollout)
            yield

    def _models(self, lot: Sequence[str]) -> Iterator[tuple[str, Rollout]]:
        job = self.job
        for contender in (AGENT, NO_IMAGES, SAME_QUESTIONS) if job.blind else (AGENT,):
            if not (waiting := [task_id for task_id in lot if not job.saved.has(contender, task_id)]):
                continue
            stream = self._stream(job.blind if job.blind and contender != AGENT else job.checkpoint)
            if contender == SAME_QUESTIONS:
                rollouts = retrace(stream, (job.saved.read(AGENT, task_id) for task_id in waiting))
            else:
                rollouts = roll_out(
                    stream,
                    map(job.suite.open, waiting),
                    questions=job.questions,
                    multiple_choice=job.multiple_choice,
                    max_steps=job.max_steps,
                    without_recall=contender == AGENT,
                    keep_frames=False,
                )
            yield from ((contender, rollout) for rollout in rollouts)

    def _rules(self, lot: Sequence[str]) -> Iterator[tuple[str, Rollout]]:
        job = self.job
        for task_id in lot:
            if waiting := [name for name in job.rules if not job.saved.has(name, task_id)]:
                simulator, task = job.suite.open(task_id)
                yield from ((name, follow(job.rules[name], simulator, task, job.max_steps)) for name in waiting)

    @torch.no_grad()
    def _atlas_usage(self, rollout: Rollout) -> list[int]:
        """Hard assignments of the tokens of frames that are spread along the walk."""
        stream, poses = self._stream(self.job.checkpoint), rollout.episode.poses[:-1]
        model, simulator = stream.model, self.job.suite.open(rollout.episode.task.id)[0]
        if model.config.blind or not model.config.uses_map:
            return []
        frames = np.stack([simulator.render(pose).rgb for pose in poses[:: -(-len(poses) // ATLAS_FRAMES)]])
        codes = []
        for batch in torch.from_numpy(frames).split(stream.size):  # no more at once than a step takes
            fused = normalize(model.fusion(model.encode(batch)))
            codes.append(nearest_code(fused, model.memory.atlas.codes).flatten())
        return torch.cat(codes).bincount(minlength=model.config.atlas_codes).tolist()

    def _stream(self, checkpoint: Path) -> Stream:
        """The number of rows or of threads changes the logits' last bits, so neither follows the work that is left."""
        if checkpoint not in self._streams:
            job, device = self.job, choose_device(self.job.device)
            if device == torch.device("cuda"):
                device = torch.device("cuda", worker_number() % torch.cuda.device_count())
                torch.cuda.set_device(device)
            model = load_model(checkpoint, device=device, quantization=job.quantization)
            share = 1 if _is_small(job.checkpoint) else max(1, joblib.cpu_count() // self._workers)
            torch.set_num_threads(min(torch.get_num_threads(), share))
            self._streams[checkpoint] = Stream(model, min(job.batch_size, max(map(len, job.suite.groups))))
        return self._streams[checkpoint]


def _default_workers(job: "Evaluation", episodes: int) -> int:
    if choose_device(job.device).type != "cpu" or not _is_small(job.checkpoint):
        return 1
    return max(1, min(default_workers(), episodes // EPISODES_A_WORKER))


def _is_small(checkpoint: Path) -> bool:
    return sum(file.stat().st_size for file in checkpoint_files(checkpoint)) < SMALL_BYTES

"""`lasar eval`: a checkpoint and its baselines on a suite, over several processes, resuming where it stopped."""

import hashlib
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from pathlib import Path

import joblib
import numpy as np
import torch
from transformers.utils.logging import disable_progress_bar

from lasar.devices import choose_device
from lasar.evaluation.baselines import (
    AGENT,
    NO_IMAGES,
    SAME_QUESTIONS,
    BlindPriors,
    Rule,
    follow,
    require_blind,
    tabulate,
    walking_rules,
)
from lasar.evaluation.journal import Journal
from lasar.evaluation.metrics import Scores
from lasar.evaluation.outcomes import Rollout
from lasar.evaluation.replays import render_again
from lasar.evaluation.rollouts import QUESTIONS, require_same_body, retrace, roll_out
from lasar.folders import claim_or_resume, holding, sweep
from lasar.mindcraft import Houses, Suite
from lasar.mindcraft.recording import check_questions, expert_records
from lasar.mindcraft.store import Record, Store
from lasar.mindcraft.tasks import MAX_STEPS
from lasar.mindcraft.workers import default_workers, run_lots, with_progress, worker_number
from lasar.model import Stream, load_model
from lasar.model.config import Quantization
from lasar.model.manifest import CONFIG, ENCODERS, REASONER, WEIGHTS, load_config
from lasar.model.memory import normalize
from lasar.model.text import Text

FORMAT_VERSION = 1
SETTINGS, ROLLOUTS = "eval.json", "rollouts"
MAPPED_EPISODES = 48  # whose cognitive maps and atlas usage are kept, which is enough for the report's pictures
ATLAS_FRAMES = 32  # of each of those
SMALL_BYTES = 40e6  # a smaller checkpoint gains little from threads, and stalls on them if the cores are busy
EPISODES_A_WORKER = 50  # fewer do not repay the seconds that a process takes to start
PRIOR_HOUSES, PRIOR_QUESTIONS, PRIOR_PIXELS = 1000, 8, 64


@dataclass(frozen=True)
class Evaluation:
    """A job that keeps its finished rollouts in `out`.

    `blind` is a checkpoint that was trained without images. The other blind baselines are fitted to the store
    `training_data`, or by default, for generated houses, to new training episodes. By default a small model on the
    CPU gets a worker for each core, and any other gets one.
    """

    checkpoint: Path
    suite: Suite
    out: Path
    blind: Path | None = None
    training_data: Path | None = None
    questions: int = QUESTIONS
    multiple_choice: bool = False
    max_steps: int = MAX_STEPS
    quantization: Quantization | None = None
    device: str | None = None
    batch_size: int = 16
    workers: int | None = None

    def __post_init__(self) -> None:
        check_questions(self.questions)
        for name in ("max_steps", "batch_size", "workers"):
            if getattr(self, name) is not None and getattr(self, name) < 1:
                raise ValueError(f"{name.replace('_', ' ')} must be at least 1, not {getattr(self, name)}")
        body = load_config(self.checkpoint).embodiment
        require_same_body(body, self.suite.embodiment, "the tasks'")
        if (self.blind or self.training_data) and not self.suite.has_goals:
            raise ValueError(f"the split {self.suite.split} has no goals, so no baseline can be scored on it")
        if self.blind:
            require_blind(load_config(self.blind), body)
        if self._store:
            if self._store.is_held_out:
                raise ValueError(f"{self.training_data} holds the {self._store.split} split, and not training data")
            require_same_body(body, self._store.embodiment.with_frames_of(body), f"that of {self.training_data}")

    @cached_property
    def task_ids(self) -> list[str]:
        return list(chain.from_iterable(self.suite.groups))

    def run(self) -> list[Rollout]:
        """Does what is left to do, and returns the agent's rollouts in the suite's order, without their frames."""
        settings, threads = self._settings(), torch.get_num_threads()
        with holding(self.out / SETTINGS):
            claim_or_resume(self.out / SETTINGS, settings)
            if self.journal.count(AGENT) > sum(self.journal.has(AGENT, task_id) for task_id in self.task_ids):
                raise FileExistsError(  # or their scores would give way to those of a part
                    f"{self.out} already has episodes past the first {len(self.task_ids):,}: "
                    "ask for as many as before, or choose another --out"
                )
            try:
                waiting = [[task_id for task_id in group if self._missing(task_id)] for group in self.suite.groups]
                total = sum(len(self._missing(task_id)) for group in waiting for task_id in group)
                workers = self.workers or self._default_workers(sum(map(len, waiting)))
                for _ in with_progress("Rolling out", run_lots(_Worker(self, workers), waiting, workers), total):
                    pass
            finally:
                torch.set_num_threads(threads)
                if self.journal.is_empty:  # so that a corrected command may use the folder
                    shutil.rmtree(self.journal.folder, ignore_errors=True)
                    (self.out / SETTINGS).unlink()
            sweep(self.out)
        return list(self._read(AGENT))

    def metrics(self, rollouts: Sequence[Rollout]) -> Scores:
        """The contents of `metrics.json`, given what `run` returned."""
        return tabulate({name: self._read(name) for name in self.contenders} | {AGENT: rollouts}, self.priors)

    def with_frames(self, rollout: Rollout) -> Rollout:
        return render_again(rollout, self.suite.open(rollout.episode.task.id)[0])

    @cached_property
    def priors(self) -> BlindPriors | None:
        if self._store:
            return BlindPriors(self._store)
        if not isinstance(self.suite, Houses):
            return None
        return BlindPriors(self.journal.training_records(self._generate_training_records))

    def _generate_training_records(self) -> list[Record]:
        body = self.suite.embodiment
        shrink = min(1.0, PRIOR_PIXELS / body.image_width)  # the text hardly depends on the size of the frames
        size = {name: round(getattr(body, name) * shrink) for name in ("image_height", "image_width")}
        houses = Houses("train", replace(body, **size), PRIOR_HOUSES)
        records = expert_records(houses, PRIOR_QUESTIONS, self.workers or default_workers())
        records = with_progress("Fitting the blind baselines", records, PRIOR_HOUSES)
        return sorted((replace(record, poses=None) for record in records), key=lambda record: record.id)

    @cached_property
    def _store(self) -> Store | None:
        return Store(self.training_data) if self.training_data else None

    @property
    def journal(self) -> Journal:
        return Journal(self.out / ROLLOUTS)

    @cached_property
    def contenders(self) -> list[str]:
        return [AGENT, *self.rules, *((NO_IMAGES, SAME_QUESTIONS) if self.blind else ())]

    @cached_property
    def rules(self) -> dict[str, Rule]:
        return walking_rules(self.priors) if self.suite.has_goals else {}

    def _default_workers(self, episodes: int) -> int:
        if choose_device(self.device).type != "cpu" or not _is_small(self.checkpoint):
            return 1
        return max(1, min(default_workers(), episodes // EPISODES_A_WORKER))

    def _missing(self, task_id: str) -> list[str]:
        return [name for name in self.contenders if not self.journal.has(name, task_id)]

    def _read(self, contender: str) -> Iterator[Rollout]:
        return (self.journal.read(contender, task_id) for task_id in self.task_ids)

    def _settings(self) -> dict[str, object]:
        """All that a result depends on. Paths are not among it, but the contents of their files are."""
        return {
            "format_version": FORMAT_VERSION,
            "checkpoint": _digest(self.checkpoint),
            "blind": self.blind and _digest(self.blind),
            "training_data": self._store and self._store.fingerprint,
            "split": self.suite.split,
            **self.suite.settings,
            **{name: getattr(self, name) for name in ("questions", "multiple_choice", "max_steps", "quantization")},
            "device": choose_device(self.device).type,
        }


def require_readable(checkpoint: Path, instructions: Mapping[str, str]) -> None:
    """Refuse now an episode's instruction that would stop the job hours in."""
    text = Text.from_checkpoint(checkpoint)
    for episode, instruction in instructions.items():
        try:
            text.instruction(instruction)
        except ValueError as error:
            raise ValueError(f"episode {episode}: {error}") from None


class _Worker:
    """Loads each model once, when it is first needed."""

    def __init__(self, job: Evaluation, workers: int) -> None:
        self.job, self._workers, self._mapped = job, workers, set(job.task_ids[:MAPPED_EPISODES])
        self._streams: dict[Path, Stream] = {}

    def __call__(self, lot: Sequence[str]) -> Iterator[None]:
        for contender, rollout in chain(self._models(lot), self._rules(lot)):
            if contender == AGENT and rollout.episode.task.id in self._mapped:
                rollout = replace(rollout, atlas_usage=self._atlas_usage(rollout))
            else:
                rollout = replace(rollout, cognitive_maps=[])
            self.job.journal.write(contender, rollout)
            yield

    def _models(self, lot: Sequence[str]) -> Iterator[tuple[str, Rollout]]:
        job = self.job
        for contender in (AGENT, NO_IMAGES, SAME_QUESTIONS) if job.blind else (AGENT,):
            if not (waiting := [task_id for task_id in lot if not job.journal.has(contender, task_id)]):
                continue
            stream = self._stream(job.blind if job.blind and contender != AGENT else job.checkpoint)
            if contender == SAME_QUESTIONS:
                rollouts = retrace(stream, (job.journal.read(AGENT, task_id) for task_id in waiting))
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
            if waiting := [name for name in job.rules if not job.journal.has(name, task_id)]:
                simulator, task = job.suite.open(task_id)
                yield from ((name, follow(job.rules[name], simulator, task, job.max_steps)) for name in waiting)

    @torch.no_grad()
    def _atlas_usage(self, rollout: Rollout) -> list[int]:
        """Hard assignments of the tokens of frames that are spread along the walk."""
        stream, poses = self._stream(self.job.checkpoint), rollout.episode.poses[:-1]
        model, simulator = stream.model, self.job.suite.open(rollout.episode.task.id)[0]
        if not model.config.uses_map:
            return []
        frames = np.stack([simulator.render(pose).rgb for pose in poses[:: -(-len(poses) // ATLAS_FRAMES)]])
        codes = []
        for batch in torch.from_numpy(frames).split(stream.size):  # no more at once than a step takes
            fused = model.perceive(model.encode(batch), torch.zeros(len(batch), device=model.device))[0]
            codes.append(model.memory.atlas(normalize(fused), return_nearest=True)[1].flatten())
        return torch.cat(codes).bincount(minlength=model.config.atlas_codes).tolist()

    def _stream(self, checkpoint: Path) -> Stream:
        """The number of rows or of threads changes the logits' last bits, so neither follows the work that is left."""
        if checkpoint not in self._streams:
            job, device = self.job, choose_device(self.job.device)
            if device == torch.device("cuda"):
                device = torch.device("cuda", worker_number() % torch.cuda.device_count())
                torch.cuda.set_device(device)
            disable_progress_bar()
            model = load_model(checkpoint, device=device, quantization=job.quantization)
            share = 1 if _is_small(job.checkpoint) else max(1, joblib.cpu_count() // self._workers)
            torch.set_num_threads(min(torch.get_num_threads(), share))
            self._streams[checkpoint] = Stream(model, min(job.batch_size, max(map(len, job.suite.groups))))
        return self._streams[checkpoint]


def _files(checkpoint: Path) -> list[Path]:
    parts = (file for part in (REASONER, *ENCODERS) for file in (checkpoint / part).glob("[!.]*") if file.is_file())
    return [checkpoint / CONFIG, checkpoint / WEIGHTS, *sorted(parts)]


def _is_small(checkpoint: Path) -> bool:
    return sum(file.stat().st_size for file in _files(checkpoint)) < SMALL_BYTES


def _digest(checkpoint: Path) -> str:
    digest = hashlib.sha256()
    for path in _files(checkpoint):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]

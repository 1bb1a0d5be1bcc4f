"""`lasar eval`: a checkpoint and its baselines on a suite, over several processes, resuming where it stopped."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path

import joblib
import torch
from transformers.utils.logging import disable_progress_bar

from lasar.devices import choose_device
from lasar.evaluation.baselines import (
    AGENT,
    NO_IMAGES,
    SAME_QUESTIONS,
    BlindPriors,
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
from lasar.folders import claim_or_resume
from lasar.mindcraft import Houses, Suite
from lasar.mindcraft.recording import check_questions, record_walk
from lasar.mindcraft.store import Record, Store
from lasar.mindcraft.tasks import MAX_STEPS
from lasar.mindcraft.workers import run_lots, sweep, with_progress
from lasar.model import Stream, load_model
from lasar.model.checkpoint import CONFIG, ENCODERS, REASONER, WEIGHTS, load_config
from lasar.model.config import Quantization

FORMAT_VERSION = 1
SETTINGS, ROLLOUTS = "eval.json", "rollouts"
MAPPED_EPISODES = 48  # whose cognitive maps are kept, which is enough for the report's picture
PRIOR_HOUSES, PRIOR_QUESTIONS, PRIOR_PIXELS = 1000, 8, 64


@dataclass(frozen=True)
class Evaluation:
    """A job that keeps its finished rollouts in `out`.

    `blind` is a checkpoint that was trained without images. The other blind baselines are fitted to the store
    `training_data`, or by default, for generated houses, to new training episodes.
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
    workers: int = 1

    def __post_init__(self) -> None:
        check_questions(self.questions)
        for name in ("max_steps", "batch_size", "workers"):
            if getattr(self, name) < 1:
                raise ValueError(f"{name.replace('_', ' ')} must be at least 1, not {getattr(self, name)}")
        body = load_config(self.checkpoint).embodiment
        require_same_body(body, self.suite.embodiment, "the tasks'")
        if self.blind:
            require_blind(load_config(self.blind), body)
        if self._store:
            at_our_size = replace(self._store.embodiment, image_height=body.image_height, image_width=body.image_width)
            require_same_body(body, at_our_size, f"that of {self.training_data}")

    @cached_property
    def task_ids(self) -> list[str]:
        return list(chain.from_iterable(self.suite.groups))

    def run(self) -> list[Rollout]:
        """Does what is left to do, and returns the agent's rollouts in the suite's order, without their frames."""
        claim_or_resume(self.out / SETTINGS, self._settings())
        try:
            waiting = [[task_id for task_id in group if self._missing(task_id)] for group in self.suite.groups]
            total = sum(len(self._missing(task_id)) for group in waiting for task_id in group)
            rows = min(self.batch_size, max(map(len, waiting)), -(-len(self.task_ids) // self.workers))
            for _ in with_progress("Rolling out", run_lots(_Worker(self, rows), waiting, self.workers), total):
                pass
        finally:
            if not self.journal.folder.exists():  # so that a corrected command may use the folder
                (self.out / SETTINGS).unlink()
        sweep(self.journal.folder)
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
        body = self.suite.embodiment
        shrink = min(1.0, PRIOR_PIXELS / body.image_width)  # the text hardly depends on the size of the frames
        size = {name: round(getattr(body, name) * shrink) for name in ("image_height", "image_width")}
        houses = Houses("train", replace(body, **size), PRIOR_HOUSES)
        records = run_lots(partial(_expert_records, houses), houses.groups, self.workers)
        records = with_progress("Fitting the blind baselines", records, PRIOR_HOUSES)
        return BlindPriors(sorted(records, key=lambda record: record.id))

    @cached_property
    def _store(self) -> Store | None:
        return Store(self.training_data) if self.training_data else None

    @property
    def journal(self) -> Journal:
        return Journal(self.out / ROLLOUTS)

    @cached_property
    def contenders(self) -> list[str]:
        blind = [NO_IMAGES, SAME_QUESTIONS] if self.blind else []
        return [AGENT, *walking_rules(self.priors), *blind] if self.suite.has_goals else [AGENT]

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


class _Worker:
    """Loads each model once, when it is first needed."""

    def __init__(self, job: Evaluation, rows: int) -> None:
        self.job, self.rows = job, rows
        self._streams: dict[Path, Stream] = {}

    def __call__(self, lot: Sequence[str]) -> Iterator[None]:
        mapped = set(self.job.task_ids[:MAPPED_EPISODES])
        for name in self.job.contenders:
            if waiting := [task_id for task_id in lot if not self.job.journal.has(name, task_id)]:
                for rollout in self._roll_out(name, waiting):
                    is_mapped = name == AGENT and rollout.episode.task.id in mapped
                    self.job.journal.write(name, rollout if is_mapped else replace(rollout, cognitive_maps=[]))
                    yield

    def _roll_out(self, contender: str, task_ids: list[str]) -> Iterator[Rollout]:
        job, tasks = self.job, map(self.job.suite.open, task_ids)
        if contender not in (AGENT, NO_IMAGES, SAME_QUESTIONS):
            rule = walking_rules(job.priors)[contender]
            return (follow(rule, simulator, task, job.max_steps) for simulator, task in tasks)
        stream = self._stream(job.blind if job.blind and contender != AGENT else job.checkpoint)
        if contender == SAME_QUESTIONS:
            return retrace(stream, (job.journal.read(AGENT, task_id) for task_id in task_ids))
        return roll_out(
            stream,
            tasks,
            questions=job.questions,
            multiple_choice=job.multiple_choice,
            max_steps=job.max_steps,
            without_recall=contender == AGENT,
            keep_frames=False,
        )

    def _stream(self, checkpoint: Path) -> Stream:
        if checkpoint not in self._streams:
            job = self.job
            disable_progress_bar()
            torch.set_num_threads(min(torch.get_num_threads(), max(1, joblib.cpu_count() // job.workers)))
            model = load_model(checkpoint, device=choose_device(job.device), quantization=job.quantization)
            self._streams[checkpoint] = Stream(model, self.rows)
        return self._streams[checkpoint]


def _expert_records(houses: Houses, lot: Sequence[str]) -> Iterator[Record]:
    return (record_walk(houses, task_id, PRIOR_QUESTIONS)[0] for task_id in lot)


def _digest(checkpoint: Path) -> str:
    parts = (file for part in (REASONER, *ENCODERS) for file in (checkpoint / part).glob("[!.]*") if file.is_file())
    digest = hashlib.sha256()
    for path in (checkpoint / CONFIG, checkpoint / WEIGHTS, *sorted(parts)):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]

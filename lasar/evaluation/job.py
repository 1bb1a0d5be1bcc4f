"""`lasar eval`: a checkpoint and its baselines on a suite, resuming where it stopped.

torch and the models load only once the job is known to be sound, and to have work left.
"""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from pathlib import Path

from lasar.evaluation.baselines import (
    AGENT,
    NO_IMAGES,
    SAME_QUESTIONS,
    BlindPriors,
    Rule,
    require_blind,
    tabulate,
    walking_rules,
)
from lasar.evaluation.leaderboard import MAX_POSITIONS
from lasar.evaluation.metrics import Scores
from lasar.evaluation.outcomes import Rollout
from lasar.evaluation.protocol import QUESTIONS, require_same_body
from lasar.evaluation.replays import render_again
from lasar.evaluation.rollout_folder import RolloutFolder
from lasar.folders import claim_or_resume, holding, require_resumable, sweep
from lasar.mindcraft import Houses, Suite
from lasar.mindcraft.episodes import check_questions
from lasar.mindcraft.recording import expert_records
from lasar.mindcraft.store import Record, Store
from lasar.mindcraft.tasks import MAX_STEPS
from lasar.mindcraft.workers import default_workers, with_progress
from lasar.model.config import Quantization
from lasar.model.manifest import checkpoint_digest, load_config
from lasar.model.text import Text
from lasar.records import naming

FORMAT_VERSION = 1
SETTINGS, ROLLOUTS = "eval.json", "rollouts"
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
        if self.max_steps >= MAX_POSITIONS:
            raise ValueError(f"max steps must be under {MAX_POSITIONS:,}, not {self.max_steps:,}")
        body = load_config(self.checkpoint).embodiment
        require_same_body(body, self.suite.embodiment, "the tasks'")
        if (self.blind or self.training_data) and not self.suite.has_goals:
            raise ValueError(f"the split {self.suite.split} has no goals, so no baseline can be scored on it")
        if self.blind:
            require_blind(load_config(self.blind), body)
        if self._store is not None:
            if not self._store:
                raise ValueError(f"{self.training_data} holds no episodes")
            if self._store.is_held_out:
                raise ValueError(f"{self.training_data} holds the {self._store.split} split, and not training data")
            require_same_body(body, self._store.embodiment.with_frames_of(body), f"that of {self.training_data}")

    @cached_property
    def task_ids(self) -> list[str]:
        return list(chain.from_iterable(self.suite.groups))

    @contextmanager
    def run(self) -> Iterator[list[Rollout]]:
        """Does what is left to do, and yields the agent's rollouts in the suite's order, without their frames.

        The folder stays locked meanwhile, so that no other job mixes its results with the caller's.
        """
        require_resumable(record := self.out / SETTINGS, settings := self._settings())

        from lasar.devices import choose_device

        settings["device"] = choose_device(self.device).type
        with holding(record):
            claim_or_resume(record, settings)
            if self.saved.count(AGENT) > sum(self.saved.has(AGENT, task_id) for task_id in self.task_ids):
                raise FileExistsError(  # or their scores would give way to those of a part
                    f"{self.out} already has episodes past the first {len(self.task_ids):,}: "
                    "ask for as many as before, or choose another --out"
                )
            try:
                self._roll_out_missing()
            finally:
                if self.saved.is_empty:  # so that a corrected command may use the folder
                    shutil.rmtree(self.saved.folder, ignore_errors=True)
                    record.unlink()
            sweep(self.out)
            yield list(self._read(AGENT))

    def metrics(self, rollouts: Sequence[Rollout]) -> Scores:
        """The contents of `metrics.json`, given what `run` yields."""
        return tabulate({name: self._read(name) for name in self.contenders} | {AGENT: rollouts}, self.priors)

    def with_frames(self, rollout: Rollout) -> Rollout:
        return render_again(rollout, self.suite.open(rollout.episode.task.id)[0])

    @cached_property
    def priors(self) -> BlindPriors | None:
        if self._store:
            return BlindPriors(self._store)
        if not isinstance(self.suite, Houses):
            return None
        return BlindPriors(self.saved.training_records(self._generate_training_records))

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

    @cached_property
    def saved(self) -> RolloutFolder:
        return RolloutFolder(self.out / ROLLOUTS)

    @cached_property
    def contenders(self) -> list[str]:
        return [AGENT, *self.rules, *((NO_IMAGES, SAME_QUESTIONS) if self.blind else ())]

    @cached_property
    def rules(self) -> dict[str, Rule]:
        return walking_rules(self.priors) if self.suite.has_goals else {}

    def _roll_out_missing(self) -> None:
        missing = {task: sum(not self.saved.has(name, task) for name in self.contenders) for task in self.task_ids}
        if total := sum(missing.values()):
            from lasar.evaluation.worker import roll_out_missing

            roll_out_missing(self, [[task for task in group if missing[task]] for group in self.suite.groups], total)

    def _read(self, contender: str) -> Iterator[Rollout]:
        return (self.saved.read(contender, task_id) for task_id in self.task_ids)

    def _settings(self) -> dict[str, object]:
        """All that a result depends on, but the device. Paths are not among it: the contents of their files are."""
        return {
            "format_version": FORMAT_VERSION,
            "checkpoint": checkpoint_digest(self.checkpoint),
            "blind": self.blind and checkpoint_digest(self.blind),
            "training_data": self._store and self._store.fingerprint,
            "split": self.suite.split,
            **self.suite.settings,
            **{name: getattr(self, name) for name in ("questions", "multiple_choice", "max_steps", "quantization")},
        }


def require_readable(checkpoint: Path, instructions: Mapping[str, str]) -> None:
    """Refuse now an episode's instruction that would stop the job hours in."""
    text = Text.from_checkpoint(checkpoint)
    for episode, instruction in instructions.items():
        with naming(f"episode {episode}"):
            text.instruction(instruction)

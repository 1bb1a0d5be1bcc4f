"""`lasar data`: the expert's walks through a suite, written to a store."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np

from lasar.embodiment import Action
from lasar.folders import holding
from lasar.mindcraft.episodes import Walk, demonstrate
from lasar.mindcraft.store import HEADER, Record, Store, StoreWriter
from lasar.mindcraft.suites import Suite
from lasar.mindcraft.workers import run_lots, with_progress
from lasar.worlds.interface import NoPath

MAX_QUESTIONS = 1000


def record_suite(
    suite: Suite, out: str | Path, *, questions: int = 16, detours: float = 0.03, workers: int = 1
) -> tuple[Store, list[str]]:
    """Makes a store, or resumes it. Also returns the ids of tasks left out, where the expert does not reach the goal.

    The store's bytes depend neither on the number of workers nor on how often the job was stopped.
    """
    check_questions(questions)
    if not suite.has_goals:
        raise ValueError(f"the split {suite.split} has no goals for the expert to walk to")
    if not 0 <= detours <= 0.25:
        raise ValueError(f"the chance of a detour must be from 0 to 0.25, not {detours}")
    settings = {**suite.settings, "questions": questions, "detours": detours}
    numbers, total = count(), sum(map(len, suite.groups))
    with holding(Path(out, HEADER)):
        writer = StoreWriter(out, suite.embodiment, suite.split, settings)
        if (begun := max(writer.numbers(), default=-1) + 1) > total:
            raise FileExistsError(f"{out} already reaches episode {begun:,}: ask for as many, or choose another --out")
        numbered = [[(next(numbers), task_id) for task_id in group] for group in suite.groups]
        waiting = [[task for task in group if not writer.has(task[0])] for group in numbered]
        written = run_lots(partial(_write, suite, writer, questions, detours), waiting, workers)
        left_out = sorted(filter(None, with_progress("Following the expert", written, sum(map(len, waiting)))))
        if len(left_out) == total:
            raise ValueError(f"the expert reaches none of the {total} goals: are these the episodes' own scenes?")
        return writer.finish(), left_out


def check_questions(questions: int) -> None:
    if not 0 <= questions <= MAX_QUESTIONS:
        raise ValueError(f"the number of questions an episode must be from 0 to {MAX_QUESTIONS:,}, not {questions}")


def record_walk(suite: Suite, task_id: str, questions: int, detours: float = 0.0) -> tuple[Record, list[np.ndarray]]:
    """The expert's walk through a task, and its frames. Raises `NoPath` if it does not end at the goal."""
    walk = Walk(*suite.open(task_id), questions=questions, keep_frames=False)
    frames = [view.rgb for view in demonstrate(walk, detours)]
    if walk.actions[-1] != Action.STOP:
        raise NoPath(f"The expert is not at the goal of task {task_id} after {walk.max_steps} steps.")
    return Record.of(walk.episode()), frames


def expert_records(suite: Suite, questions: int, workers: int = 1) -> Iterator[Record]:
    """The expert's walks without their frames, in no fixed order."""
    return run_lots(partial(_records, suite, questions), suite.groups, workers)


def _records(suite: Suite, questions: int, lot: Sequence[str]) -> Iterator[Record]:
    return (record_walk(suite, task_id, questions)[0] for task_id in lot)


def _write(
    suite: Suite, writer: StoreWriter, questions: int, detours: float, lot: Sequence[tuple[int, str]]
) -> Iterator[str | None]:
    for number, task_id in lot:
        try:
            writer.write(number, *record_walk(suite, task_id, questions, detours))
        except NoPath:
            yield task_id
        else:
            yield None

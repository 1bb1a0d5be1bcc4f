"""`lasar data`: the expert's walks through a suite, written to a store."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np

from lasar.embodiment import Action
from lasar.folders import holding
from lasar.mindcraft.episodes import Walk, check_questions, demonstrate
from lasar.mindcraft.store import HEADER, Record, Store, StoreWriter
from lasar.mindcraft.suites import Suite
from lasar.mindcraft.workers import run_lots, with_progress
from lasar.worlds.interface import NoPath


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
    numbers, groups = count(), suite.groups
    total = sum(map(len, groups))
    with holding(Path(out, HEADER).expanduser()):
        writer = StoreWriter(out, suite.embodiment, suite.split, settings)
        done = set(writer.numbers())
        if (begun := max(done, default=-1) + 1) > total:
            raise FileExistsError(f"{out} already reaches episode {begun:,}: ask for as many, or choose another --out")
        numbered = [[(next(numbers), task_id) for task_id in group] for group in groups]
        waiting = [[task for task in group if task[0] not in done] for group in numbered]
        written = run_lots(partial(_write, suite, writer, questions, detours), waiting, workers)
        left_out = sorted(filter(None, with_progress("Following the expert", written, sum(map(len, waiting)))))
        if len(left_out) == total:
            raise ValueError(f"the expert reaches none of the {total} goals: are these the episodes' own scenes?")
        return writer.finish(), left_out


def expert_records(suite: Suite, questions: int, workers: int = 1) -> Iterator[Record]:
    """The expert's walks without their frames, in no fixed order."""
    return run_lots(partial(_records, suite, questions), suite.groups, workers)


def _walk(suite: Suite, task_id: str, questions: int, detours: float, see: Callable[[np.ndarray], object]) -> Record:
    """The expert's walk, which shows `see` each frame. Raises `NoPath` if it does not end at the goal."""
    walk = Walk(*suite.open(task_id), questions=questions, keep_frames=False)
    for view in demonstrate(walk, detours):
        see(view.rgb)
    if walk.actions[-1] != Action.STOP:
        raise NoPath(f"The expert is not at the goal of task {task_id} after {walk.max_steps} steps.")
    return Record.of(walk.episode())


def _records(suite: Suite, questions: int, lot: Sequence[str]) -> Iterator[Record]:
    return (_walk(suite, task_id, questions, 0.0, lambda _: None) for task_id in lot)


def _write(
    suite: Suite, writer: StoreWriter, questions: int, detours: float, lot: Sequence[tuple[int, str]]
) -> Iterator[str | None]:
    pictures: list[bytes] = []  # encoded as they come: a long walk's raw frames can take gigabytes
    for number, task_id in lot:
        pictures.clear()
        try:
            record = _walk(suite, task_id, questions, detours, lambda frame: pictures.append(writer.encode(frame)))
        except NoPath:
            yield task_id
        else:
            writer.write_encoded(number, record, pictures)
            yield None

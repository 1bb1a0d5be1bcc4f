"""Walks through a task, by the expert or anyone else, and the episodes that they leave."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from random import Random

import numpy as np
from joblib import Parallel, delayed

from lasar.embodiment import Action, Embodiment
from lasar.mindcraft.examiner import Examiner
from lasar.mindcraft.queries import Query
from lasar.mindcraft.tasks import MAX_STEPS, Split, Task, generate_task
from lasar.worlds import PixelLabels, Pose, Scene, Simulator, View, pixel_labels

QUESTIONS, MAX_QUESTIONS = 8, 1000
DETOUR_STEPS = 1, 4


@dataclass(frozen=True)
class Episode:
    """A finished walk of T steps. At step t the agent saw frames[t] from poses[t], then did actions[t]."""

    task: Task
    scene: Scene
    frames: np.ndarray  # uint8 [T, H, W, 3]; there are none if the walk kept none
    actions: list[Action]
    advice: list[Action]  # what the expert would have done at each step; empty if it was not consulted
    poses: list[Pose]  # T + 1: the last is where the walk ended
    regions: list[int]  # T: where the agent stood
    queries: list[Query]
    labels: PixelLabels | None = None

    @property
    def instruction(self) -> str:
        return self.task.instruction


class Walk:
    """An episode in progress: until `done`, choose an action for `view.rgb` and `act`.

    Questions fall on random steps within the length of the expert's route. Any that are still due when the walk
    ends fall on its last step, so that stopping early avoids none that can be asked.

    Without `expert`, or a goal, there is no `advice`. A task with no reference path has no questions.
    """

    advice: Action
    _view: View | None

    def __init__(
        self,
        simulator: Simulator,
        task: Task,
        *,
        questions: int = QUESTIONS,
        max_steps: int = MAX_STEPS,
        expert: bool = True,
        keep_frames: bool = True,
    ) -> None:
        check_questions(questions)
        if max_steps < 1:
            raise ValueError(f"max_steps must be at least 1, not {max_steps}.")
        self.simulator, self.task, self.max_steps = simulator, task, max_steps
        self.poses = [task.start]
        self.actions: list[Action] = []
        self.queries: list[Query] = []
        self.done = False
        self._keep_frames = keep_frames
        self._frames: list[np.ndarray] = []
        self._targets = [*task.waypoints, task.goal] if expert and task.goal is not None else []
        self._advice: list[Action] = []
        random = Random(f"questions {task.id}")
        self._examiner = Examiner(simulator, task, random)
        self._due = Counter(random.choices(range(len(task.reference)), k=questions if task.reference else 0))
        self._look()

    @property
    def view(self) -> View:
        """What the camera sees at the current step. It is rendered only if somebody looks."""
        if self._view is None:
            self._view = self.simulator.render(self.poses[len(self.actions) - self.done])
        return self._view

    def act(self, action: Action) -> list[Query]:
        """Ends the current step, and returns its queries: they are about its frame and earlier ones."""
        if self.done:
            raise RuntimeError(f"The walk through task {self.task.id} is over.")
        step = len(self.actions)
        self.poses.append(self.simulator.move(self.poses[-1], action))
        self.actions.append(Action(action))
        self.done = action == Action.STOP or len(self.actions) == self.max_steps
        due = self._due.total() if self.done else self._due.pop(step, 0)
        queries = [query for _ in range(due) if (query := self._examiner.ask())]
        self.queries += queries
        if not self.done:
            self._due[step + 1] += due - len(queries)
            self._look()
        return queries

    def episode(self, labels: PixelLabels | None = None) -> Episode:
        """The record of the finished walk."""
        regions = [self.simulator.region_at(pose.position) for pose in self.poses[:-1]]
        scene, body = self.simulator.scene, self.simulator.embodiment
        frames = np.array(self._frames, np.uint8).reshape(-1, body.image_height, body.image_width, 3)
        return Episode(self.task, scene, frames, self.actions, self._advice, self.poses, regions, self.queries, labels)

    def _look(self) -> None:
        pose = self.poses[-1]
        self._view = None
        if self._due.total():
            self._examiner.observe(pose, self.view)
        if self._keep_frames:
            self._frames.append(self.view.rgb)
        if self._targets:
            while (advice := self.simulator.advise(pose, self._targets[0])) == Action.STOP and self._targets[1:]:
                del self._targets[0]
            self.advice = advice
            self._advice.append(advice)


def check_questions(questions: int) -> None:
    if not 0 <= questions <= MAX_QUESTIONS:
        raise ValueError(f"the number of questions an episode must be from 0 to {MAX_QUESTIONS:,}, not {questions}")


def demonstrate(walk: Walk, detours: float = 0.0) -> Iterator[View]:
    """The expert takes a walk to its end. Yields what it sees before each step.

    `detours` is the chance at each step of starting a few wrong steps, so that `advice` shows how to recover.
    """
    if walk.task.goal is None:
        raise ValueError(f"Task {walk.task.id} has no goal for the expert to walk to, as in a benchmark's test split.")
    if not 0 <= detours <= 1:
        raise ValueError(f"The chance of a detour must be from 0 to 1, not {detours}.")
    random = Random(f"detours {walk.task.id}")
    detour: list[Action] = []
    while not walk.done:
        yield walk.view
        if not detour and random.random() < detours:
            detour = [random.choice((Action.FORWARD, Action.LEFT, Action.RIGHT))] * random.randint(*DETOUR_STEPS)
        walk.act(detour.pop() if detour and walk.advice != Action.STOP else walk.advice)


def generate_episode(
    split: Split,
    index: int,
    embodiment: Embodiment,
    *,
    questions: int = QUESTIONS,
    detours: float = 0.0,
    labels: bool = False,
) -> Episode:
    """The expert's walk through a generated task, as in `demonstrate`. `labels` keeps the per-pixel labels."""
    walk = Walk(*generate_task(split, index, embodiment), questions=questions)
    views = [view for view in demonstrate(walk, detours) if labels]
    return walk.episode(pixel_labels(walk.simulator.scene, views) if labels else None)


def generate_episodes(
    split: Split, indices: Iterable[int], embodiment: Embodiment, *, workers: int = 1, **options: float
) -> Iterator[Episode]:
    """`generate_episode` for each index, in order. The episodes do not depend on the number of worker processes."""
    jobs = (delayed(generate_episode)(split, index, embodiment, **options) for index in indices)
    return Parallel(n_jobs=workers, return_as="generator")(jobs)

"""What an agent did and said in an episode."""

from dataclasses import dataclass, field

import numpy as np

from lasar.mindcraft import Episode, Query, Walk


@dataclass(frozen=True)
class Answer:
    """What the agent said to one wording of a query."""

    query: Query
    question: str
    options: tuple[str, ...] | None  # as offered
    is_held_out: bool
    text: str

    @property
    def said(self) -> str:
        """The answer without case, surrounding space or a final full stop."""
        return normalise(self.text)

    @property
    def is_correct(self) -> bool:
        return self.said == normalise(self.query.answer) != ""


@dataclass(frozen=True)
class Rollout:
    """A scored episode's raw material."""

    episode: Episode
    distances: list[float]  # geodesic, from each of the episode's poses to the goal; empty if there is none
    answers: list[Answer] = field(default_factory=list)
    cognitive_maps: list[np.ndarray] = field(default_factory=list)  # m_t of each step, if the agent has one
    answers_without_recall: list[Answer] = field(default_factory=list)  # to retrospective questions, asked again
    atlas_usage: list[int] = field(default_factory=list)  # how many of its tokens chose each code, if counted


def measure(walk: Walk) -> tuple[Episode, list[float]]:
    """A finished walk's record, and its distances to the goal."""
    goal, positions = walk.task.goal, [pose.position for pose in walk.poses]
    if goal is None:
        return walk.episode(), []
    distances = {position: walk.simulator.distance(position, goal) for position in set(positions)}
    return walk.episode(), [distances[position] for position in positions]


def normalise(text: object) -> str:
    return " ".join(text.lower().strip().removesuffix(".").split()) if isinstance(text, str) else ""

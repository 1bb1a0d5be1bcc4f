"""VLN-CE's and MindCraft's metrics, with bootstrap intervals over episodes."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numba import njit

from lasar.embodiment import Action
from lasar.evaluation.outcomes import Answer, Rollout
from lasar.mindcraft import QueryType
from lasar.mindcraft.queries import RETROSPECTIVE
from lasar.worlds import Point

SUCCESS_DISTANCE = 3.0
RESAMPLES = 1000

Scores = dict[str, Any]
Ratio = tuple[float, float]  # one episode's part of a metric's numerator and denominator


def is_success(rollout: Rollout) -> bool:
    """Whether the agent called stop within 3 m of the goal."""
    return rollout.episode.actions[-1] == Action.STOP and rollout.distances[-1] < SUCCESS_DISTANCE


def ndtw(path: Sequence[Point], reference: Sequence[Point]) -> float:
    """Normalised dynamic time warping, exact. A turn on the spot adds no point to the path."""
    gaps = np.linalg.norm(np.array(_without_pauses(path), float)[:, None] - np.array(reference, float), axis=2)
    return math.exp(-_warp(gaps) / (SUCCESS_DISTANCE * len(reference)))


def score(rollouts: Iterable[Rollout], *, navigation: bool = True) -> Scores:
    """Each metric that applies, the count of `episodes`, and each metric's 95% interval under `intervals`."""
    ordered = sorted(rollouts, key=lambda rollout: rollout.episode.task.id)
    if not ordered:
        raise ValueError("There are no rollouts to score.")
    if unknown := [rollout.episode.task.id for rollout in ordered if rollout.episode.task.goal is None]:
        raise ValueError(f"Task {unknown[0]} has no goal, so only the benchmark's leaderboard can score it.")
    rows = answer_ratios([(rollout.answers, is_success(rollout) if navigation else None) for rollout in ordered])
    rows = [row | _without_recall(rollout) for rollout, row in zip(ordered, rows, strict=True)]
    if navigation:
        rows = [_navigation(rollout) | row for rollout, row in zip(ordered, rows, strict=True)]
    return pool(rows)


def pool(rows: Sequence[dict[str, Ratio]]) -> Scores:
    """The scores of episodes that each have a row. A metric that nothing counts towards is left out."""
    draws = np.random.default_rng(0).multinomial(len(rows), np.full(len(rows), 1 / len(rows)), RESAMPLES).astype(float)
    scores: Scores = {}
    intervals = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        parts = np.array([row.get(name, (0, 0)) for row in rows], float)
        if parts[:, 1].any():
            scores[name] = float(parts[:, 0].sum() / parts[:, 1].sum())
            above, below = (draws @ parts).T
            intervals[name] = np.quantile(above[below > 0] / below[below > 0], (0.025, 0.975)).tolist()
    return scores | {"episodes": len(rows), "intervals": intervals}


def navigation_ratios(
    path: Sequence[Point], reference: Sequence[Point], distances: Sequence[float], stopped: bool
) -> dict[str, Ratio]:
    """One walk's row. `distances` are geodesic, from each point of the path to the goal, or empty if not known."""
    length, fidelity = sum(itertools.starmap(math.dist, itertools.pairwise(path))), ndtw(path, reference)
    row: dict[str, Ratio] = {"path_length": (length, 1), "ndtw": (fidelity, 1)}
    if not distances:
        return row
    shortest, success = distances[0], stopped and distances[-1] < SUCCESS_DISTANCE
    return row | {
        "ne": (distances[-1], 1) if math.isfinite(distances[-1]) else (0, 0),
        "os": (min(distances) < SUCCESS_DISTANCE, 1),
        "sr": (success, 1),
        "spl": (success * (shortest / length if length > shortest else 1), 1),
        "sdtw": (success * fidelity, 1),
    }


def answer_ratios(episodes: Sequence[tuple[Sequence[Answer], bool | None]]) -> list[dict[str, Ratio]]:
    """A row for each episode's answers, and whether it was a success, where that is known."""
    earlier: dict[str, list[Answer]] = defaultdict(list)
    return [_answering(answers, success) | _consistency(answers, earlier) for answers, success in episodes]


def _navigation(rollout: Rollout) -> dict[str, Ratio]:
    episode = rollout.episode
    path, reference = [pose.position for pose in episode.poses], _without_pauses(episode.task.reference)
    return navigation_ratios(path, reference, rollout.distances, episode.actions[-1] == Action.STOP)


def _answering(answers: Sequence[Answer], success: bool | None) -> dict[str, Ratio]:
    familiar = [answer for answer in answers if not answer.is_held_out]
    erred = success is not None and any(not answer.is_correct for answer in familiar)
    return {
        "qa_acc": _accuracy(familiar),
        "qa_acc_held_out": _accuracy(answer for answer in answers if answer.is_held_out),
        **{f"qa_acc_{kind}": _accuracy(a for a in familiar if a.query.type == kind) for kind in QueryType},
        "gca": _accuracy(familiar if success else ()),
        "sr_at_wa": (bool(success) and erred, erred),
    }


def _without_recall(rollout: Rollout) -> dict[str, Ratio]:
    asked = rollout.answers_without_recall
    return {f"qa_acc_{kind}_no_recall": _accuracy(a for a in asked if a.query.type == kind) for kind in RETROSPECTIVE}


def _accuracy(answers: Iterable[Answer]) -> Ratio:
    marks = [answer.is_correct for answer in answers]
    return sum(marks), len(marks)


def _consistency(answers: Sequence[Answer], earlier: dict[str, list[Answer]]) -> dict[str, Ratio]:
    """Agreeing pairs of answers about one fact. Adds to `earlier`: a pair across episodes counts in the later one."""
    agreements: dict[str, list[bool]] = {"cmc": [], "cmc_held_out": []}
    for answer in answers:
        for other in earlier[answer.query.fact]:
            if answer.question != other.question:
                name = "cmc_held_out" if answer.is_held_out or other.is_held_out else "cmc"
                agreements[name].append(answer.said == other.said != "")
        earlier[answer.query.fact].append(answer)
    return {name: (sum(pairs), len(pairs)) for name, pairs in agreements.items()}


def _without_pauses(path: Sequence[Point]) -> list[Point]:
    return [point for point, _ in itertools.groupby(path)]


@njit(cache=True)
def _warp(gaps: np.ndarray) -> float:
    costs = np.full((gaps.shape[0] + 1, gaps.shape[1] + 1), np.inf)
    costs[0, 0] = 0
    for i in range(gaps.shape[0]):
        for j in range(gaps.shape[1]):
            costs[i + 1, j + 1] = gaps[i, j] + min(costs[i, j], costs[i, j + 1], costs[i + 1, j])
    return costs[-1, -1]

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
    rows = [_answering(rollout) | pairs for rollout, pairs in zip(ordered, _consistency(ordered), strict=True)]
    if navigation:
        rows = [_navigation(rollout) | row for rollout, row in zip(ordered, rows, strict=True)]
    draws = np.random.default_rng(0).multinomial(len(rows), np.full(len(rows), 1 / len(rows)), RESAMPLES)
    scores: Scores = {}
    intervals = {}
    for name in rows[0]:
        parts = np.array([row[name] for row in rows], float)
        if parts[:, 1].any():
            scores[name] = float(parts[:, 0].sum() / parts[:, 1].sum())
            above, below = (draws @ parts).T
            intervals[name] = np.quantile(above[below > 0] / below[below > 0], (0.025, 0.975)).tolist()
    return scores | {"episodes": len(rows), "intervals": intervals}


def _navigation(rollout: Rollout) -> dict[str, Ratio]:
    path, shortest = [pose.position for pose in rollout.episode.poses], rollout.distances[0]
    success, length = is_success(rollout), sum(itertools.starmap(math.dist, itertools.pairwise(path)))
    fidelity = ndtw(path, _without_pauses(rollout.episode.task.reference))
    erred = any(not answer.is_correct for answer in rollout.answers if not answer.is_held_out)
    return {
        "ne": (rollout.distances[-1], 1),
        "os": (min(rollout.distances) < SUCCESS_DISTANCE, 1),
        "sr": (success, 1),
        "spl": (success * (shortest / length if length > shortest else 1), 1),
        "ndtw": (fidelity, 1),
        "sdtw": (success * fidelity, 1),
        "gca": _accuracy(answer for answer in rollout.answers if success and not answer.is_held_out),
        "sr_at_wa": (success and erred, erred),
    }


def _answering(rollout: Rollout) -> dict[str, Ratio]:
    familiar = [answer for answer in rollout.answers if not answer.is_held_out]
    return {
        "qa_acc": _accuracy(familiar),
        "qa_acc_held_out": _accuracy(answer for answer in rollout.answers if answer.is_held_out),
        **{f"qa_acc_{kind}": _accuracy(a for a in familiar if a.query.type == kind) for kind in QueryType},
    }


def _accuracy(answers: Iterable[Answer]) -> Ratio:
    marks = [answer.is_correct for answer in answers]
    return sum(marks), len(marks)


def _consistency(rollouts: list[Rollout]) -> list[dict[str, Ratio]]:
    """Agreeing pairs of answers about one fact. A pair that spans two episodes counts towards the later one."""
    earlier: dict[str, list[Answer]] = defaultdict(list)
    rows = []
    for rollout in rollouts:
        agreements: dict[str, list[bool]] = {"cmc": [], "cmc_held_out": []}
        for answer in rollout.answers:
            for other in earlier[answer.query.fact]:
                if answer.question != other.question:
                    name = "cmc_held_out" if answer.is_held_out or other.is_held_out else "cmc"
                    agreements[name].append(answer.said == other.said != "")
            earlier[answer.query.fact].append(answer)
        rows.append({name: (float(sum(pairs)), float(len(pairs))) for name, pairs in agreements.items()})
    return rows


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

"""VLN-CE's and MindCraft's metrics, with bootstrap intervals over episodes."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from lasar.embodiment import Action
from lasar.evaluation.outcomes import Answer, Rollout
from lasar.mindcraft import QueryType
from lasar.mindcraft.queries import RETROSPECTIVE
from lasar.worlds import Point
from lasar.worlds.jit import jit

SUCCESS_DISTANCE = 3.0
RESAMPLES, RESAMPLES_AT_ONCE = 1000, 20

Scores = dict[str, Any]
Ratio = tuple[float, float]  # one episode's part of a metric's numerator and denominator
Points = Sequence[Point] | np.ndarray


def is_success(rollout: Rollout) -> bool:
    """Whether the agent called stop within 3 m of the goal."""
    return rollout.episode.actions[-1] == Action.STOP and rollout.distances[-1] < SUCCESS_DISTANCE


def ndtw(path: Points, reference: Points) -> float:
    """Normalised dynamic time warping, exact. As in VLN-CE, the path loses its pauses and the reference keeps them."""
    return math.exp(-_warp(without_pauses(path), _as_array(reference)) / (SUCCESS_DISTANCE * len(reference)))


def without_pauses(path: Points) -> np.ndarray:
    """[N, 3], where a turn on the spot adds no point."""
    points = _as_array(path)
    return points[np.concatenate(([True], (points[1:] != points[:-1]).any(1)))]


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
    names = dict.fromkeys(name for row in rows for name in row)
    parts = np.array([[row.get(name, (0, 0)) for row in rows] for name in names], float)  # [metrics, episodes, 2]
    random, evenly = np.random.default_rng(0), np.full(len(rows), 1 / len(rows))
    draws = (random.multinomial(len(rows), evenly, RESAMPLES_AT_ONCE) for _ in range(RESAMPLES // RESAMPLES_AT_ONCE))
    resampled = np.concatenate([counts.astype(float) @ parts for counts in draws], axis=1)
    scores: Scores = {}
    intervals = {}
    for name, part, (above, below) in zip(names, parts, resampled.mT, strict=True):
        if part[:, 1].any():
            scores[name] = float(part[:, 0].sum() / part[:, 1].sum())
            intervals[name] = np.quantile(above[below > 0] / below[below > 0], (0.025, 0.975)).tolist()
    return scores | {"episodes": len(rows), "intervals": intervals}


def navigation_ratios(path: Points, reference: Points, distances: Sequence[float], stopped: bool) -> dict[str, Ratio]:
    """One walk's row. `distances` are geodesic, from each point of the path to the goal, or empty if not known."""
    path = _as_array(path)
    length, fidelity = sum(itertools.starmap(math.dist, itertools.pairwise(path.tolist()))), ndtw(path, reference)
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
    earlier: Counter[tuple[object, ...]] = Counter()
    return [_answering(answers, success) | _consistency(answers, earlier) for answers, success in episodes]


def _navigation(rollout: Rollout) -> dict[str, Ratio]:
    episode, task = rollout.episode, rollout.episode.task
    path, reference = [pose.position for pose in episode.poses], task.locations or without_pauses(task.reference)
    return navigation_ratios(path, reference, rollout.distances, episode.actions[-1] == Action.STOP)


def _answering(answers: Sequence[Answer], success: bool | None) -> dict[str, Ratio]:
    familiar = [(answer.query.type, answer.is_correct) for answer in answers if not answer.is_held_out]
    accuracy = _share([mark for _, mark in familiar])
    erred = success is not None and accuracy[0] < accuracy[1]
    return {
        "qa_acc": accuracy,
        "qa_acc_held_out": _share([answer.is_correct for answer in answers if answer.is_held_out]),
        **{f"qa_acc_{kind}": _share([mark for of, mark in familiar if of == kind]) for kind in QueryType},
        "gca": accuracy if success else (0, 0),
        "sr_at_wa": (bool(success) and erred, erred),
    }


def _without_recall(rollout: Rollout) -> dict[str, Ratio]:
    asked = rollout.answers_without_recall
    return {
        f"qa_acc_{kind}_no_recall": _share([answer.is_correct for answer in asked if answer.query.type == kind])
        for kind in RETROSPECTIVE
    }


def _share(marks: Sequence[bool]) -> Ratio:
    return sum(marks), len(marks)


def _consistency(answers: Sequence[Answer], earlier: Counter[tuple[object, ...]]) -> dict[str, Ratio]:
    """Agreeing pairs of answers about one fact. Adds to `earlier`: a pair across episodes counts in the later one.

    Pairs are counted and not listed, as thousands of a scan's episodes may ask one fact. `earlier` counts answers by
    (fact, is_held_out, wording, what was said), where None stands for any.
    """
    agreeing, pairs = [0, 0], [0, 0]  # by whether either wording is held out
    for answer in answers:
        fact, wording, said = answer.query.fact, answer.question, answer.said
        for other in (False, True):
            if count := earlier.get((fact, other, None, None)):
                either = answer.is_held_out or other
                pairs[either] += count - earlier[fact, other, wording, None]
                if said:
                    agreeing[either] += earlier[fact, other, None, said] - earlier[fact, other, wording, said]
        earlier.update(itertools.product([fact], [answer.is_held_out], [wording, None], [said, None]))
    return {"cmc": (agreeing[False], pairs[False]), "cmc_held_out": (agreeing[True], pairs[True])}


def _as_array(path: Points) -> np.ndarray:
    points = np.ascontiguousarray(path, float)
    if not len(points) or points.shape[1:] != (3,) or not np.isfinite(points).all():
        raise ValueError("A path must be one or more points, each of three finite numbers.")
    return points


@jit()
def _warp(path: np.ndarray, reference: np.ndarray) -> float:
    """The cost of the cheapest warping. It keeps one row of the table."""
    costs = np.full(len(reference) + 1, np.inf)
    for i in range(len(path)):
        diagonal = np.inf if i else 0.0
        for j in range(len(reference)):
            x, y, z = path[i, 0] - reference[j, 0], path[i, 1] - reference[j, 1], path[i, 2] - reference[j, 2]
            cost = math.sqrt(x * x + y * y + z * z) + min(diagonal, costs[j], costs[j + 1])
            diagonal, costs[j + 1] = costs[j + 1], cost
    return costs[-1]

"""The files that VLN-CE's two leaderboards take: writing them, reading them, and scoring anybody's."""

import itertools
import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lasar.embodiment import Action
from lasar.evaluation.metrics import Ratio, Scores, navigation_ratios, pool, without_pauses
from lasar.folders import atomically
from lasar.mindcraft.scans import Scans
from lasar.mindcraft.vlnce import (
    BODIES,
    Route,
    ground_truth_beside,
    in_languages,
    read_expert_paths,
    read_routes,
    require_start,
)
from lasar.records import Placed, by_id, read_values, records_in
from lasar.worlds.habitat import require_scenes
from lasar.worlds.habitat_backend import NavMesh
from lasar.worlds.interface import Pose

MAX_POSITIONS = 10_000  # in one path; the benchmarks allow 500 steps
MAX_METRES = 1e6  # from the origin; lengths would overflow at the far end of the floats


class Trajectory(NamedTuple):
    path: np.ndarray  # [N, 3], without pauses
    stopped: bool


def write_leaderboard(out: Path, suite: Scans, walks: Mapping[str, tuple[Sequence[Pose], Sequence[Action]]]) -> Path:
    """Writes `predictions.json` for R2R or `predictions.jsonl` for RxR, from each walk's T + 1 poses and T actions."""
    if episode_ids := _by_instruction(suite.routes):
        path, text = out / "predictions.jsonl", ""
        for instruction, name in sorted(episode_ids.items()):
            positions = without_pauses([pose.position for pose in walks[name][0]]).tolist()
            text += json.dumps({"instruction_id": instruction, "path": positions}) + "\n"
    else:
        path, text = out / "predictions.json", json.dumps({name: _steps(*walks[name]) for name in suite.routes})
    with atomically(path) as partial:
        partial.write_text(text, encoding="utf-8")
    return path


def read_leaderboard(path: Path, routes: Mapping[str, Route]) -> dict[str, Trajectory]:
    """Either format, by episode id. An empty path is left out, as missing."""
    values = read_values(path)
    first = next(values)
    is_r2r = isinstance(first.value, dict) and not first.value.keys() & {"instruction_id", "episode_id", "path"}
    trajectories = {}
    for name, place, positions, stopped in (_r2r if is_r2r else _rxr)(itertools.chain([first], values), routes):
        if positions not in (None, []):
            trajectories[name] = Trajectory(_positions(positions, place), stopped)
            require_start(path, name, routes[name], trajectories[name].path[0].tolist())
    if not trajectories:
        raise ValueError(f"{path} holds no predictions")
    return trajectories


def score_files(
    episodes: Path,
    predictions: Path,
    ground_truth: Path | None = None,
    scenes: Path | None = None,
    languages: Sequence[str] = (),
) -> Scores:
    """`ndtw` and `path_length`, and with `scenes` the metrics that need a navmesh.

    An episode with no prediction scores 0, ends where it began, and has no path length.
    """
    every = read_routes(episodes)
    routes = in_languages(every, languages)
    if not all(route.goal for route in routes.values()):
        raise ValueError(f"{episodes} has no goals: a test split can only be scored by its leaderboard")
    experts = read_expert_paths(ground_truth or ground_truth_beside(episodes), routes)
    trajectories = read_leaderboard(predictions, every)
    walks = {
        name: trajectories.get(name) or Trajectory(np.array([route.start_position]), stopped=False)
        for name, route in routes.items()
    }
    distances = _distances(routes, walks, scenes) if scenes else {}
    rows = []
    for name, (path, stopped) in sorted(walks.items()):
        row = navigation_ratios(path, experts[name].locations, distances.get(name, []), stopped)
        rows.append(row if name in trajectories else _failed(row))
    missing = [name for name in routes if name not in trajectories]
    return pool(rows) | {"missing": len(missing), "missing_ids": missing}


def _r2r(values: Iterable[Placed], routes: Mapping[str, Route]) -> Iterator[tuple[str, str, Any, bool]]:
    """Each episode's id, place, positions and stop. The files of several runs may follow each other."""
    episodes = []
    for place, document in values:
        if not isinstance(document, dict):
            raise ValueError(f"{place} is not a JSON object")
        episodes += [Placed(place, {"episode id": name, "steps": steps}) for name, steps in document.items()]
    for name, (place, episode) in by_id(episodes, "episode id", known=routes).items():
        place, steps = f"{place}, episode {name}", episode["steps"]
        if steps in (None, []):
            continue
        try:
            positions, stopped = [step["position"] for step in steps], steps[-1]["stop"]
        except (LookupError, TypeError):
            raise ValueError(f'{place}: it must be a list of steps with "position" and "stop"') from None
        if stopped not in (True, False):
            raise ValueError(f'{place}: "stop" must be true or false, got {stopped!r:.60}')
        yield name, place, positions, bool(stopped)


def _rxr(values: Iterable[Placed], routes: Mapping[str, Route]) -> Iterator[tuple[str, str, Any, bool]]:
    """The same for RxR's format. It does not record the stop action, so its paths count as stopped."""
    if not (names := {str(instruction): name for instruction, name in _by_instruction(routes).items()}):
        raise ValueError(
            f"{next(iter(values)).place}: the predictions for this split must be one JSON object of episode ids, "
            'such as {"1": [{"position": [0, 0, 0], "stop": true}]}'
        )
    for instruction, (place, record) in by_id(records_in(values), "instruction_id", known=names).items():
        if "path" not in record:
            raise ValueError(f"{place} has no 'path'")
        yield names[instruction], place, record["path"], True


def _failed(row: Mapping[str, Ratio]) -> dict[str, Ratio]:
    return {metric: row[metric] if metric == "ne" else (0, metric != "path_length") for metric in row}


def _distances(routes: Mapping[str, Route], walks: Mapping[str, Trajectory], scenes: Path) -> dict[str, list[float]]:
    """Geodesic distances to the goal: from the episode's own start, and then from each point of its path."""
    by_scene = defaultdict(list)
    for name, route in routes.items():
        by_scene[route.scene_file(scenes), route.benchmark].append((name, route))
    require_scenes((scene for scene, _ in by_scene), labels=False)
    distances = {}
    for (scene, benchmark), members in by_scene.items():
        navmesh = NavMesh(scene, BODIES[benchmark])
        for name, route in members:
            assert route.goal is not None
            points = route.start_position, *walks[name].path.tolist()
            distances[name] = [navmesh.distance(point, route.goal) for point in points]
    return distances


def _by_instruction(routes: Mapping[str, Route]) -> dict[int, str]:
    """Episode ids by instruction id. It is empty unless those tell all the episodes apart, as in RxR's guide splits."""
    ids = {key: name for name, route in routes.items() if (key := route.instruction.instruction_id) is not None}
    return ids if len(ids) == len(routes) else {}


def _steps(poses: Sequence[Pose], actions: Sequence[Action]) -> list[dict[str, Any]]:
    return [
        {"position": pose.position, "heading": math.remainder(pose.yaw, math.tau), "stop": action == Action.STOP}
        for pose, action in zip(poses, (None, *actions), strict=True)
    ]


def _positions(value: Any, place: str) -> np.ndarray:
    try:
        points = np.array(value, float)  # also from the text that `json.dump(default=str)` makes of a float32
    except (OverflowError, TypeError, ValueError):
        points = np.empty(0)
    if points.shape[1:] != (3,) or not (abs(points) < MAX_METRES).all():
        raise ValueError(f"{place}: each position must be three finite numbers, in metres")
    if len(points := without_pauses(points)) > MAX_POSITIONS:
        raise ValueError(f"{place}: a path may have {MAX_POSITIONS:,} positions, and this has {len(points):,}")
    return points

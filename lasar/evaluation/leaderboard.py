"""The files that VLN-CE's two leaderboards take: writing them, reading them, and scoring anybody's."""

import itertools
import json
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lasar.embodiment import Action
from lasar.evaluation.metrics import Ratio, Scores, navigation_ratios, pool
from lasar.folders import atomically
from lasar.mindcraft.scans import Scans
from lasar.mindcraft.vlnce import (
    BODIES,
    SAME_PLACE,
    Route,
    ground_truth_beside,
    in_languages,
    read_expert_paths,
    read_routes,
)
from lasar.records import places_by_id, read_document, read_json_lines, read_unzipped
from lasar.worlds.habitat import require_scenes
from lasar.worlds.habitat_backend import NavMesh
from lasar.worlds.interface import Point, Pose

MAX_POSITIONS = 10_000  # in one path; the benchmarks allow 500 steps


class Trajectory(NamedTuple):
    path: list[Point]  # without pauses
    stopped: bool


def write_leaderboard(out: Path, suite: Scans, walks: Mapping[str, tuple[Sequence[Pose], Sequence[Action]]]) -> Path:
    """Writes `predictions.json` for R2R or `predictions.jsonl` for RxR, from each walk's T + 1 poses and T actions."""
    if episode_ids := _by_instruction(suite.routes):
        path, text = out / "predictions.jsonl", ""
        for instruction, name in sorted(episode_ids.items()):
            positions = [position for position, _ in itertools.groupby(pose.position for pose in walks[name][0])]
            text += json.dumps({"instruction_id": instruction, "path": positions}) + "\n"
    else:
        path, text = out / "predictions.json", json.dumps({name: _steps(*walks[name]) for name in suite.routes})
    with atomically(path) as partial:
        partial.write_text(text, encoding="utf-8")
    return path


def read_leaderboard(path: Path, routes: Mapping[str, Route]) -> dict[str, Trajectory]:
    """Either format, by episode id. RxR's does not record the stop action, so its paths count as stopped."""
    if b'"instruction_id"' in read_unzipped(path).replace(b"\0", b""):  # UTF-16 pads ASCII with zeros
        episode_ids = {str(instruction): name for instruction, name in _by_instruction(routes).items()}
        records = read_json_lines(path)
        return {
            episode_ids[instruction]: Trajectory(_positions(records[place].get("path"), place), stopped=True)
            for instruction, place in places_by_id(records, "instruction_id", known=episode_ids).items()
        }
    document = read_document(path)
    if not isinstance(document, dict):
        raise ValueError(f"{path} must hold a JSON object of episode ids, or JSON Lines with an instruction_id")
    trajectories = {}
    for name, steps in document.items():
        if name not in routes:
            raise ValueError(f"{path}: unknown episode id {name}")
        if not steps:
            continue
        try:
            positions, stopped = [step["position"] for step in steps], steps[-1]["stop"]
        except (KeyError, TypeError):
            raise ValueError(f'{path}, episode {name}: it must be a list of steps with "position" and "stop"') from None
        if stopped not in (True, False):
            raise ValueError(f'{path}, episode {name}: "stop" must be true or false, got {stopped!r}')
        trajectories[name] = Trajectory(_positions(positions, f"{path}, episode {name}"), bool(stopped))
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
    trajectories = {name: walked for name, walked in read_leaderboard(predictions, every).items() if walked.path}
    paths = {name: trajectories[name].path if name in trajectories else [] for name in routes}
    distances = _distances(routes, paths, scenes) if scenes else {}
    rows = []
    for name in sorted(routes):
        path, stopped = trajectories.get(name, Trajectory([routes[name].start_position], stopped=False))
        row = navigation_ratios(path, experts[name].locations, distances.get(name, []), stopped)
        rows.append(row if name in trajectories else _failed(row))
    missing = [name for name in routes if name not in trajectories]
    return pool(rows) | {"missing": len(missing), "missing_ids": missing}


def _failed(row: Mapping[str, Ratio]) -> dict[str, Ratio]:
    return {metric: row[metric] if metric == "ne" else (0, metric != "path_length") for metric in row}


def _distances(routes: Mapping[str, Route], paths: Mapping[str, list[Point]], scenes: Path) -> dict[str, list[float]]:
    """Geodesic distances to the goal: from the episode's own start, and then from each point of its path."""
    by_scene = defaultdict(list)
    for name, route in routes.items():
        if paths[name] and (gap := math.dist(paths[name][0], route.start_position)) > SAME_PLACE:
            raise ValueError(f"the path of episode {name} begins {gap:.1f} m from its start: is it of another split?")
        by_scene[route.scene_file(scenes), route.benchmark].append((name, route))
    require_scenes((scene for scene, _ in by_scene), labels=False)
    distances = {}
    for (scene, benchmark), members in by_scene.items():
        navmesh = NavMesh(scene, BODIES[benchmark])
        for name, route in members:
            assert route.goal is not None
            distances[name] = [navmesh.distance(point, route.goal) for point in (route.start_position, *paths[name])]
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


def _positions(value: Any, place: str) -> list[Point]:
    try:
        points = np.array([point for point, _ in itertools.groupby(value)])
    except (TypeError, ValueError):
        points = np.array(None)
    if points.shape == (0,):
        return []
    if points.dtype.kind not in "fi" or points.shape[1:] != (3,) or not np.isfinite(points).all():
        raise ValueError(f"{place}: each position must be three finite numbers")
    if len(points) > MAX_POSITIONS:
        raise ValueError(f"{place}: a path may have {MAX_POSITIONS:,} positions, and this has {len(points):,}")
    return list(map(tuple, points.tolist()))

"""Writes generated houses and their routes as Matterport3D and VLN-CE lay theirs out."""

import gzip
import json
import math
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from lasar.embodiment import Action
from lasar.folders import atomically, claim_or_resume, holding
from lasar.mindcraft.suites import Houses
from lasar.mindcraft.tasks import Task, follow_expert
from lasar.mindcraft.vlnce import benchmark_of
from lasar.mindcraft.workers import run_lots, with_progress
from lasar.worlds import HouseSimulator
from lasar.worlds.export import export_house, is_exported

GOAL_RADIUS = 3.0
WAYPOINT_STEPS = 8  # R2R's waypoints are about 2 m apart.


def export_houses(houses: Houses, out: Path, workers: int = 1) -> Path:
    """Writes `SPLIT/SPLIT.json.gz`, which it returns, its ground truth, and `scenes/mp3d`. Splits may share `out`."""
    benchmark = benchmark_of(houses.embodiment)
    if benchmark is None:
        raise ValueError(f"VLN-CE's files are for R2R's body or RxR's, not for {houses.embodiment}")
    record = out / houses.split / "export.json"
    with holding(record):
        claim_or_resume(record, {**houses.settings, "benchmark": benchmark, "episodes": houses.episodes})
        exported = run_lots(partial(_export, houses, out / "scenes"), houses.groups, workers)
        routes = sorted(with_progress("Exporting", exported, houses.episodes))
        stem = houses.split if benchmark == "r2r" else f"{houses.split}_guide"
        _write(record.with_name(f"{stem}_gt.json.gz"), {number: truth for number, _, truth in routes})
        # VLN-CE's own loader insists on a vocabulary.
        split = {"episodes": [episode for _, episode, _ in routes], "instruction_vocab": {"word_list": []}}
        return _write(record.with_name(f"{stem}.json.gz"), split)


def _export(houses: Houses, scenes: Path, lot: Sequence[str]) -> Iterator[tuple[int, dict[str, Any], dict[str, Any]]]:
    for name in lot:
        number, (simulator, task) = houses.index_of(name) + 1, houses.open(name)
        episode, truth = _describe(number, simulator, task)
        if benchmark_of(houses.embodiment) == "rxr":
            episode["episode_id"] = str(number)
            episode["instruction"] |= {"instruction_id": str(number), "language": "en-US"}
        if not is_exported(scene := scenes / episode["scene_id"]):
            export_house(simulator.house, scene)
        yield number, episode, truth


def _describe(number: int, simulator: HouseSimulator, task: Task) -> tuple[dict[str, Any], dict[str, Any]]:
    """A task's entries in the file of episodes and in the ground truth."""
    assert task.goal is not None
    start, scene = task.start, simulator.scene.id
    poses = follow_expert(simulator, start, task.goal)
    actions = [simulator.advise(pose, task.goal) for pose in poses]
    stepped = (pose for pose, action in zip(poses[1:], actions, strict=False) if action == Action.FORWARD)
    locations = [pose.position for pose in (start, *stepped)]
    episode = {
        "episode_id": number,
        "trajectory_id": number,
        "scene_id": f"mp3d/{scene}/{scene}.glb",
        "start_position": start.position,
        "start_rotation": (0.0, math.sin(start.yaw / 2), 0.0, math.cos(start.yaw / 2)),
        "info": {"geodesic_distance": simulator.distance(start.position, task.goal)},
        "goals": [{"position": task.goal, "radius": GOAL_RADIUS}],
        "instruction": {"instruction_text": task.instruction},
        "reference_path": [*locations[: -WAYPOINT_STEPS // 2 : WAYPOINT_STEPS], task.goal],
    }
    return episode, {"locations": locations, "actions": actions, "forward_steps": len(locations) - 1}


def _write(path: Path, value: object) -> Path:
    with atomically(path) as draft:
        draft.write_bytes(gzip.compress(json.dumps(value).encode(), mtime=0))
    return path

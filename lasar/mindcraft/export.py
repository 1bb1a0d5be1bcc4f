"""Writes generated houses and their routes as Matterport3D and VLN-CE lay theirs out."""

import gzip
import itertools
import json
import math
from pathlib import Path
from typing import Any

from lasar.embodiment import Action
from lasar.folders import atomically, claim_or_resume
from lasar.mindcraft.suites import Houses
from lasar.mindcraft.tasks import Task, follow_expert, generate_task
from lasar.mindcraft.vlnce import benchmark_of
from lasar.worlds import HouseSimulator
from lasar.worlds.export import export_house

GOAL_RADIUS = 3.0
WAYPOINT_STEPS = 8  # R2R's waypoints are about 2 m apart.


def export_houses(houses: Houses, out: Path) -> Path:
    """Writes `SPLIT/SPLIT.json.gz`, which it returns, its ground truth, and `scenes/mp3d`. Splits may share `out`."""
    benchmark = benchmark_of(houses.embodiment)
    if benchmark is None:
        raise ValueError(f"VLN-CE's files are for R2R's body or RxR's, not for {houses.embodiment}")
    folder = out / houses.split
    claim_or_resume(folder / "export.json", {**houses.settings, "benchmark": benchmark, "episodes": houses.episodes})
    episodes, ground_truth = [], {}
    for name in itertools.chain.from_iterable(houses.groups):
        index = int(name.rpartition("-")[2])
        simulator, task = generate_task(houses.split, index, houses.embodiment)
        episode, ground_truth[index + 1] = _describe(index + 1, simulator, task)
        if benchmark == "rxr":
            episode["episode_id"] = str(index + 1)
            episode["instruction"] |= {"instruction_id": str(index + 1), "language": "en-US"}
        export_house(simulator.house, out / "scenes" / episode["scene_id"])
        episodes.append(episode)
    stem = houses.split if benchmark == "r2r" else f"{houses.split}_guide"
    _write(folder / f"{stem}_gt.json.gz", ground_truth)
    # VLN-CE's own loader insists on a vocabulary.
    return _write(folder / f"{stem}.json.gz", {"episodes": episodes, "instruction_vocab": {"word_list": []}})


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
    with atomically(path) as partial:
        partial.write_bytes(gzip.compress(json.dumps(value).encode(), mtime=0))
    return path

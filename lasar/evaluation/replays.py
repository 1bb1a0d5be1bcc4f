"""Episodes to watch again: which ones, their frames, and their floor plans."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from PIL import Image

from lasar.embodiment import Action
from lasar.evaluation.metrics import is_success
from lasar.evaluation.outcomes import Rollout
from lasar.mindcraft import Episode
from lasar.worlds import Simulator

REPLAYS_PER_OUTCOME = 4
MAX_PIXELS = 256  # along a replayed frame's longer side
ON_ROUTE, OFF_ROUTE, WALL, AGENT, EXPERT, GOAL = "#e6eeff", "#f3f4f6", "#39414f", "#2563c9", "#5d6675", "#11a04a"
MARGIN, KNEE_HEIGHT = 0.2, 0.5


class Box(NamedTuple):
    x0: float
    z0: float
    x1: float
    z1: float
    fill: str
    name: str = ""


class FloorPlan(NamedTuple):
    """The storeys that an episode is on, from above, in metres."""

    bounds: Box
    rooms: list[Box]
    walls: list[Box]
    objects: list[Box]


def choose_replays(rollouts: Sequence[Rollout]) -> list[Rollout]:
    """The first few successes, and the first few failures."""
    by_outcome = ([rollout for rollout in rollouts if is_success(rollout) == outcome] for outcome in (True, False))
    return [rollout for alike in by_outcome for rollout in alike[:REPLAYS_PER_OUTCOME]]


def ending(rollout: Rollout) -> str:
    """Where a walk ended, and why it failed if that does not say."""
    error = rollout.distances[-1]
    where = f"{error:.1f} m from the goal" if math.isfinite(error) else "with no way to the goal"
    return where if rollout.episode.actions[-1] == Action.STOP else f"{where}, out of steps"


def render_again(rollout: Rollout, simulator: Simulator) -> Rollout:
    """Gives a rollout that was kept without frames its scene back, and small frames."""
    frames = np.stack([np.asarray(shrink(simulator.render(pose).rgb)) for pose in rollout.episode.poses[:-1]])
    return replace(rollout, episode=replace(rollout.episode, scene=simulator.scene, frames=frames))


def shrink(frame: np.ndarray) -> Image.Image:
    picture = Image.fromarray(frame)
    picture.thumbnail((MAX_PIXELS, MAX_PIXELS))
    return picture


def floor_plan(episode: Episode) -> FloorPlan:
    scene, task = episode.scene, episode.task
    points = np.array([*(pose.position for pose in episode.poses), *task.reference])
    heights = points[:, 1] + KNEE_HEIGHT
    rooms = {
        index: Box(*room.low[::2], *room.high[::2], ON_ROUTE if index in task.rooms else OFF_ROUTE, room.name)
        for index, room in enumerate(scene.regions)
        if ((room.low[1] <= heights) & (heights <= room.high[1])).any()
    }
    objects = []
    for thing in scene.objects:
        if thing.region in rooms:
            (x, _, z), (width, _, depth) = thing.centre, thing.size
            corners = x - width / 2, z - depth / 2, x + width / 2, z + depth / 2
            objects.append(Box(*corners, thing.colour or "silver", f"{thing.colour or ''} {thing.category}".strip()))
    spots = np.array([*points[:, ::2], *(room[:2] for room in rooms.values()), *(room[2:4] for room in rooms.values())])
    (x0, z0), (x1, z1) = (spots.min(0) - MARGIN).tolist(), (spots.max(0) + MARGIN).tolist()
    return FloorPlan(Box(x0, z0, x1, z1, ""), list(rooms.values()), [Box(*wall, WALL) for wall in scene.walls], objects)

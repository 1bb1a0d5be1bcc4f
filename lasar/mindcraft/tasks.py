"""Navigation tasks, and their seeded generation in generated houses."""

import itertools
import math
import operator
from dataclasses import dataclass
from random import Random
from typing import Literal, get_args

from lasar.embodiment import Action, Embodiment
from lasar.mindcraft.instructions import pick_landmark, split_by_room, write_instruction
from lasar.worlds import HouseSimulator, Point, Pose, Simulator, generate_house

Split = Literal["train", "val", "test"]

MAX_STEPS = 500  # VLN-CE's cap
ROUTE_LENGTH = 7.0, 12.0  # geodesic metres; R2R's routes average about 9
MIN_ROUTE_ROOMS = 3
STANDING_ROOM = 0.4
ROUTES_TRIED_PER_HOUSE = 60


@dataclass(frozen=True)
class Task:
    """A route to follow. The agent is told `instruction`, and nothing else."""

    id: str
    instruction: str
    start: Pose
    goal: Point | None = None  # A benchmark's test split withholds this, and all that follows.
    reference: tuple[Point, ...] = ()  # the expert's position at each of its steps
    rooms: tuple[int, ...] = ()  # the regions along the route
    landmarks: tuple[int, ...] = ()  # the objects that the instruction names, in order
    waypoints: tuple[Point, ...] = ()  # what the expert passes first, where the route is not the shortest
    locations: tuple[Point, ...] = ()  # a benchmark's own path for nDTW, in place of `reference` without its pauses


def generate_task(split: Split, index: int, embodiment: Embodiment) -> tuple[HouseSimulator, Task]:
    """Task `index` of a split, in a house of its own: no two tasks, and so no two splits, share a house."""
    check_split(split)
    name = f"{split}-{operator.index(index)}"
    random = Random(f"task {name}")
    for attempt in range(100):
        simulator = HouseSimulator(generate_house(f"{name}-{attempt}"), embodiment)
        for _ in range(ROUTES_TRIED_PER_HOUSE):
            if task := _try_route(simulator, name, random):
                return simulator, task
    raise ValueError(f"The expert can walk no route with {embodiment}.")


def check_split(split: str) -> None:
    if split not in get_args(Split):
        raise ValueError(f"The split must be one of {get_args(Split)}, not {split!r}.")


def follow_expert(simulator: Simulator, start: Pose, goal: Point) -> list[Pose]:
    """The expert's pose at each step, ending with the one where it stops; empty if it does not within MAX_STEPS."""
    poses = [start]
    for action in itertools.islice(iter(lambda: simulator.advise(poses[-1], goal), Action.STOP), MAX_STEPS):
        poses.append(simulator.move(poses[-1], action))
    return poses if len(poses) <= MAX_STEPS else []


def _try_route(simulator: HouseSimulator, name: str, random: Random) -> Task | None:
    target = random.randrange(len(simulator.scene.objects))
    goal, room = simulator.house.viewpoints[target], random.choice(simulator.scene.regions)
    position = random.uniform(room.low[0], room.high[0]), 0.0, random.uniform(room.low[2], room.high[2])
    if min(simulator.floor.clearance(point[::2]) for point in (position, goal)) < STANDING_ROOM:
        return None
    if not ROUTE_LENGTH[0] <= simulator.distance(position, goal) <= ROUTE_LENGTH[1]:
        return None
    poses = follow_expert(simulator, Pose(position, random.uniform(-math.pi, math.pi)), goal)
    legs = split_by_room(simulator, poses)
    if len(legs) < MIN_ROUTE_ROOMS:
        return None
    landmarks = [pick_landmark(simulator, region, leg) for region, leg in legs[1:-1]]
    named = [landmark for landmark in landmarks if landmark is not None] + [target]
    if len(named) < len(legs) - 1:
        return None
    instruction = write_instruction(simulator, legs, named, random)
    reference, rooms = tuple(pose.position for pose in poses), tuple(region for region, _ in legs)
    return Task(name, instruction, poses[0], goal, reference, rooms, tuple(named))

"""What a simulator offers. VLN-CE's conventions: metres, y up, forward is (−sin yaw, −cos yaw) in (x, z)."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from lasar.embodiment import Action, Embodiment

Point = tuple[float, float, float]


class Pose(NamedTuple):
    """Where the agent stands and looks. Angles are radians: left adds to yaw, and up to pitch."""

    position: Point
    yaw: float
    pitch: float = 0.0

    def bearing(self, point: Point) -> float:
        """The turn that faces a point, in [−π, π]; positive is left."""
        x, _, z = self.position
        return math.remainder(math.atan2(x - point[0], z - point[2]) - self.yaw, math.tau)

    def ahead(self, metres: float) -> Point:
        """The point that far forward, if nothing is in the way."""
        x, y, z = self.position
        return x - metres * math.sin(self.yaw), y, z - metres * math.cos(self.yaw)

    def turned(self, action: Action, body: Embodiment) -> "Pose":
        """The pose after an action that leaves the body where it is."""
        position, yaw, pitch = self
        turn = math.radians(body.turn_angle)
        if action in (Action.LEFT, Action.RIGHT):
            return Pose(position, math.remainder(yaw + (turn if action == Action.LEFT else -turn), math.tau), pitch)
        if action not in body.actions:
            raise ValueError(f"This embodiment cannot take action {action!r}.")
        if action in (Action.LOOK_UP, Action.LOOK_DOWN):
            pitch += turn if action == Action.LOOK_UP else -turn
        return Pose(position, yaw, min(max(pitch, -math.pi / 2), math.pi / 2))

    def levelling(self, body: Embodiment) -> Action | None:
        """The action that brings the camera nearer to level, unless it is as near as it gets."""
        if abs(self.pitch) > 0.51 * math.radians(body.turn_angle):
            return Action.LOOK_DOWN if self.pitch > 0 else Action.LOOK_UP
        return None


class NoPath(ValueError):
    """The expert cannot get to its goal."""


class View(NamedTuple):
    """One camera frame. Only `rgb` may reach the agent."""

    rgb: np.ndarray  # uint8 [H, W, 3]
    depth: np.ndarray  # float32 [H, W], metres along the optical axis
    objects: np.ndarray  # int16 [H, W], indices into Scene.objects, −1 for none
    regions: np.ndarray  # int16 [H, W], indices into Scene.regions, −1 for none


@dataclass(frozen=True)
class Region:
    """A room, and the rooms that open onto it. A scan's rooms may share a name, and an unlabelled one has none."""

    name: str
    low: Point
    high: Point
    neighbours: frozenset[int]


@dataclass(frozen=True)
class SceneObject:
    """A piece of furniture. `size` is its extent along x, y and z."""

    category: str
    colour: str | None
    region: int
    centre: Point
    size: Point


@dataclass(frozen=True)
class Scene:
    """The privileged annotation of one building."""

    id: str
    regions: tuple[Region, ...]
    objects: tuple[SceneObject, ...]
    walls: tuple[tuple[float, float, float, float], ...] = ()  # x0, z0, x1, z1, where they are known


class Simulator(Protocol):
    """One scene and one body. It keeps no pose, so any number of episodes can share it."""

    scene: Scene
    embodiment: Embodiment

    def render(self, pose: Pose) -> View:
        """What the camera sees from a pose."""

    def move(self, pose: Pose, action: Action) -> Pose:
        """The pose after an action, with collisions."""

    def distance(self, start: Point, goal: Point) -> float:
        """The length of the shortest walk; infinite if there is none."""

    def advise(self, pose: Pose, goal: Point) -> Action:
        """The expert's next action towards a goal, from any pose. Raises `NoPath` if it cannot get there."""

    def region_at(self, point: Point) -> int:
        """The index of the region that holds a point, or −1."""

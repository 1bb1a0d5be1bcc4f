"""The simulator of generated houses."""

import math

import numpy as np

from lasar.embodiment import Action, Embodiment
from lasar.worlds.house import CEILING_HEIGHT, House
from lasar.worlds.interface import Point, Pose, View
from lasar.worlds.navigation import FloorMap, Spot
from lasar.worlds.render import render

# Paths on the grid could jump a wall with a thinner body, and miss an aisle with a wider one.
MIN_RADIUS, MAX_RADIUS = 0.1, 0.25
ARRIVAL_STEPS = 1.4  # The expert stops this many step lengths from the goal.
HEADING_TOLERANCE = 0.7  # In turns. Above a half, so that the expert does not zigzag.


class HouseSimulator:
    """A `Simulator` of a generated house. It needs no GL, display or download."""

    def __init__(self, house: House, embodiment: Embodiment) -> None:
        if not MIN_RADIUS <= embodiment.radius <= MAX_RADIUS:
            raise ValueError(
                f"Generated houses fit a radius of {MIN_RADIUS:g} to {MAX_RADIUS:g} m, not {embodiment.radius:g}."
            )
        if not 0 < embodiment.camera_height < CEILING_HEIGHT:
            raise ValueError(f"A camera {embodiment.camera_height:g} m high is not under a {CEILING_HEIGHT} m ceiling.")
        self.house, self.scene, self.embodiment = house, house.scene, embodiment
        self._rooms = [(room.low[0], room.low[2], room.high[0], room.high[2]) for room in house.scene.regions]
        self._turn = math.radians(embodiment.turn_angle)
        obstacles = np.array([*house.scene.walls, *house.footprints])
        self.floor = FloorMap(np.array(self._rooms), obstacles, embodiment.radius)

    def render(self, pose: Pose) -> View:
        return render(self.house, self.embodiment, _checked(pose))

    def move(self, pose: Pose, action: Action) -> Pose:
        position, yaw, pitch = _checked(pose)
        if action == Action.FORWARD:
            x, z = self.floor.step(_spot(position), *self._stride(yaw), slide=self.embodiment.can_slide)
            return Pose((x, position[1], z), yaw, pitch)
        return pose.turned(action, self.embodiment)

    def distance(self, start: Point, goal: Point) -> float:
        return self.floor.distance(_spot(start), _spot(goal))

    def advise(self, pose: Pose, goal: Point) -> Action:
        here = _spot(_checked(pose).position)
        x, z = self.floor.waypoint(here, _spot(goal))
        if (x, z) == _spot(goal) and math.dist(here, (x, z)) < ARRIVAL_STEPS * self.embodiment.step_length:
            return Action.STOP
        if levelling := pose.levelling(self.embodiment):
            return levelling
        wanted = pose.bearing((x, 0.0, z)) / self._turn
        if abs(wanted) < HEADING_TOLERANCE and self.floor.is_clear(here, *self._stride(pose.yaw)):
            return Action.FORWARD
        # Aim for the open heading nearest to the waypoint's. Turning does not change it, so the expert never dithers.
        reach = math.ceil(math.pi / self._turn)
        for turns in sorted(range(round(wanted) - reach, round(wanted) + reach), key=lambda turns: abs(turns - wanted)):
            if self.floor.is_clear(here, *self._stride(pose.yaw + turns * self._turn)):
                break
        if turns == 0:
            return Action.FORWARD
        return Action.LEFT if math.remainder(turns * self._turn, math.tau) > 0 else Action.RIGHT

    def region_at(self, point: Point) -> int:
        x, z = _spot(point)
        return next((i for i, (x0, z0, x1, z1) in enumerate(self._rooms) if x0 <= x < x1 and z0 <= z < z1), -1)

    def _stride(self, yaw: float) -> Spot:
        return -self.embodiment.step_length * math.sin(yaw), -self.embodiment.step_length * math.cos(yaw)


def _checked(pose: Pose) -> Pose:
    if not math.isfinite(sum(pose.position) + pose.yaw + pose.pitch):
        raise ValueError(f"A pose must be finite, not {pose}.")
    return pose


def _spot(point: Point) -> Spot:
    if len(point) != 3:
        raise ValueError(f"A point must be (x, y, z), not {point}.")
    return float(point[0]), float(point[2])

"""Collisions, shortest paths and steering among rectangular obstacles.

The body's footprint is a square of half-side `radius`, so it moves as a point among obstacles grown by that much.
"""

import math
from functools import lru_cache

import numpy as np

from lasar.worlds.interface import NoPath
from lasar.worlds.jit import jit

CELL = 0.1
PERSONAL_SPACE = 0.35  # The expert keeps this far from obstacles where it can.
CROWDED = 0.55  # Nearer to an obstacle than this, a step costs the expert more.
SKIN = 1e-6  # A collision stops this short of the obstacle, so that rounding never puts the body inside.

Spot = tuple[float, float]  # x, z


class FloorMap:
    """The walkable floor of a house, for a body of one radius."""

    def __init__(self, rooms: np.ndarray, obstacles: np.ndarray, radius: float) -> None:
        """`rooms` and `obstacles` are [N, 4]: x0, z0, x1, z1, none of them negative."""
        self.obstacles, self.radius = obstacles, radius
        self.room_to_move = _clearance_grid(rooms, obstacles)
        self._costs_to = lru_cache(maxsize=16)(self._flood)
        self.waypoint = lru_cache(maxsize=128)(self._waypoint)  # turns stay on one spot, and a route is walked twice

    def clearance(self, spot: Spot) -> float:
        """The distance to the nearest obstacle, along x or z."""
        return _clearance(self.obstacles, *spot)

    def step(self, spot: Spot, dx: float, dz: float, *, slide: bool) -> Spot:
        """Moves until an obstacle stops the body, and then, if it slides, along that obstacle."""
        share, axis = _first_hit(self.obstacles, self.radius, *spot, dx, dz)
        if share == 1:
            return spot[0] + dx, spot[1] + dz
        share = max(0.0, share - SKIN / abs((dx, dz)[axis]))
        spot = spot[0] + share * dx, spot[1] + share * dz
        return self.step(spot, (1 - share) * dx * axis, (1 - share) * dz * (1 - axis), slide=False) if slide else spot

    def is_clear(self, spot: Spot, dx: float, dz: float) -> bool:
        """Whether a move meets no obstacle."""
        return _first_hit(self.obstacles, self.radius, *spot, dx, dz)[0] == 1

    def distance(self, start: Spot, goal: Spot) -> float:
        """The length of the shortest grid path, pulled taut."""
        path = _descend(self._costs_to(goal, 0.0), *start, *goal)
        return _taut_length(self.obstacles, self.radius - SKIN, path) if len(path) else math.inf

    def _waypoint(self, start: Spot, goal: Spot) -> Spot:
        """The farthest point of a comfortable path to the goal that can be walked to in a straight line."""
        path = _descend(self._costs_to(goal, 8.0), *start, *goal)
        if not len(path):
            raise NoPath(f"No path leads from (x, z) = {start} to {goal}.")
        margin = min(PERSONAL_SPACE, self.clearance(start) - SKIN, self.clearance(goal) - SKIN)
        x, z = path[_farthest_visible(self.obstacles, margin, path, 0)].tolist()
        return x, z

    def _flood(self, goal: Spot, crowding_cost: float) -> np.ndarray:
        toll = 1 + crowding_cost * np.maximum(CROWDED - self.room_to_move, 0)
        toll[self.room_to_move < self.radius] = np.inf
        costs = np.full_like(toll, np.inf)
        if self.clearance(goal) >= self.radius:
            _spread(costs, toll, *goal)
        return costs


@jit()
def _clearance(obstacles: np.ndarray, x: float, z: float) -> float:
    nearest = np.inf
    for k in range(len(obstacles)):
        nearest = min(nearest, max(obstacles[k, 0] - x, x - obstacles[k, 2], obstacles[k, 1] - z, z - obstacles[k, 3]))
    return nearest


def _clearance_grid(rooms: np.ndarray, obstacles: np.ndarray) -> np.ndarray:
    """The clearance at (i, j) × CELL, capped at CROWDED, and 0 out of doors."""
    grid = np.zeros(np.ceil(rooms[:, 2:].max(0) / CELL).astype(int) + 1)
    for i0, j0, i1, j1 in np.ceil(rooms / CELL).astype(int):
        grid[i0:i1, j0:j1] = CROWDED
    _stamp(grid, obstacles)
    return grid


@jit()
def _stamp(grid: np.ndarray, obstacles: np.ndarray) -> None:
    for k in range(len(obstacles)):
        x0, z0, x1, z1 = obstacles[k, 0], obstacles[k, 1], obstacles[k, 2], obstacles[k, 3]
        for i in range(max(0, int((x0 - CROWDED) / CELL)), min(grid.shape[0], int((x1 + CROWDED) / CELL) + 1)):
            for j in range(max(0, int((z0 - CROWDED) / CELL)), min(grid.shape[1], int((z1 + CROWDED) / CELL) + 1)):
                grid[i, j] = min(grid[i, j], max(x0 - i * CELL, i * CELL - x1, z0 - j * CELL, j * CELL - z1))


@jit(error_model="numpy")
def _first_hit(obstacles: np.ndarray, margin: float, x: float, z: float, dx: float, dz: float) -> tuple[float, int]:
    """The share of a move that is made before it comes within `margin` of an obstacle, and the axis that it hits."""
    share, axis = 1.0, 0
    per_x, per_z = 1 / (dx or 1e-30), 1 / (dz or 1e-30)
    for k in range(len(obstacles)):
        x0, x1 = (obstacles[k, 0] - margin - x) * per_x, (obstacles[k, 2] + margin - x) * per_x
        z0, z1 = (obstacles[k, 1] - margin - z) * per_z, (obstacles[k, 3] + margin - z) * per_z
        enter, leave = max(min(x0, x1), min(z0, z1)), min(max(x0, x1), max(z0, z1))
        if max(enter, 0.0) < min(leave, share):
            share, axis = max(enter, 0.0), int(min(z0, z1) > min(x0, x1))
    return share, axis


# Half of a cell's 16 neighbours: those that a scan in reading order has already passed.
_BEHIND = np.array([(0, -1), (-1, -2), (-1, -1), (-1, 0), (-1, 1), (-1, 2), (-2, -1), (-2, 1)])
_STRIDES = CELL * np.hypot(*_BEHIND.T)


@jit()
def _spread(costs: np.ndarray, toll: np.ndarray, x: float, z: float) -> None:
    """Fills in each cell's cost to (x, z), by scanning back and forth until nothing improves."""
    rows, columns = costs.shape
    for i in range(max(0, int(x / CELL)), min(rows, int(x / CELL) + 2)):
        for j in range(max(0, int(z / CELL)), min(columns, int(z / CELL) + 2)):
            costs[i, j] = toll[i, j] * (math.hypot(i * CELL - x, j * CELL - z) + SKIN)
    sign, quiet_scans = 1, 0
    while quiet_scans < 2:
        quiet_scans += 1
        # The outermost two cells lie in or against the outer walls, so no neighbour is out of bounds.
        for row in range(2, rows - 2):
            i = row if sign > 0 else rows - 1 - row
            for column in range(2, columns - 2):
                j = column if sign > 0 else columns - 1 - column
                if toll[i, j] < np.inf:
                    best = np.inf
                    for k in range(len(_BEHIND)):
                        via = costs[np.uint32(i + sign * _BEHIND[k, 0]), np.uint32(j + sign * _BEHIND[k, 1])]
                        best = min(best, via + toll[i, j] * _STRIDES[k])
                    if best < costs[i, j] - SKIN:
                        costs[i, j], quiet_scans = best, 0
        sign = -sign


@jit()
def _descend(costs: np.ndarray, x: float, z: float, goal_x: float, goal_z: float) -> np.ndarray:
    """The path [N, 2] from (x, z) down the costs to the goal; empty if there is none."""
    path = np.empty((costs.size, 2))
    path[0, 0], path[0, 1] = x, z
    count, cost = 1, np.inf
    while True:
        row, column = int(x / CELL + 0.5), int(z / CELL + 0.5)
        best, next_i, next_j = np.inf, 0, 0
        for i in range(max(0, row - 2), min(costs.shape[0], row + 3)):
            for j in range(max(0, column - 2), min(costs.shape[1], column + 3)):
                if costs[i, j] < cost:
                    total = costs[i, j] + math.sqrt((i * CELL - x) ** 2 + (j * CELL - z) ** 2)
                    if total < best:
                        best, next_i, next_j = total, i, j
        if best == np.inf:
            break
        x, z, cost = next_i * CELL, next_j * CELL, costs[next_i, next_j]
        path[count, 0], path[count, 1] = x, z
        count += 1
    path[count, 0], path[count, 1] = goal_x, goal_z
    return path[: count + 1 if count > 1 else 0]


@jit()
def _farthest_visible(obstacles: np.ndarray, margin: float, path: np.ndarray, origin: int) -> int:
    x, z = path[origin, 0], path[origin, 1]
    for index in range(len(path) - 1, origin + 1, -1):
        if _first_hit(obstacles, margin, x, z, path[index, 0] - x, path[index, 1] - z)[0] == 1:
            return index
    return origin + 1


@jit()
def _taut_length(obstacles: np.ndarray, margin: float, path: np.ndarray) -> float:
    length, index = 0.0, 0
    while index < len(path) - 1:
        ahead = _farthest_visible(obstacles, margin, path, index)
        length += math.hypot(path[ahead, 0] - path[index, 0], path[ahead, 1] - path[index, 1])
        index = ahead
    return length

"""Floor plans: rectangular rooms, joined by doors into a connected graph that may have loops."""

import itertools
import math
from random import Random
from typing import NamedTuple

MIN_ROOMS, MAX_ROOMS = 4, 10
MIN_ROOM_SIDE = 2.8
DOOR_WIDTH = 1.1
DOOR_TO_CORNER = 0.35
LOOP_CHANCE = 0.3


class Rect(NamedTuple):
    """A rectangle on the floor. `rect[axis]` and `rect[axis + 2]` bound it along x (0) or z (1)."""

    x0: float
    z0: float
    x1: float
    z1: float

    @classmethod
    def spanning(cls, axis: int, along: tuple[float, float], across: tuple[float, float]) -> "Rect":
        """The rectangle that covers `along` on an axis and `across` on the other."""
        x, z = (along, across) if axis == 0 else (across, along)
        return cls(min(x), min(z), max(x), max(z))

    def span(self, axis: int) -> tuple[float, float]:
        return self[axis], self[axis + 2]

    def side(self, axis: int) -> float:
        return self[axis + 2] - self[axis]

    def grown(self, margin: float) -> "Rect":
        return Rect(self.x0 - margin, self.z0 - margin, self.x1 + margin, self.z1 + margin)

    def overlaps(self, other: "Rect") -> bool:
        return self.x0 < other.x1 and other.x0 < self.x1 and self.z0 < other.z1 and other.z0 < self.z1


class Door(NamedTuple):
    """An opening from `start` to `end` in the wall that crosses `axis` at `at`."""

    rooms: tuple[int, int]
    axis: int
    at: float
    start: float
    end: float

    def rect(self, reach: float) -> Rect:
        """The floor within `reach` of the opening, on both sides."""
        return Rect.spanning(self.axis, (self.at - reach, self.at + reach), (self.start, self.end))


def plan_floor(random: Random) -> tuple[list[Rect], list[Door]]:
    """Cuts a rectangle into rooms, drops up to two for an irregular outline, and joins the rest."""
    count = random.randint(MIN_ROOMS, MAX_ROOMS)
    while True:
        rooms = _partition(random, count + random.randint(0, 2))
        if len(rooms) < count:
            continue
        rooms = random.sample(rooms, count)
        if doors := _connect(random, rooms):
            return rooms, doors


def _partition(random: Random, count: int) -> list[Rect]:
    area, aspect = count * random.uniform(16, 21), random.uniform(0.65, 1.5)
    rooms = [Rect(0, 0, math.sqrt(area * aspect), math.sqrt(area / aspect))]
    while len(rooms) < count:
        divisible = [room for room in rooms if max(room.side(0), room.side(1)) >= 2 * MIN_ROOM_SIDE]
        if not divisible:
            break
        room = max(divisible, key=lambda room: room.side(0) * room.side(1))
        axis = int(room.side(1) > room.side(0))
        low, high = room.span(axis)
        cut = random.uniform(low + MIN_ROOM_SIDE, high - MIN_ROOM_SIDE)
        rooms.remove(room)
        rooms += [Rect.spanning(axis, half, room.span(1 - axis)) for half in ((low, cut), (cut, high))]
    return rooms


def _connect(random: Random, rooms: list[Rect]) -> list[Door]:
    """A random spanning tree of doors and a few more; empty if some room cannot be joined."""
    candidates = []
    for (i, first), (j, second) in itertools.permutations(enumerate(rooms), 2):
        for axis in (0, 1):
            if first[axis + 2] == second[axis]:
                low = max(first[1 - axis], second[1 - axis]) + DOOR_TO_CORNER
                high = min(first[3 - axis], second[3 - axis]) - DOOR_TO_CORNER - DOOR_WIDTH
                if low <= high:
                    start = random.uniform(low, high)
                    candidates.append(Door((i, j), axis, second[axis], start, start + DOOR_WIDTH))
    random.shuffle(candidates)
    doors, component = [], list(range(len(rooms)))
    for door in candidates:
        kept, merged = (component[room] for room in door.rooms)
        if kept != merged or random.random() < LOOP_CHANCE:
            doors.append(door)
            component = [kept if label == merged else label for label in component]
    return doors if len(set(component)) == 1 else []

"""Seeded houses: a floor plan, decorated and furnished, as coloured boxes."""

from dataclasses import dataclass
from random import Random

import numpy as np

from lasar.worlds.catalogue import COLOURS, FOUND_ANYWHERE, FURNITURE, ROOMS, WOOD, Model, Pattern, Rgb
from lasar.worlds.interface import Point, Region, Scene, SceneObject
from lasar.worlds.layout import Door, Rect, plan_floor

CEILING_HEIGHT, DOOR_HEIGHT = 2.6, 2.1
CEILING_COLOUR = (235, 235, 230)
WALL = 0.1  # Each room lines its own side of a wall, so a partition is twice as thick.
AISLE = 0.7  # Kept clear around each piece of furniture, so that none can cut a room in two.
DOORWAY = 1.2  # Kept clear on both sides of a door.
VIEWING_DISTANCE = 0.6


@dataclass(frozen=True)
class House:
    """A generated house. Everything visible is an axis-aligned box."""

    scene: Scene
    boxes: np.ndarray  # float32 [N, 6]: the low and the high corner
    surfaces: np.ndarray  # int16 [N, 6]: red, green, blue, pattern, object, region
    footprints: list[Rect]  # one an object
    viewpoints: list[Point]  # one an object: where to stand in front of it


def generate_house(seed: int | str) -> House:
    """The same seed always gives the same house: 4 to 10 furnished rooms, each of another kind."""
    random = Random(f"house {seed}")
    rooms, doors = plan_floor(random)
    builder = _Builder(random)
    regions = []
    for index, (room, name) in enumerate(zip(rooms, random.sample(list(ROOMS), len(rooms)), strict=True)):
        exits = [door for door in doors if index in door.rooms]
        builder.enclose(index, room, name, exits)
        builder.furnish(index, room, name, exits)
        neighbours = frozenset(other for door in exits for other in door.rooms) - {index}
        regions.append(Region(name, (room.x0, 0.0, room.z0), (room.x1, CEILING_HEIGHT, room.z1), neighbours))
    table = np.array(builder.rows, np.float32)
    scene = Scene(f"house-{seed}", tuple(regions), tuple(builder.objects), tuple(builder.walls))
    boxes, surfaces = table[:, :6].copy(), table[:, 6:].astype(np.int16)
    return House(scene, boxes, surfaces, builder.footprints, builder.viewpoints)


class _Builder:
    def __init__(self, random: Random) -> None:
        self.random = random
        self.rows: list[tuple[float, ...]] = []
        self.objects: list[SceneObject] = []
        self.walls: list[Rect] = []
        self.footprints: list[Rect] = []
        self.viewpoints: list[Point] = []

    def enclose(self, region: int, room: Rect, name: str, doors: list[Door]) -> None:
        """Adds a room's floor, ceiling, walls and door frames."""
        style = ROOMS[name]
        paint = self._vary(style.wall)
        self._box(room, -WALL, 0, self._vary(style.floor), region, style.floor_pattern)
        self._box(room, CEILING_HEIGHT, CEILING_HEIGHT + WALL, CEILING_COLOUR, region)
        for axis in (0, 1):
            for at, inward in zip(room.span(axis), (1, -1), strict=True):
                lining, frame = (at, at + inward * WALL), (at, at + inward * (WALL + 0.02))
                openings = sorted((door.start, door.end) for door in doors if (door.axis, door.at) == (axis, at))
                ends = [room[1 - axis], *(end for opening in openings for end in opening), room[3 - axis]]
                for stretch in zip(ends[::2], ends[1::2], strict=True):
                    self.walls.append(Rect.spanning(axis, lining, stretch))
                    self._box(self.walls[-1], 0, CEILING_HEIGHT, paint, region, style.wall_pattern)
                for start, end in openings:
                    lintel = Rect.spanning(axis, lining, (start, end))
                    self._box(lintel, DOOR_HEIGHT, CEILING_HEIGHT, paint, region, style.wall_pattern)
                    head = Rect.spanning(axis, frame, (start - 0.1, end + 0.1))
                    self._box(head, DOOR_HEIGHT - 0.01, DOOR_HEIGHT + 0.1, WOOD, region)
                    for jamb in ((start - 0.1, start + 0.01), (end - 0.01, end + 0.1)):
                        self._box(Rect.spanning(axis, frame, jamb), 0, DOOR_HEIGHT, WOOD, region)

    def furnish(self, region: int, room: Rect, name: str, doors: list[Door]) -> None:
        """Stands a room's own furniture along its walls, then some that is found anywhere, as far as it fits."""
        random, floor = self.random, room.grown(-WALL)
        reserved = [door.rect(DOORWAY).grown(0.15) for door in doors]
        for category in dict.fromkeys(ROOMS[name].furniture.split() + random.sample(FOUND_ANYWHERE, 2)):
            scale, model = random.uniform(0.85, 1.15), FURNITURE[category]
            model = Model(model.width * scale, model.height * scale, model.depth * scale, model.parts)
            for _ in range(12):
                axis, side = random.randrange(2), random.randrange(2)
                slack = floor.side(1 - axis) - model.width
                if slack < AISLE or floor.side(axis) - model.depth < 2 * VIEWING_DISTANCE:
                    continue
                back, inward = floor.span(axis)[side], 1 - 2 * side
                gap = random.uniform(0, slack)
                # Into the corner, where it would otherwise leave a slot too narrow to walk in.
                left = floor[1 - axis] + (0 if gap < AISLE else slack if slack - gap < AISLE else gap)
                footprint = Rect.spanning(axis, (back, back + inward * model.depth), (left, left + model.width))
                if not any(map(footprint.overlaps, reserved)):
                    reserved.append(footprint.grown(AISLE))
                    self._place(region, category, model, footprint, axis, back, inward)
                    break

    def _place(
        self, region: int, category: str, model: Model, footprint: Rect, axis: int, back: float, inward: int
    ) -> None:
        colour = self.random.choice(list(COLOURS))
        own_paint, left = self._vary(COLOURS[colour]), footprint[1 - axis]
        across, up, out = model.width / 100, model.height / 100, inward * model.depth / 100
        for x0, x1, y0, y1, z0, z1, paint in model.parts:
            rect = Rect.spanning(axis, (back + z0 * out, back + z1 * out), (left + x0 * across, left + x1 * across))
            self._box(rect, y0 * up, y1 * up, paint or own_paint, region, owner=len(self.objects))
        x, z = (footprint.x0 + footprint.x1) / 2, (footprint.z0 + footprint.z1) / 2
        size = (footprint.side(0), model.height, footprint.side(1))
        front = back + inward * (model.depth + VIEWING_DISTANCE)
        self.objects.append(SceneObject(category, colour, region, (x, model.height / 2, z), size))
        self.footprints.append(footprint)
        self.viewpoints.append((front, 0.0, z) if axis == 0 else (x, 0.0, front))

    def _box(
        self,
        rect: Rect,
        bottom: float,
        top: float,
        paint: Rgb,
        region: int,
        pattern: int = Pattern.PLAIN,
        owner: int = -1,
    ) -> None:
        self.rows.append((rect.x0, bottom, rect.z0, rect.x1, top, rect.z1, *paint, pattern, owner, region))

    def _vary(self, colour: Rgb) -> Rgb:
        red, green, blue = (min(255, channel + round(self.random.uniform(-12, 12))) for channel in colour)
        return red, green, blue

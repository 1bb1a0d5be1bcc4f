"""Matterport3D's `.house` files: the rooms and objects of a scan.

They are read here and not through habitat-sim, which drops each room's outline and keeps only its bounding box.
"""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lasar.worlds.interface import Point, Region, Scene, SceneObject

HEADER = "ASCII 1.1"
# Kinds of room that nobody could tell apart by looking share a name. The other labels mean "other" and "junk".
ROOM_LABELS = {
    "balcony": "y",
    "bar": "B",
    "bathroom": "at",
    "bedroom": "b",
    "cinema": "v",
    "classroom": "C",
    "closet": "c",
    "dining room": "dD",
    "entryway": "e",
    "game room": "r",
    "garage": "g",
    "garden": "x",
    "gym": "w",
    "hallway": "h",
    "kitchen": "k",
    "laundry": "j",
    "library": "i",
    "living room": "lfn",
    "meeting room": "m",
    "office": "o",
    "porch": "p",
    "spa": "S",
    "staircase": "s",
    "utility room": "u",
}
# Of the mpcat40 categories, no question names a part of the building or a catch-all.
STRUCTURE = {"beam", "ceiling", "column", "door", "floor", "railing", "stairs", "wall", "window"}
CATCH_ALLS = {"appliances", "board_panel", "furniture", "misc", "objects", "seating", "unlabeled", "void"}
PLAIN_NAMES = {
    "chest_of_drawers": "dresser",
    "gym_equipment": "exercise machine",
    "lighting": "lamp",
    "shelving": "shelf",
    "tv_monitor": "television",
}
KNEE_HEIGHT = 0.5  # A navmesh may dip below a room's floor, so it is a point this far above it that must be inside.
DOORWAY, STRIDE = 0.6, 0.1  # The widest gap between two outlines that is still a door, and the step across it.

Z_UP_TO_Y_UP = np.array([(1.0, 0, 0), (0, 0, -1), (0, 1, 0)])  # multiplies rows from the right


@dataclass(frozen=True)
class Room:
    """An upright prism."""

    name: str
    low: Point
    high: Point
    sides: np.ndarray  # [N, 2, 2]: both ends of each side of its outline, as x, z

    def holds(self, points: np.ndarray) -> np.ndarray:
        """Whether each of [P, 3] points is inside, by counting the sides that a ray from it crosses."""
        (x0, z0), (x1, z1) = self.sides.transpose(1, 2, 0)
        x, z = points[:, :1], points[:, 2:]
        crossings = ((z0 > z) != (z1 > z)) & (((x - x0) * (z1 - z0) < (x1 - x0) * (z - z0)) == (z1 > z0))
        return crossings.sum(1) % 2 == 1


class Annotation:
    """What people labelled in one scan. With no file, there is nothing."""

    def __init__(self, path: Path | None = None) -> None:
        lines = _read_lines(path) if path else defaultdict(list)
        try:
            self.rooms = _rooms(lines)
            things = _objects(lines, len(self.rooms)) if path else []
        except (IndexError, ValueError) as error:
            raise ValueError(f"{path} is damaged ({error}): unpack the scene again") from None
        # habitat-sim draws a hole in the semantic mesh as object 0, so that one can never be known to be in view.
        named = [index for index, thing in enumerate(things) if index and thing.category]
        self.objects = tuple(things[index] for index in named)
        # By the id that a pixel holds. The last row is for pixels that show nothing labelled.
        self._object_of = np.full(len(things) + 1, -1, np.int16)
        self._object_of[named] = range(len(named))
        self._region_of = np.array([*(thing.region for thing in things), -1], np.int16)
        self._region_of[0] = -1
        self._bounds = np.array([(room.low, room.high) for room in self.rooms]).reshape(-1, 2, 3)
        # Where rooms overlap, a point belongs to the one with the higher floor, and then to the smaller.
        volumes = np.diff(self._bounds, axis=1).prod((1, 2))
        self._precedence = np.lexsort((volumes, -self._bounds[:, 0, 1].round(1)))

    def identify(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each pixel's index into the scene's objects and regions."""
        return self._object_of.take(ids, mode="clip"), self._region_of.take(ids, mode="clip")

    def locate(self, feet: np.ndarray) -> np.ndarray:
        """The room that one stands in at each of [P, 3] points, or −1."""
        knees = feet + np.array((0, KNEE_HEIGHT, 0))
        near = ((self._bounds[:, 0] <= knees[:, None]) & (knees[:, None] < self._bounds[:, 1])).all(2)
        found = np.full(len(feet), -1)
        for index in self._precedence[near.any(0)[self._precedence]]:
            candidates = np.flatnonzero(near[:, index] & (found < 0))
            found[candidates[self.rooms[index].holds(knees[candidates])]] = index
        return found

    def scene(self, name: str, triangles: np.ndarray) -> Scene:
        """Two rooms are neighbours if the navmesh, [N, 3, 3], leads from one to the other through no third."""
        points, links = _trace_edges(triangles)
        rooms = self.locate(points)
        # Outlines end at a wall's two faces, so the rooms grow into the doorway until they meet.
        for _ in range(round(DOORWAY / 2 / STRIDE)):
            inside, outside = links[(rooms[links[:, 0]] >= 0) & (rooms[links[:, 1]] < 0)].T
            rooms[outside] = rooms[inside]
        pairs = np.unique(rooms[links], axis=0)
        pairs = pairs[(pairs >= 0).all(1) & (pairs[:, 0] != pairs[:, 1])]
        regions = (
            Region(room.name, room.low, room.high, frozenset(pairs[pairs[:, 0] == index, 1].tolist()))
            for index, room in enumerate(self.rooms)
        )
        return Scene(name, tuple(regions), self.objects)


def _trace_edges(triangles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Points a stride apart along every edge, and the pairs that follow each other, both ways round."""
    starts, ends = triangles.reshape(-1, 3), np.roll(triangles, 1, axis=1).reshape(-1, 3)
    counts = (np.linalg.norm(ends - starts, axis=1) / STRIDE).astype(int) + 2
    edge = np.repeat(np.arange(len(counts)), counts)
    share = ((np.arange(len(edge)) - (counts.cumsum() - counts)[edge]) / (counts[edge] - 1))[:, None]
    points, ids = np.unique((starts[edge] * (1 - share) + ends[edge] * share).round(3), axis=0, return_inverse=True)
    ids = ids.ravel()
    links = np.stack((ids[:-1], ids[1:]), axis=1)[edge[:-1] == edge[1:]]
    return points, np.concatenate((links, links[:, ::-1]))


Lines = dict[str, list[list[str]]]  # each line's fields, by its first. Within a kind, lines are in order of index.


def _read_lines(path: Path) -> Lines:
    header, *rest = path.read_text(encoding="utf-8", errors="replace").splitlines() or [""]
    if header.strip() != HEADER:
        raise ValueError(f"{path} is not a Matterport3D house file: its first line must be {HEADER!r}")
    lines: Lines = defaultdict(list)
    for line in rest:
        if line.startswith(("H", "R", "S", "V", "C", "O")):
            lines[line[0]].append(line.split())
    return lines


def _rooms(lines: Lines) -> list[Room]:
    names = {label: name for name, labels in ROOM_LABELS.items() for label in labels}
    corners = defaultdict(list)
    for vertex in lines["V"]:
        corners[int(vertex[2])].append(vertex[4:7])
    sides: dict[int, list[tuple[np.ndarray, np.ndarray]]] = defaultdict(list)
    for surface in lines["S"]:
        outline = _vectors(corners[int(surface[1])])[:, ::2]
        sides[int(surface[2])].extend(zip(outline, np.roll(outline, -1, axis=0), strict=True))
    rooms = []
    for index, region in enumerate(lines["R"]):
        (x0, y0, z0), (x1, y1, z1) = np.sort(_vectors(region[9:15]), axis=0).tolist()
        box = np.array([((x0, z0), (x0, z1)), ((x1, z0), (x1, z1))])
        high = x1, max(y1, y0 + float(region[15])), z1
        rooms.append(Room(names.get(region[5], ""), (x0, y0, z0), high, np.array(sides.get(index) or box)))
    return rooms


def _objects(lines: Lines, regions: int) -> list[SceneObject]:
    """Every object that a pixel can show. One that no question names has no category."""
    ((*_, count, _, region_count),) = (house[:11] for house in lines["H"])
    if (int(count), int(region_count)) != (len(lines["O"]), regions):
        raise ValueError(f"it announces {count} objects and {region_count} regions, and holds other numbers")
    categories = [fields[5] if len(fields) > 10 else "void" for fields in lines["C"]]
    things = []
    for fields in lines["O"]:
        category = categories[int(fields[3])] if int(fields[3]) >= 0 else "void"
        centre, first, second = _vectors(fields[4:13])
        size = 2 * np.array(fields[13:16], float) @ np.abs([first, second, np.cross(first, second)])
        name = "" if category in STRUCTURE | CATCH_ALLS else PLAIN_NAMES.get(category, category)
        things.append(SceneObject(name, None, int(fields[2]), tuple(centre.tolist()), tuple(size.tolist())))
    return things


def _vectors(fields: list) -> np.ndarray:
    return np.array(fields, float).reshape(-1, 3) @ Z_UP_TO_Y_UP

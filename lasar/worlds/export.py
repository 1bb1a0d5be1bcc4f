"""Writes a generated house as Matterport3D lays out a scan, so that habitat-sim can open it."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from trimesh import Trimesh

from lasar.folders import atomically
from lasar.worlds.catalogue import Pattern
from lasar.worlds.habitat_backend import scene_files, semantic_mesh
from lasar.worlds.house import House
from lasar.worlds.interface import Scene
from lasar.worlds.matterport import HEADER, ROOM_LABELS, Z_UP_TO_Y_UP
from lasar.worlds.render import texture

# By the axis that a face looks along: the axes of its pattern, and how brightly the renderer lights it.
FACES = ((2, 1, 0.9), (0, 2, 1.0), (0, 1, 0.78))
HAZE = 0.93  # The renderer also dims with distance, which a mesh cannot: this is its value at 3 m.
PATTERN_CELLS = 60  # to a metre; every pattern changes on this grid
LABELS = {name: labels[0] for name, labels in ROOM_LABELS.items()} | {"nursery": "b"}
# habitat-sim builds a navmesh from 0.2 m layers that start at the lowest point. From here, one ends just above y = 0.
FOUNDATION = -0.199


def export_house(house: House, path: Path) -> None:
    """Writes `X.glb`, `X_semantic.ply` and `X.house`. Id 0 is nothing; then come the objects, and each room's shell."""
    quads, colours, boxes = map(np.array, zip(*_quads(house), strict=True))
    quads[..., 1][quads[..., 1] < 0] = FOUNDATION
    triangles = 4 * np.arange(len(quads))[:, None, None] + np.array([(0, 1, 2), (0, 2, 3)])
    vertices, paint = _z_up(quads.reshape(-1, 3)), colours.astype(np.uint8).repeat(4, axis=0)
    mesh = Trimesh(vertices, triangles.reshape(-1, 3), vertex_colors=paint, process=False)
    files: dict[Path, Any] = {path: mesh.export(file_type="glb", tree_postprocessor=_add_material)}
    files[path.with_suffix(".house")] = _describe(house.scene).encode()
    owners, regions = house.surfaces[boxes, 4:].T
    ids = 1 + np.where(owners >= 0, owners, len(house.scene.objects) + regions)
    mesh.face_attributes["object_id"] = ids.repeat(2).astype(np.int32)
    files[semantic_mesh(path)] = mesh.export(file_type="ply")
    path.parent.mkdir(parents=True, exist_ok=True)
    for file, content in files.items():
        with atomically(file) as partial:
            partial.write_bytes(content)


def is_exported(path: Path) -> bool:
    return all(file.exists() for file in scene_files(path))


def _add_material(gltf: dict[str, Any]) -> None:
    """A plain white one. habitat-sim shines its own lights on a mesh that has none."""
    gltf["materials"] = [{"pbrMetallicRoughness": {"baseColorFactor": [1, 1, 1, 1]}}]
    gltf["meshes"][0]["primitives"][0]["material"] = 0


def _quads(house: House) -> Iterator[tuple[np.ndarray, np.ndarray, int]]:
    """The corners, colour and box of each patch of one colour. Corners run anticlockwise, seen from outside."""
    for box, (bounds, surface) in enumerate(zip(house.boxes.reshape(-1, 2, 3), house.surfaces, strict=True)):
        pattern = int(surface[3])
        for axis, (across, up, light) in enumerate(FACES):
            columns, rows = _cuts(pattern, bounds[:, [across, up]].astype(float))
            for (u0, u1), (v0, v1) in itertools.product(itertools.pairwise(columns), itertools.pairwise(rows)):
                colour = surface[:3] * (HAZE * light * texture(pattern, (u0 + u1) / 2, (v0 + v1) / 2))
                for side in (0, 1):
                    corners = np.full((4, 3), bounds[side, axis], float)
                    corners[:, across], corners[:, up] = (u0, u1, u1, u0), (v0, v0, v1, v1)
                    looks_forward = (across - axis) % 3 == 1
                    yield corners if looks_forward == side else corners[::-1], colour, box


def _cuts(pattern: int, face: np.ndarray) -> Iterator[list[float]]:
    """For each axis of a face, given as its two corners: its ends, and between them where the pattern changes."""
    for axis, (low, high) in enumerate(face.T):
        if pattern == Pattern.PLAIN:
            yield [low, high]
            continue
        lines = np.arange(np.floor(low * PATTERN_CELLS), np.ceil(high * PATTERN_CELLS))
        samples = np.tile(face[0], (len(lines), 1))
        samples[:, axis] = (lines + 0.5) / PATTERN_CELLS
        changes = np.diff([texture(pattern, *sample) for sample in samples.tolist()]) != 0
        yield [low, *lines[1:][changes] / PATTERN_CELLS, high]


def _describe(scene: Scene) -> str:
    """The `.house` file."""
    rooms = np.sort(_z_up([(region.low, region.high) for region in scene.regions]), axis=1)
    whole, spare = (*rooms[:, 0].min(0), *rooms[:, 1].max(0)), (0,) * 5
    things = [(0, "void", np.zeros(3), np.zeros(3))]
    things += [(thing.region, thing.category, _z_up(thing.centre), abs(_z_up(thing.size))) for thing in scene.objects]
    things += [(index, "wall", (low + high) / 2, (high - low)) for index, (low, high) in enumerate(rooms)]
    categories = sorted({category for _, category, _, _ in things})
    counts = 0, 0, 4 * len(rooms), len(rooms), 0, len(things), len(categories), len(rooms), 0, 1
    lines: list[tuple[object, ...]] = [
        (HEADER,),
        ("H", scene.id, "-", *counts, *spare, *whole, *spare),
        ("L", 0, len(rooms), "-", *whole[:3], *whole, *spare),
    ]
    for index, ((x0, y0, z0), (x1, y1, z1)) in enumerate(rooms):
        label, centre, upward = LABELS[scene.regions[index].name], ((x0 + x1) / 2, (y0 + y1) / 2, z0), (0, 0, 1)
        lines.append(("R", index, 0, 0, 0, label, *centre, x0, y0, z0, x1, y1, z1, z1 - z0, *spare[:4]))
        lines.append(("S", index, index, 0, "F", *centre, *upward, x0, y0, z0, x1, y1, z0, *spare))
        for number, corner in enumerate(((x0, y0), (x1, y0), (x1, y1), (x0, y1)), start=4 * index):
            lines.append(("V", number, index, "F", *corner, z0, *upward, *spare[:3]))
    lines += [("C", index, index, name, index, name, *spare) for index, name in enumerate(categories)]
    for index, (region, category, middle, size) in enumerate(things):
        lines.append(("O", index, region, categories.index(category), *middle, 1, 0, 0, 0, 1, 0, *size / 2, *[0] * 8))
    lines[3:] = sorted(lines[3:], key=lambda line: "RSVCO".index(str(line[0])))
    return "".join(" ".join(map(str, line)) + "\n" for line in lines)


def _z_up(points: object) -> np.ndarray:
    return np.asarray(points, float) @ Z_UP_TO_Y_UP.T

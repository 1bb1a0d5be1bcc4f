"""Per-pixel labels of generated houses, for teaching encoders. They are privileged: the agent never sees them."""

from typing import NamedTuple

import numpy as np

from lasar.worlds.catalogue import COLOURS, FURNITURE, ROOMS
from lasar.worlds.interface import Scene, View

CATEGORY_CLASSES = ("none", *FURNITURE)
COLOUR_CLASSES = ("none", *COLOURS)
ROOM_CLASSES = ("none", *ROOMS)


class PixelLabels(NamedTuple):
    """Arrays of [T, H, W]. The last three are uint8 indices into the tuples of classes above."""

    depth: np.ndarray  # float16, metres
    category: np.ndarray
    colour: np.ndarray
    room: np.ndarray


def pixel_labels(scene: Scene, views: list[View]) -> PixelLabels:
    """Turns the ids in views of a generated house into classes that mean the same in every house."""
    objects, regions = np.stack([view.objects for view in views]), np.stack([view.regions for view in views])

    def classify(ids: np.ndarray, names: list[str | None], classes: tuple[str, ...]) -> np.ndarray:
        return np.array([classes.index(name or "none") for name in (*names, None)], np.uint8).take(ids)

    return PixelLabels(
        np.stack([view.depth for view in views], dtype=np.float16),
        classify(objects, [thing.category for thing in scene.objects], CATEGORY_CLASSES),
        classify(objects, [thing.colour for thing in scene.objects], COLOUR_CLASSES),
        classify(regions, [room.name for room in scene.regions], ROOM_CLASSES),
    )

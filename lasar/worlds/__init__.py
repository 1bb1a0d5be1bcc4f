"""The simulator interface, and generated houses that implement it."""

from lasar.worlds.house import House, generate_house
from lasar.worlds.interface import Point, Pose, Region, Scene, SceneObject, Simulator, View
from lasar.worlds.labels import CATEGORY_CLASSES, COLOUR_CLASSES, ROOM_CLASSES, PixelLabels, pixel_labels
from lasar.worlds.simulator import HouseSimulator

__all__ = [
    "CATEGORY_CLASSES",
    "COLOUR_CLASSES",
    "ROOM_CLASSES",
    "House",
    "HouseSimulator",
    "PixelLabels",
    "Point",
    "Pose",
    "Region",
    "Scene",
    "SceneObject",
    "Simulator",
    "View",
    "generate_house",
    "pixel_labels",
]

"""What generated houses are made of: colours, kinds of room, and furniture modelled from boxes."""

from enum import IntEnum
from typing import NamedTuple

Rgb = tuple[int, int, int]

COLOURS: dict[str, Rgb] = {
    "red": (215, 35, 35),
    "orange": (250, 135, 20),
    "yellow": (245, 225, 35),
    "green": (35, 165, 55),
    "blue": (35, 85, 225),
    "purple": (145, 50, 190),
    "white": (250, 250, 250),
    "black": (32, 32, 36),
}
WOOD, STEEL, GLASS, LINEN = (120, 82, 50), (135, 140, 148), (95, 135, 150), (205, 192, 165)


class Pattern(IntEnum):
    """How a surface is textured."""

    PLAIN = 0
    TILES = 1
    PLANKS = 2
    PANELLED = 3
    STRIPED = 4


class RoomStyle(NamedTuple):
    """The look of a kind of room. Each house varies the two colours."""

    wall: Rgb
    wall_pattern: Pattern
    floor: Rgb
    floor_pattern: Pattern
    furniture: str


_PLAIN, _TILES, _PLANKS, _PANELLED, _STRIPED = Pattern
ROOMS = {
    "hallway": RoomStyle((222, 216, 204), _PANELLED, (128, 62, 58), _PLAIN, "clock bench"),
    "living room": RoomStyle((232, 190, 145), _PANELLED, (170, 122, 76), _PLANKS, "sofa television piano armchair"),
    "kitchen": RoomStyle((236, 230, 150), _PANELLED, (205, 205, 198), _TILES, "fridge stove sink table"),
    "bedroom": RoomStyle((190, 168, 222), _PANELLED, (128, 116, 150), _PLAIN, "bed wardrobe dresser"),
    "bathroom": RoomStyle((150, 220, 226), _TILES, (120, 170, 200), _TILES, "bathtub toilet sink"),
    "dining room": RoomStyle((196, 120, 112), _STRIPED, (104, 68, 46), _PLANKS, "table chair dresser clock"),
    "office": RoomStyle((140, 164, 204), _PANELLED, (92, 100, 116), _PLAIN, "desk bookcase chair"),
    "laundry": RoomStyle((176, 228, 180), _TILES, (150, 176, 150), _TILES, "washer sink wardrobe"),
    "gym": RoomStyle((200, 214, 120), _STRIPED, (66, 72, 72), _TILES, "treadmill bench television"),
    "nursery": RoomStyle((244, 186, 208), _STRIPED, (216, 190, 156), _PLAIN, "crib dresser armchair"),
    "library": RoomStyle((100, 146, 122), _PANELLED, (140, 96, 52), _PLANKS, "bookcase armchair desk piano"),
    "garage": RoomStyle((160, 160, 164), _TILES, (118, 116, 110), _PLAIN, "car washer bench"),
}
FOUND_ANYWHERE = ("lamp", "vase", "chair")


class Part(NamedTuple):
    """A box, in percent of its model: across, up, and out from the wall. It has the object's colour unless painted."""

    x0: int
    x1: int
    y0: int
    y1: int
    z0: int
    z1: int
    paint: Rgb | None = None


class Model(NamedTuple):
    """A piece of furniture at its usual size, in metres."""

    width: float
    height: float
    depth: float
    parts: list[Part]


def _legs(top: int, thickness: int, paint: Rgb | None = None) -> list[Part]:
    corners = (0, 100 - thickness)
    return [Part(x, x + thickness, 0, top, z, z + thickness, paint) for x in corners for z in corners]


def _upholstered(arm: int) -> list[Part]:
    arms = [Part(x, x + arm, 8, 70, 25, 100) for x in (0, 100 - arm)]
    return [Part(0, 100, 8, 100, 0, 25), Part(arm, 100 - arm, 8, 45, 25, 95), *arms, *_legs(8, 8, WOOD)]


def _rim(bottom: int, x: int, z: int) -> list[Part]:
    ends = [Part(left, left + x, bottom, 100, z, 100 - z) for left in (0, 100 - x)]
    return ends + [Part(0, 100, bottom, 100, back, back + z) for back in (0, 100 - z)]


# fmt: off
FURNITURE = {
    "sofa": Model(2.0, 0.9, 0.85, _upholstered(10)),
    "armchair": Model(0.9, 1.05, 0.8, _upholstered(20)),
    "chair": Model(0.55, 1.05, 0.55, [Part(0, 100, 40, 50, 0, 100), Part(0, 100, 50, 100, 0, 14), *_legs(40, 14)]),
    "bench": Model(1.4, 0.5, 0.45, [Part(0, 100, 72, 100, 0, 100), Part(6, 16, 0, 72, 5, 95),
                                    Part(84, 94, 0, 72, 5, 95)]),
    "table": Model(1.5, 0.8, 0.95, [Part(0, 100, 84, 100, 0, 100), *_legs(84, 9)]),
    "desk": Model(1.4, 1.25, 0.65, [Part(0, 100, 54, 62, 0, 100), Part(0, 32, 0, 54, 0, 95),
                                    Part(93, 100, 0, 54, 0, 95), Part(32, 72, 70, 100, 15, 24, GLASS),
                                    Part(48, 56, 62, 70, 12, 26, STEEL)]),
    "bed": Model(1.5, 1.1, 2.0, [Part(0, 100, 0, 100, 0, 5), Part(0, 100, 8, 50, 5, 100),
                                 Part(8, 46, 50, 62, 7, 26, LINEN), Part(54, 92, 50, 62, 7, 26, LINEN)]),
    "crib": Model(1.2, 1.0, 0.7, [Part(2, 98, 22, 42, 4, 96), *_rim(90, 6, 10),
                                  *(Part(x, x + 6, 0, 90, z, z + 8) for x in (0, 23, 47, 71, 94) for z in (0, 92))]),
    "wardrobe": Model(1.3, 2.05, 0.6, [Part(0, 100, 0, 100, 0, 94), Part(48, 52, 3, 97, 94, 96, WOOD),
                                       Part(38, 43, 42, 60, 94, 100, STEEL), Part(57, 62, 42, 60, 94, 100, STEEL)]),
    "dresser": Model(1.2, 0.95, 0.5, [Part(0, 100, 10, 100, 0, 94), *_legs(10, 10, WOOD),
                                      *(Part(25, 75, y, y + 7, 94, 100, WOOD) for y in (24, 51, 78))]),
    "bookcase": Model(1.2, 1.95, 0.4, [Part(0, 100, 0, 100, 0, 20), Part(0, 7, 0, 100, 20, 100),
                                       Part(93, 100, 0, 100, 20, 100),
                                       *(Part(7, 93, y, y + 5, 20, 100) for y in (0, 24, 48, 72, 95)),
                                       *(Part(x, x + 40, y, y + 14, 20, 80, LINEN)
                                         for x, y in ((9, 5), (50, 29), (12, 53), (46, 77)))]),
    "television": Model(1.4, 1.45, 0.45, [Part(10, 90, 0, 32, 0, 100), Part(44, 56, 32, 42, 35, 55, STEEL),
                                          Part(0, 100, 42, 100, 35, 55), Part(9, 91, 50, 92, 55, 58, GLASS)]),
    "piano": Model(1.45, 1.3, 0.7, [Part(0, 100, 0, 100, 0, 55), Part(0, 100, 48, 58, 55, 100),
                                    Part(5, 95, 58, 62, 58, 98, LINEN), *_legs(48, 8)]),
    "clock": Model(0.55, 2.0, 0.4, [Part(0, 100, 0, 20, 0, 100), Part(18, 82, 20, 72, 0, 80),
                                    Part(0, 100, 72, 100, 0, 95), Part(18, 82, 77, 95, 95, 100, LINEN)]),
    "lamp": Model(0.55, 1.75, 0.55, [Part(15, 85, 0, 5, 15, 85), Part(43, 57, 5, 72, 43, 57, STEEL),
                                     Part(0, 100, 72, 88, 0, 100), Part(16, 84, 88, 100, 16, 84)]),
    "vase": Model(0.55, 1.05, 0.55, [Part(22, 78, 0, 15, 22, 78), Part(0, 100, 15, 58, 0, 100),
                                     Part(32, 68, 58, 90, 32, 68), Part(18, 82, 90, 100, 18, 82)]),
    "fridge": Model(0.8, 1.85, 0.7, [Part(0, 100, 0, 100, 0, 93), Part(0, 100, 64, 68, 93, 95, STEEL),
                                     Part(10, 20, 32, 58, 93, 100, STEEL), Part(10, 20, 74, 90, 93, 100, STEEL)]),
    "stove": Model(0.85, 2.0, 0.65, [Part(0, 100, 0, 45, 0, 96), Part(18, 82, 12, 32, 96, 100, GLASS),
                                     Part(6, 94, 45, 47, 8, 90, STEEL), Part(0, 100, 76, 84, 0, 80),
                                     Part(30, 70, 84, 100, 0, 45)]),
    "sink": Model(0.85, 1.8, 0.55, [Part(32, 68, 0, 38, 10, 65), Part(0, 100, 38, 50, 0, 100),
                                    Part(15, 85, 50, 51, 25, 85, STEEL), Part(45, 55, 50, 60, 5, 30, STEEL),
                                    Part(15, 85, 66, 100, 0, 6, GLASS)]),
    "toilet": Model(0.55, 0.95, 0.8, [Part(0, 100, 42, 100, 0, 28), Part(22, 78, 0, 32, 10, 78),
                                      Part(6, 94, 32, 48, 20, 100), Part(26, 74, 48, 49, 42, 88, GLASS)]),
    "bathtub": Model(1.7, 0.62, 0.8, [Part(2, 98, 0, 35, 4, 96), *_rim(35, 7, 14), Part(7, 93, 35, 80, 14, 86, GLASS)]),
    "washer": Model(0.8, 1.0, 0.7, [Part(0, 100, 0, 100, 0, 95), Part(24, 76, 24, 66, 95, 100, GLASS),
                                    Part(8, 92, 82, 93, 95, 98, STEEL)]),
    "treadmill": Model(0.8, 1.4, 1.6, [Part(0, 100, 0, 16, 0, 100), Part(22, 78, 16, 17, 12, 96, STEEL),
                                       Part(0, 14, 16, 76, 2, 10), Part(86, 100, 16, 76, 2, 10),
                                       Part(0, 100, 76, 100, 0, 14)]),
    "car": Model(2.6, 1.3, 1.3, [Part(0, 100, 16, 60, 3, 97), Part(24, 76, 60, 90, 10, 90, GLASS),
                                 Part(22, 78, 90, 100, 8, 92),
                                 *(Part(x, x + 17, 0, 34, 0, 100, STEEL) for x in (11, 72))]),
}
# fmt: on

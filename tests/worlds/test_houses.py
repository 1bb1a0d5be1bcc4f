"""Generated houses: their layout, and the renderer against a brute-force ray caster."""

import itertools
import math
from dataclasses import replace

import numba
import numpy as np
import pytest

from lasar.embodiment import Embodiment
from lasar.worlds import (
    CATEGORY_CLASSES,
    COLOUR_CLASSES,
    ROOM_CLASSES,
    HouseSimulator,
    Pose,
    generate_house,
    pixel_labels,
)
from lasar.worlds.jit import jit

BODY = Embodiment(image_height=32, image_width=32)


@pytest.fixture(scope="module")
def houses():
    return [generate_house(seed) for seed in range(100)]


def test_a_seed_fixes_the_house(houses):
    again = generate_house(3)
    assert again.scene == houses[3].scene
    assert np.array_equal(again.boxes, houses[3].boxes)
    assert len({house.boxes.tobytes() for house in houses}) == len(houses)


def test_layouts_vary_and_some_have_loops(houses):
    assert {len(house.scene.regions) for house in houses} == set(range(4, 11))
    doors = [sum(len(room.neighbours) for room in house.scene.regions) // 2 for house in houses]
    loops = sum(count >= len(house.scene.regions) for count, house in zip(doors, houses, strict=True))
    assert 20 < loops < 80


def test_furniture_stands_apart_inside_its_room(houses):
    for house in houses:
        assert not any(a.overlaps(b) for a, b in itertools.combinations(house.footprints, 2))
        for thing in house.scene.objects:
            room, half = house.scene.regions[thing.region], np.array(thing.size) / 2
            assert (thing.centre - half >= room.low).all() and (thing.centre + half <= room.high).all()


def cast_every_ray_at_every_box(house, body, pose):
    half_width = math.tan(math.radians(body.horizontal_fov) / 2)
    pixel = 2 * half_width / body.image_width
    right = (np.arange(body.image_width) - (body.image_width - 1) / 2) * pixel
    up = ((body.image_height - 1) / 2 - np.arange(body.image_height)) * pixel
    rays = np.stack(np.broadcast_arrays(right, up[:, None], -1.0), -1)
    (cy, sy), (cp, sp) = ((math.cos(angle), math.sin(angle)) for angle in (pose.yaw, pose.pitch))
    rotation = np.array([[cy, 0, sy], [0, 1, 0], [-sy, 0, cy]]) @ np.array([[1, 0, 0], [0, cp, -sp], [0, sp, cp]])
    eye = np.add(pose.position, (0, body.camera_height, 0))
    planes = (house.boxes.reshape(-1, 2, 3) - eye) / (rays @ rotation.T)[:, :, None, None]
    enter, leave = planes.min(3).max(3), planes.max(3).min(3)
    hits = np.where((enter <= leave) & (enter > 0), enter, np.inf)
    return hits.min(2), house.surfaces[hits.argmin(2)]


@pytest.mark.parametrize(
    ("body", "pitch"),
    [
        (BODY, 0.0),
        (replace(BODY, image_height=24, horizontal_fov=79, camera_height=0.88), -0.5),
        (replace(BODY, image_width=17), 0.9),
    ],
)
def test_rendering_matches_brute_force(houses, body, pitch):
    for house, yaw in zip(houses, (0.3, 1.9, -2.4, -1.0), strict=False):
        pose = Pose(house.viewpoints[0], yaw, pitch)
        view = HouseSimulator(house, body).render(pose)
        depth, surfaces = cast_every_ray_at_every_box(house, body, pose)
        agree = np.isclose(view.depth, depth, rtol=1e-3) & (view.objects == surfaces[..., 4])
        assert (agree & (view.regions == surfaces[..., 5])).mean() > 0.995  # a ray may graze an edge
        assert view.rgb.shape == (body.image_height, body.image_width, 3) and view.rgb.dtype == np.uint8


def test_no_ray_leaves_the_house(houses):
    for house in houses[:20]:
        simulator = HouseSimulator(house, replace(BODY, image_width=33, image_height=33))  # rays along the axes
        for position, yaw in zip(house.viewpoints, itertools.cycle((0, math.pi / 2, math.pi / 4, 2.0))):
            view = simulator.render(Pose(position, yaw))
            assert view.depth.min() > 0 and view.regions.min() >= 0


def test_pixel_labels_name_what_each_pixel_shows(houses):
    house, scene = houses[0], houses[0].scene
    views = [HouseSimulator(house, BODY).render(Pose(house.viewpoints[0], yaw)) for yaw in range(6)]
    labels = pixel_labels(scene, views)
    assert labels.category.any()
    for t, v, u in itertools.product(range(6), range(0, 32, 3), range(0, 32, 3)):
        index = views[t].objects[v, u]
        expected = (scene.objects[index].category, scene.objects[index].colour) if index >= 0 else ("none", "none")
        assert (CATEGORY_CLASSES[labels.category[t, v, u]], COLOUR_CLASSES[labels.colour[t, v, u]]) == expected
        assert ROOM_CLASSES[labels.room[t, v, u]] == scene.regions[views[t].regions[v, u]].name


def test_code_is_compiled_where_numba_has_no_place_for_its_cache():
    nowhere = eval("lambda x: x + 1")  # which has no file, and so no folder to cache beside
    with pytest.raises(RuntimeError, match="cannot cache"):
        numba.njit(cache=True)(nowhere)
    assert jit()(nowhere)(1) == 2

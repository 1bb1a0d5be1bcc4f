"""Reading `.house` files with what generated houses lack: storeys, bent rooms, gaps at doors, and junk."""

import numpy as np
import pytest
import trimesh

from lasar.worlds import Scene, generate_house
from lasar.worlds.export import export_house
from lasar.worlds.matterport import Annotation
from tests.scans import needs_habitat

# Label, floor and outline, Z-up. The hallway bends round the bedroom, and the last three rooms are upstairs.
ROOMS = [
    ("h", 0, [(0, 0), (8, 0), (8, 2), (2, 2), (2, 6), (0, 6)]),
    ("b", 0, [(2.3, 2.3), (8, 2.3), (8, 6), (2.3, 6)]),
    ("b", 3, [(2.3, 2.3), (8, 2.3), (8, 6), (2.3, 6)]),
    ("t", 3, [(0, 2.3), (2, 2.3), (2, 6), (0, 6)]),
    ("-", 3, [(0, 0), (8, 0), (8, 2), (0, 2)]),
]
CATEGORIES = ["brick#wall 1 wall", "night#stand 13 chest_of_drawers", "thing 40 misc"]
OBJECTS = [(4, 1), (1, 1), (2, 2), (-1, 1), (3, -1), (0, 0)]  # region and category


def house_text():
    lines, vertex = ["ASCII 1.1", f"H  - -  0 0 22 5 0 {len(OBJECTS)} 3 {len(ROOMS)} 0 2  0 0 0 0 0  0 0 0 8 6 6"], 0
    for index, (label, floor, outline) in enumerate(ROOMS):
        (x0, y0), (x1, y1) = np.min(outline, 0), np.max(outline, 0)
        lines.append(
            f"R  {index} 0  0 0 {label}  1 1 {floor}  {x0} {y0} {floor}  {x1} {y1} {floor + 2.8}  2.8  0 0 0 0"
        )
        lines.append(f"S  {index} {index} 0 F  0 0 0  0 0 1  0 0 0 0 0 0  0 0 0 0 0")
        for x, y in outline:
            lines.append(f"V  {vertex} {index} F  {x} {y} {floor}  0 0 1  0 0 0")
            vertex += 1
    lines.append("P  0123abcd  0 0 0  1 1 1.5  0 0 0 0 0")
    lines += [f"C  {index}  7 {names}  0 0 0 0 0" for index, names in enumerate(CATEGORIES)]
    for index, (region, category) in enumerate(OBJECTS):
        lines.append(f"O  {index} {region} {category}  4 5 0.5  0 1 0  0 0 1  0.1 0.2 0.3  0 0 0 0 0 0 0 0")
    return "\n".join(lines) + "\n"


@pytest.fixture
def annotation(tmp_path):
    (tmp_path / "a.house").write_text(house_text())
    return Annotation(tmp_path / "a.house")


def floor(x0, y0, x1, y1, height):
    a, b, c, d = ((x, height, -y) for x, y in ((x0, y0), (x1, y0), (x1, y1), (x0, y1)))
    return [(a, b, c), (a, c, d)]


def test_a_point_is_in_the_room_whose_outline_and_storey_hold_it(annotation):
    feet = [(1, 0, -5), (5, 0, -1), (5, 0, -4), (5, -0.15, -4), (5, 2.9, -4), (5, 0, -2.15), (5, 6, -4)]
    assert annotation.locate(np.array(feet, float)).tolist() == [0, 0, 1, 1, 2, -1, -1]


def test_rooms_are_neighbours_only_where_the_floor_joins_them(annotation):
    # A doorway whose corners lie in the gap between two outlines; and upstairs, rooms that touch with no door.
    door = floor(4, 1, 5, 2.15, 0) + floor(4, 2.15, 5, 4, 0)
    upstairs = floor(2.4, 3, 5, 4, 3) + floor(1, 3, 1.9, 4, 3) + floor(0.5, 1, 0.8, 3, 3)
    scene = annotation.scene("a", np.array(door + upstairs, float))
    assert [set(room.neighbours) for room in scene.regions] == [{1}, {0}, set(), {4}, {3}]
    assert [room.name for room in scene.regions] == ["hallway", "bedroom", "bedroom", "bathroom", ""]


def test_only_things_with_a_clear_name_are_objects_but_every_pixel_has_its_room(annotation):
    assert [(thing.category, thing.region) for thing in annotation.objects] == [("dresser", 1), ("dresser", -1)]
    assert annotation.objects[0].centre == (4, 0.5, -5)
    assert annotation.objects[0].size == pytest.approx((0.6, 0.4, 0.2))
    objects, regions = annotation.identify(np.array([5, 1, 2, 3, 4, 65535, 0], np.uint32))  # 0 is also a hole
    assert objects.tolist() == [-1, 0, -1, 1, -1, -1, -1]
    assert regions.tolist() == [0, 1, 2, -1, 3, -1, -1]


def test_without_a_file_nothing_is_labelled():
    assert Annotation().scene("a", np.empty((0, 3, 3))) == Scene("a", (), ())
    assert Annotation().locate(np.zeros((1, 3))).tolist() == [-1]


@pytest.mark.parametrize("text", ["", "<html>", house_text()[:-200], house_text().replace("0.2", "wide")])
def test_a_damaged_file_is_named(tmp_path, text):
    (tmp_path / "a.house").write_text(text)
    with pytest.raises(ValueError, match=r"a\.house is (not a Matterport3D|damaged)"):
        Annotation(tmp_path / "a.house")


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    house, path = generate_house(5), tmp_path_factory.mktemp("scene") / "five.glb"
    export_house(house, path)
    return house, path


def test_an_export_is_z_up_with_each_box_facing_outwards(exported):
    house, path = exported
    mesh, (x, y, z) = trimesh.load_mesh(path, process=False), house.boxes[:, 3:].max(0)
    assert mesh.bounds[:, 2] == pytest.approx((-0.2, y), abs=0.01)
    assert mesh.bounds[:, :2].ravel() == pytest.approx((0, -z, x, 0), abs=0.01)
    boxes = house.boxes.copy()
    boxes[boxes[:, 1] < 0, 1] = mesh.bounds[0, 2]
    assert mesh.volume == pytest.approx((boxes[:, 3:] - boxes[:, :3]).prod(1).sum(), rel=1e-3)
    assert [thing.category for thing in Annotation(path.with_suffix(".house")).objects] == [
        thing.category for thing in house.scene.objects
    ]


@needs_habitat
def test_habitat_sim_reads_a_house_file_as_we_do(exported):
    import habitat_sim

    _, path = exported
    settings = habitat_sim.SimulatorConfiguration()
    settings.scene_id = str(path)
    ours, agent = Annotation(path.with_suffix(".house")), habitat_sim.AgentConfiguration(sensor_specifications=[])
    with habitat_sim.Simulator(habitat_sim.Configuration(settings, [agent])) as simulator:
        theirs = simulator.semantic_scene
        for room, region in zip(ours.rooms, theirs.regions, strict=True):
            assert room.name in region.category.name()
            assert (*room.low, *room.high) == pytest.approx((*region.aabb.min, *region.aabb.max), abs=1e-4)
        for index, (thing, other) in enumerate(zip(ours.objects, theirs.objects[1:], strict=False), start=1):
            assert (thing.category, index) == (other.category.name(), other.semantic_id)
            assert thing.centre == pytest.approx(tuple(other.obb.center), abs=1e-4)

"""Queries stay unambiguous where rooms share a name or have none, and objects have no colour."""

from dataclasses import replace

import pytest

from lasar.mindcraft import Walk, generate_task
from lasar.mindcraft.episodes import demonstrate
from lasar.mindcraft.scans import find_landmarks
from lasar.worlds import Scene, SceneObject
from tests.scans import small


def walk_as_in_a_scan(index, names, lift=0.0):
    simulator, task = generate_task("val", index, small("r2r"))
    rooms = (replace(room, name=names[number % len(names)]) for number, room in enumerate(simulator.scene.regions))
    things = (
        replace(thing, colour=None, centre=(thing.centre[0], thing.centre[1] + lift, thing.centre[2]))
        for thing in simulator.scene.objects
    )
    simulator.scene = replace(simulator.scene, regions=tuple(rooms), objects=tuple(things))
    walk = Walk(simulator, task, questions=60)
    return walk, list(demonstrate(walk))


def test_no_query_names_a_room_that_could_be_another():
    templates = set()
    for index in range(25):
        walk, views = walk_as_in_a_scan(index, ["bedroom", "hallway", "bedroom", "", "kitchen", "office"])
        scene = walk.simulator.scene
        for query in walk.queries:
            templates.add(query.template)
            assert all((query.answer, *query.arguments, *query.options))
            assert query.options.count(query.answer) == 1 < len(query.options)
            stood_in = {walk.simulator.region_at(pose.position) for pose in walk.poses[: query.step + 1]}
            if query.template in ("between", "beyond"):
                assert query.answer not in query.arguments
            if query.template == "between":
                seen = [
                    room for room in stood_in if any((v.regions == room).mean() >= 0.02 for v in views[: query.step])
                ]
                assert all(sum(scene.regions[room].name == name for room in seen) <= 1 for name in query.arguments)
            if query.template == "place":
                shown = [
                    thing
                    for number, thing in enumerate(scene.objects)
                    if any((view.objects == number).mean() >= 0.002 for view in views[: query.step + 1])
                ]
                (thing,) = (thing for thing in shown if thing.category == query.arguments[0])
                assert thing.region in stood_in and scene.regions[thing.region].name == query.answer
    assert templates == {"place", "first", "room", "side", "nearer", "beyond", "between", "landmark"}


def test_nothing_is_asked_of_rooms_that_are_all_alike_or_of_sides_on_another_storey():
    assert {query.template for query in walk_as_in_a_scan(0, ["bedroom"], lift=3.0)[0].queries} == {"first", "landmark"}


@pytest.mark.parametrize(
    ("rooms", "instruction", "expected"),
    [
        ((0, 1, 2), "Pass the COUCH, and wait between the beds.", (1, 3)),
        ((0, 1, 2), "Go to the bedroom.", ()),
        ((0, 1, 2), "Leave the tv room.", ()),
        ((0, 1, 2), "Stop at the table.", ()),  # Two rooms of the route have one,
        ((1, 2), "Stop at the table.", (4,)),  # and here only one does.
        ((0, 1, 2), "Walk between the sofa and the TV.", ()),
        ((0, 1, 0, 2), "Pass the sofa.", ()),
    ],
)
def test_a_landmark_is_the_one_object_that_an_instruction_can_mean(rooms, instruction, expected):
    placed = ("table", 0), ("sofa", 1), ("television", 1), ("bed", 2), ("table", 2), ("sofa", 3)
    things = tuple(SceneObject(kind, None, room, (0, 0, 0), (1, 1, 1)) for kind, room in placed)
    assert find_landmarks(Scene("scan", (), things), rooms, instruction) == expected

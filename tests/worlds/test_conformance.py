"""What any simulator must do, checked on one house in our own and, exported, in habitat-sim."""

import itertools
import math
from random import Random
from typing import NamedTuple

import numpy as np
import pytest

from lasar.embodiment import Action
from lasar.mindcraft import Task, generate_task
from lasar.mindcraft.tasks import follow_expert
from lasar.worlds import HouseSimulator, Pose, Simulator
from lasar.worlds.export import export_house
from lasar.worlds.habitat import HabitatSimulator
from lasar.worlds.interface import NoPath
from tests.scans import needs_habitat, small


class World(NamedTuple):
    simulator: Simulator
    ours: HouseSimulator
    task: Task


@pytest.fixture(
    scope="module",
    params=[
        pytest.param((kind, benchmark), id=f"{kind}-{benchmark}", marks=[needs_habitat] * (kind == "habitat"))
        for kind in ("houses", "habitat")
        for benchmark in ("r2r", "rxr")
    ],
)
def world(request, tmp_path_factory):
    kind, benchmark = request.param
    ours, task = generate_task("val", 3, small(benchmark))
    if kind == "houses":
        return World(ours, ours, task)
    path = tmp_path_factory.mktemp("scene") / f"{ours.scene.id}.glb"
    export_house(ours.house, path)
    return World(HabitatSimulator(path, ours.embodiment), ours, task)


def test_the_scene_lists_the_houses_rooms_doors_and_objects(world):
    scene, truth = world.simulator.scene, world.ours.scene
    assert scene.id == truth.id
    for room, expected in zip(scene.regions, truth.regions, strict=True):
        assert (room.name, room.neighbours) == (expected.name.replace("nursery", room.name), expected.neighbours)
        assert (*room.low, *room.high) == pytest.approx((*expected.low, *expected.high))
    for thing, expected in zip(scene.objects, truth.objects, strict=True):
        assert (thing.category, thing.region) == (expected.category, expected.region)
        assert (*thing.centre, *thing.size) == pytest.approx((*expected.centre, *expected.size))
    for point, thing in zip(world.ours.house.viewpoints, truth.objects, strict=True):
        assert world.simulator.region_at(point) == thing.region
    assert world.simulator.region_at((-5.0, 0.0, -5.0)) == -1


def test_actions_move_the_body_as_vln_ce_says(world):
    simulator, body, start = world.simulator, world.simulator.embodiment, world.task.start
    turn, (x, y, z) = math.radians(body.turn_angle), start.position
    assert math.remainder(simulator.move(start, Action.LEFT).yaw - start.yaw, math.tau) == pytest.approx(turn)
    assert math.remainder(simulator.move(start, Action.RIGHT).yaw - start.yaw, math.tau) == pytest.approx(-turn)
    assert simulator.move(start, Action.STOP) == start
    ahead = x - 0.25 * math.sin(start.yaw), y, z - 0.25 * math.cos(start.yaw)
    assert simulator.move(start, Action.FORWARD).position == pytest.approx(ahead, abs=0.005)
    if body.can_look:
        assert simulator.move(start, Action.LOOK_UP).pitch == pytest.approx(turn)
        assert simulator.advise(simulator.move(start, Action.LOOK_DOWN), world.task.goal) == Action.LOOK_UP
    else:
        with pytest.raises(ValueError, match="cannot take action"):
            simulator.move(start, Action.LOOK_UP)


def test_walls_stop_the_body_and_only_one_that_slides_is_turned_aside(world):
    drifts = []
    for yaw in np.arange(0.3, math.tau, 0.7):
        pose = first = Pose(world.task.start.position, yaw)
        for _ in range(80):
            pose = world.simulator.move(pose, Action.FORWARD)
            assert world.ours.region_at(pose.position) >= 0
        drifts.append(abs(math.sin(first.bearing(pose.position))) * math.dist(first.position, pose.position))
        back = world.simulator.move(Pose(pose.position, yaw + math.pi), Action.FORWARD)
        assert math.dist(back.position, pose.position) > 0.1  # A wall does not hold on to the body.
    assert max(drifts) > 0.5 if world.simulator.embodiment.can_slide else max(drifts) < 0.01


def test_distances_go_round_walls(world):
    spots = [point for point in world.ours.house.viewpoints if world.ours.floor.clearance(point[::2]) > 0.4][::2]
    pairs = list(itertools.combinations(spots, 2))
    assert max(world.simulator.distance(*pair) / math.dist(*pair) for pair in pairs) > 1.5
    for pair in pairs:
        assert world.simulator.distance(*pair) == pytest.approx(world.ours.distance(*pair), rel=0.06)
    outside = (-50.0, 0.0, -50.0)
    assert world.simulator.distance(world.task.start.position, outside) == math.inf
    with pytest.raises(NoPath):
        world.simulator.advise(world.task.start, outside)


def test_the_expert_arrives_from_wherever_a_blunder_leads(world):
    simulator, goal, random = world.simulator, world.task.goal, Random(0)
    pose = world.task.start
    for _ in range(3):
        poses = follow_expert(simulator, pose, goal)
        walked = sum(math.dist(a.position, b.position) for a, b in itertools.pairwise(poses))
        assert simulator.distance(poses[-1].position, goal) < 0.5
        assert walked < 1.25 * simulator.distance(pose.position, goal)
        for action in random.choices(simulator.embodiment.actions[1:], k=20) + [Action.FORWARD] * 20:
            pose = simulator.move(pose, action)


def test_frames_show_what_the_house_holds(world):
    poses = follow_expert(world.ours, world.task.start, world.task.goal)[::5]
    poses += [poses[1]._replace(pitch=pitch) for pitch in (-0.5, 0.5)]
    views, truths = ([simulator.render(pose) for pose in poses] for simulator in (world.simulator, world.ours))
    assert [(array.shape, array.dtype.name) for array in views[0]] == [
        ((48, 64, 3), "uint8"),
        ((48, 64), "float32"),
        ((48, 64), "int16"),
        ((48, 64), "int16"),
    ]
    (rgb, depth, objects, regions), truth = (list(map(np.stack, zip(*part, strict=True))) for part in (views, truths))
    assert np.abs(rgb.astype(int) - truth[0]).mean() < 10
    assert np.mean(np.abs(depth - truth[1]) < 0.01) > 0.99
    assert np.mean(objects[truth[2] >= 0] == truth[2][truth[2] >= 0]) > 0.99
    assert np.mean(regions == truth[3]) > 0.99

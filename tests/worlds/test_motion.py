"""Motion, collisions, geodesic distances and the expert in generated houses."""

import itertools
import math
from random import Random

import numpy as np
import pytest

from lasar.embodiment import Action, Embodiment
from lasar.worlds import HouseSimulator, Pose, generate_house

R2R = Embodiment()
RXR = Embodiment(turn_angle=30, can_look=True, can_slide=False, radius=0.18, camera_height=0.88)


def open_spots(simulator):
    return [point for point in simulator.house.viewpoints if simulator.floor.clearance(point[::2]) > 0.4]


def grown_obstacles(simulator):
    radius = simulator.embodiment.radius - 1e-9
    return np.array([*simulator.scene.walls, *simulator.house.footprints]) + np.array([-1, -1, 1, 1]) * radius


def is_inside(points, rects):
    return ((points[..., None, :] > rects[:, :2]) & (points[..., None, :] < rects[:, 2:])).all(-1).any(-1)


def test_motion_follows_vln_ce():
    simulator = HouseSimulator(generate_house(0), R2R)
    x, y, z = start = open_spots(simulator)[0]
    turned = simulator.move(Pose(start, 0.5), Action.LEFT)
    yaw = 0.5 + math.radians(15)
    assert turned.yaw == pytest.approx(yaw)
    assert simulator.move(turned, Action.RIGHT).yaw == pytest.approx(0.5)
    ahead = simulator.move(turned, Action.FORWARD).position
    assert ahead == pytest.approx((x - 0.25 * math.sin(yaw), y, z - 0.25 * math.cos(yaw)))
    assert turned.bearing(ahead) == pytest.approx(0, abs=1e-9)
    assert simulator.move(turned, Action.STOP) == turned


@pytest.mark.parametrize("body", [R2R, RXR])
def test_a_wall_stops_the_body_or_turns_it_aside(body):
    simulator = HouseSimulator(generate_house(0), body)
    room = simulator.scene.regions[0]
    x = room.low[0] + 0.1 + body.radius + 0.01
    rects = grown_obstacles(simulator)
    z = next(
        z
        for z in np.arange(room.low[2] + 0.7, room.high[2], 0.1)
        if not is_inside(np.array([(x, z), (x, z - 0.25)]), rects).any()
        and is_inside(np.array([(x - 0.05, z), (x - 0.05, z - 0.25)]), rects).all()
    )
    after = simulator.move(Pose((x, 0, z), math.pi / 4), Action.FORWARD).position
    along = 0.25 / math.sqrt(2) if body.can_slide else 0.01
    assert after == pytest.approx((x - 0.01, 0, z - along), abs=1e-4)


@pytest.mark.parametrize("body", [R2R, RXR, Embodiment(radius=0.25)])
def test_the_expert_recovers_from_any_blundering(body):
    for seed in range(25):
        simulator, random = HouseSimulator(generate_house(seed), body), Random(seed)
        start, goal = random.sample(open_spots(simulator), 2)
        poses = [Pose(start, random.uniform(-3, 3))]
        for action in random.choices(body.actions[1:], (8, 2, 1, 1, 1)[: len(body.actions) - 1], k=120):
            poses.append(simulator.move(poses[-1], action))
            assert math.isfinite(simulator.distance(poses[-1].position, goal))
        while (action := simulator.advise(poses[-1], goal)) != Action.STOP:
            poses.append(simulator.move(poses[-1], action))
            assert len(poses) < 400
        assert math.dist(poses[-1].position, goal) < 0.36 and abs(poses[-1].pitch) < 0.01
        assert not is_inside(np.array([pose.position[::2] for pose in poses]), grown_obstacles(simulator)).any()


def exact_distances(simulator, points):
    """All shortest paths in the visibility graph of the points and the obstacles' corners."""
    rects = grown_obstacles(simulator)
    corners = (rects + np.array([-1, -1, 1, 1]) * 1e-5)[:, [[0, 1], [0, 3], [2, 1], [2, 3]]].reshape(-1, 2)
    nodes = np.concatenate([np.array(points)[:, ::2], corners[~is_inside(corners, rects)]])
    moves = nodes[None] - nodes[:, None]
    planes = (rects.reshape(-1, 2, 2) - nodes[:, None, None, None]) / (moves[:, :, None, None] + 1e-15)
    is_blocked = (planes.min(3).max(3).clip(min=0) < planes.max(3).min(3).clip(max=1)).any(2)
    lengths = np.where(is_blocked, np.inf, np.linalg.norm(moves, axis=2))
    for via in range(len(nodes)):
        lengths = np.minimum(lengths, lengths[:, via, None] + lengths[via])
    return lengths


@pytest.mark.parametrize("seed", [1, 2])
def test_distances_are_within_three_percent_of_exact(seed):
    simulator = HouseSimulator(generate_house(seed), R2R)
    points = open_spots(simulator)[::2]
    exact = exact_distances(simulator, points)
    for (i, goal), (j, start) in itertools.combinations(enumerate(points), 2):
        assert simulator.distance(start, goal) == pytest.approx(exact[i, j], rel=0.03)


def test_neighbours_are_the_rooms_that_a_walk_can_cross_between():
    for seed in range(10):
        simulator = HouseSimulator(generate_house(seed), R2R)
        rects = grown_obstacles(simulator)
        for room in simulator.scene.regions:
            (x0, _, z0), (x1, _, z1) = np.subtract(room.low, 0.01), np.add(room.high, 0.01)
            ring = np.array([(x0, z0), (x1, z0), (x1, z1), (x0, z1)])
            rim = np.linspace(ring, np.roll(ring, 1, 0), 60).reshape(-1, 2)
            assert {simulator.region_at((x, 0, z)) for x, z in rim[~is_inside(rim, rects)]} == room.neighbours


def test_bad_requests_are_refused():
    simulator = HouseSimulator(generate_house(0), R2R)
    pose, outside = Pose(open_spots(simulator)[0], 0.0), (-5.0, 0.0, 99.0)
    assert simulator.distance(pose.position, outside) == simulator.distance(outside, pose.position) == math.inf
    with pytest.raises(ValueError, match="No path"):
        simulator.advise(pose, outside)
    with pytest.raises(ValueError, match="cannot take"):
        simulator.move(pose, Action.LOOK_UP)
    with pytest.raises(ValueError, match="must be finite"):
        simulator.render(pose._replace(yaw=math.nan))
    with pytest.raises(ValueError, match=r"must be \(x, y, z\)"):
        simulator.distance((1, 2), outside)
    with pytest.raises(ValueError, match="radius"):
        HouseSimulator(simulator.house, Embodiment(radius=0.5))

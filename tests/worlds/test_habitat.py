"""habitat-sim with what scans have and exported houses lack: stairs, textures, navmesh files and damaged downloads."""

import gc
import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import trimesh
from PIL import Image

from lasar.embodiment import Action
from lasar.mindcraft import generate_task
from lasar.mindcraft.tasks import follow_expert
from lasar.worlds import Pose
from lasar.worlds.export import export_house
from lasar.worlds.habitat import HabitatSimulator
from tests.scans import needs_habitat, small

pytestmark = needs_habitat

RISE, TREAD, STAIRS, PAINT = 0.17, 0.28, 16, (200, 120, 40)
DOWNSTAIRS, UPSTAIRS = (1.0, 0.0, -1.0), (1.0, STAIRS * RISE, -1.0)


@pytest.fixture
def two_storeys(tmp_path):
    """Z-up. A staircase runs along one side of the ground floor, to a landing that leads back over it."""
    top, end = STAIRS * RISE, 2 + STAIRS * TREAD
    boxes = [((0, 0, -0.199), (8, 4, 0)), ((0, 0, top - 0.1), (8, 2, top)), ((end, 2, top - 0.1), (8, 4, top))]
    boxes += [((2 + n * TREAD, 2.8, 0), (2 + (n + 1) * TREAD, 4, (n + 1) * RISE)) for n in range(STAIRS)]
    mesh = trimesh.util.concatenate([trimesh.creation.box(bounds=box) for box in boxes])
    paint = trimesh.visual.material.PBRMaterial(baseColorTexture=Image.new("RGB", (4, 4), PAINT))
    mesh.visual = trimesh.visual.TextureVisuals(uv=np.full((len(mesh.vertices), 2), 0.5), material=paint)
    mesh.export(tmp_path / "stairs.glb")
    return tmp_path / "stairs.glb"


@pytest.mark.parametrize("benchmark_name", ["r2r", "rxr"])
def test_the_expert_takes_the_stairs_both_ways(two_storeys, benchmark_name):
    simulator = HabitatSimulator(two_storeys, small(benchmark_name), labels=False)
    assert math.dist(DOWNSTAIRS, UPSTAIRS) < 3 < 12 < simulator.distance(DOWNSTAIRS, UPSTAIRS) < 16
    for start, goal in ((DOWNSTAIRS, UPSTAIRS), (UPSTAIRS, DOWNSTAIRS)):
        assert math.dist(follow_expert(simulator, Pose(start, 0.3), goal)[-1].position, goal) < 0.6


def test_a_texture_is_drawn_unlit(two_storeys):
    view = HabitatSimulator(two_storeys, small("r2r"), labels=False).render(Pose((4.0, 0.0, -1.0), 0.0, -math.pi / 2))
    assert tuple(view.rgb[24, 32]) == pytest.approx(PAINT, abs=2)


def test_a_scene_that_another_thread_collects_is_closed_by_the_one_that_draws(two_storeys):
    pose = Pose(DOWNSTAIRS, 0.0)
    first, second = (HabitatSimulator(two_storeys, small("r2r"), labels=False) for _ in range(2))
    expected, loaded = first.render(pose).rgb, first._camera._simulator
    first.cycle = first  # as a traceback makes one
    del first
    with ThreadPoolExecutor(1) as thread:  # as a progress bar has one
        thread.submit(gc.collect).result()
    assert np.array_equal(second.render(pose).rgb, expected)
    assert loaded.renderer is None


def test_triton_can_be_imported_after_a_frame_is_drawn(two_storeys):
    pytest.importorskip("triton")
    program = (
        "import sys, pathlib, lasar; from lasar.worlds import Pose, habitat; "
        "simulator = habitat.HabitatSimulator(pathlib.Path(sys.argv[1]), lasar.Embodiment(), labels=False); "
        "simulator.render(Pose((0, 0, 0), 0)); import triton"
    )
    assert not subprocess.run([sys.executable, "-c", program, two_storeys], check=True, capture_output=True).stderr


def test_only_r2rs_body_uses_the_scenes_own_navmesh(two_storeys):
    import habitat_sim

    settings, steps_too_high = habitat_sim.SimulatorConfiguration(), habitat_sim.NavMeshSettings()
    settings.scene_id, steps_too_high.agent_max_climb, steps_too_high.cell_height = str(two_storeys), 0.1, 0.05
    agent = habitat_sim.AgentConfiguration(sensor_specifications=[])
    with habitat_sim.Simulator(habitat_sim.Configuration(settings, [agent])) as theirs:
        assert theirs.recompute_navmesh(theirs.pathfinder, steps_too_high)
        theirs.pathfinder.save_nav_mesh(str(two_storeys.with_suffix(".navmesh")))
    r2r, rxr = (HabitatSimulator(two_storeys, small(name), labels=False) for name in ("r2r", "rxr"))
    assert r2r.distance(DOWNSTAIRS, (7.0, 0.0, -1.0)) == pytest.approx(6, abs=0.05)
    assert r2r.distance(DOWNSTAIRS, UPSTAIRS) == math.inf > rxr.distance(DOWNSTAIRS, UPSTAIRS)


@pytest.mark.parametrize("damaged", ["a.glb", "a_semantic.ply", "a.house", "a.navmesh"])
def test_a_file_that_was_cut_short_is_named(tmp_path, damaged):
    ours, task = generate_task("val", 3, small("r2r"))
    export_house(ours.house, tmp_path / "a.glb")
    file = tmp_path / damaged
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2] if file.exists() else b"TESM")
    with pytest.raises(ValueError, match=rf"{damaged}.*unpack the scene again"):
        simulator = HabitatSimulator(tmp_path / "a.glb", ours.embodiment)
        simulator.render(simulator.move(task.start, Action.FORWARD))

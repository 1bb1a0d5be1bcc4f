"""All that calls habitat-sim: a navmesh, which needs no GL, and a camera."""

import atexit
import json
import math
import os
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any

import numpy as np

from lasar.embodiment import Embodiment
from lasar.worlds.interface import Point, Pose

ANY_DEVICE = -1  # The first that EGL lists. habitat-sim's own default ends the process where there is no NVIDIA GPU.
PUBLISHED_BODY = 1.5, 0.1  # the height and radius that Matterport3D's navmeshes were made for
SAME_SPOT, HALVINGS = 1e-5, 10  # float32's rounding, in metres; and how often to halve a step, to find a wall to 0.3 mm
# Scans are drawn unlit, yet habitat-sim bakes a map of light for each, which takes a CPU seconds. This gives it none.
NO_LIGHT_MAP = {"configs": [{"original_file": "pbr_config", "attributes": {"ibl_envmap_filename": "none"}}]}

_SCENES: dict[weakref.ref["Camera"], Any] = {}  # each camera's simulator, until it is closed


def require_habitat() -> None:
    """Says how to install habitat-sim if it is missing, without the seconds that importing it takes."""
    if not find_spec("habitat_sim"):
        raise ModuleNotFoundError(
            "habitat-sim is not installed, and scenes need it (habitat-lab is not needed). Install v0.3.4 into this "
            "environment as https://github.com/facebookresearch/habitat-sim/blob/v0.3.4/BUILD_FROM_SOURCE.md says"
        )


def semantic_mesh(scene: Path) -> Path:
    return scene.with_name(f"{scene.stem}_semantic.ply")


def scene_files(scene: Path) -> tuple[Path, ...]:
    """A scan's mesh, and the two files that label it."""
    return scene, semantic_mesh(scene), scene.with_suffix(".house")


class NavMesh:
    """Where a body can walk. As in VLN-CE, R2R's body uses the scene's own navmesh, and any other gets a new one."""

    def __init__(self, scene: Path, body: Embodiment) -> None:
        habitat, published = _habitat(), scene.with_suffix(".navmesh")
        self._finder, self._path = habitat.PathFinder(), habitat.ShortestPath()
        if (body.height, body.radius) == PUBLISHED_BODY and published.exists():
            if not self._finder.load_nav_mesh(str(published)):
                raise ValueError(f"{published} is not a navmesh that habitat-sim can read: unpack the scene again")
        else:
            settings = habitat.NavMeshSettings()
            settings.agent_height, settings.agent_radius = body.height, body.radius
            with _load(scene, sensors=[]) as simulator:
                if not simulator.recompute_navmesh(self._finder, settings):
                    raise ValueError(f"{scene} has no floor for a body {body.height} m high to walk on")
        self._can_slide = body.can_slide

    def step(self, start: Point, end: Point) -> Point:
        """Where a move from `start` towards `end` really ends.

        v0.3.4's `try_step_no_sliding` is not used: a body that touches a wall either sticks to it or slides.
        """
        reached, is_free = self._slide(start, end)
        if is_free or self._can_slide:
            return reached
        reached, _ = self._slide(start, start)
        stride = np.subtract(end, reached)
        for halving in range(1, HALVINGS + 1):
            further, is_free = self._slide(reached, tuple(reached + stride / 2**halving))
            if is_free:
                reached = further
        return reached

    def distance(self, start: Point, goal: Point) -> float:
        self._path.requested_start, self._path.requested_end = start, goal
        return self._path.geodesic_distance if self._finder.find_path(self._path) else math.inf

    def clearance(self, point: Point, limit: float) -> float:
        """The distance to the navmesh's edge, up to `limit`."""
        return self._finder.distance_to_closest_obstacle(point, limit)

    def triangles(self) -> np.ndarray:
        """[N, 3, 3]."""
        vertices = np.array(self._finder.build_navmesh_vertices(), float)
        return vertices[self._finder.build_navmesh_vertex_indices()].reshape(-1, 3, 3)

    def _slide(self, start: Point, end: Point) -> tuple[Point, bool]:
        """Where a body that slides gets to, and whether that is `end`."""
        x, y, z = self._finder.try_step(start, end)
        return (x, y, z), math.dist((x, z), end[::2]) < SAME_SPOT


class Camera:
    """Draws one scene, which stays in memory until the camera is gone and another is made."""

    def __init__(self, scene: Path, body: Embodiment, *, labels: bool, gpu: int) -> None:
        kinds = ("COLOR", "DEPTH", "SEMANTIC") if labels else ("COLOR",)
        self._height, self._context = body.camera_height, _context(gpu)
        # Not by a finalizer: the collector runs in any thread, and a scene closed away from its GL context aborts.
        for gone in [camera for camera in _SCENES if camera() is None]:
            _SCENES.pop(gone).close()
        self._simulator = _SCENES[weakref.ref(self)] = _load(scene, [_sensor(kind, body) for kind in kinds], gpu)

    def draw(self, pose: Pose) -> dict[str, np.ndarray]:
        """COLOR, as RGBA, and with labels DEPTH and SEMANTIC. The next call may write over them."""
        from magnum import Quaternion, Rad, Vector3

        x, y, z = pose.position
        eye = self._simulator.get_agent(0).scene_node
        eye.translation = Vector3(x, y + self._height, z)
        yaw, pitch = (Rad(pose.yaw), Vector3.y_axis()), (Rad(pose.pitch), Vector3.x_axis())
        eye.rotation = Quaternion.rotation(*yaw) * Quaternion.rotation(*pitch)
        return self._simulator.get_sensor_observations()


@atexit.register
def _close_scenes() -> None:
    """While their GL context still exists."""
    while _SCENES:
        _SCENES.popitem()[1].close()


@cache
def _habitat() -> ModuleType:
    require_habitat()
    for log in ("HABITAT_SIM_LOG", "MAGNUM_LOG"):
        os.environ.setdefault(log, "quiet")
    flags = sys.getdlopenflags()
    import habitat_sim

    sys.setdlopenflags(flags)  # It leaves RTLD_GLOBAL on, under which Triton's LLVM and Mesa's clash.
    return habitat_sim


@cache
def _context(gpu: int) -> Any:
    """An empty world that owns the process's GL context. A scene that owned it would take it from the others."""
    if find_spec("triton"):
        import_module("triton")  # Loaded after Mesa, as torch might do, it meets Mesa's LLVM and crashes the process.
    return _start("NONE", "default", [_sensor("DEPTH", Embodiment(image_height=8, image_width=8))], gpu)


def _sensor(kind: str, body: Embodiment) -> Any:
    sensor = _habitat().CameraSensorSpec()
    sensor.uuid, sensor.sensor_type = kind, getattr(_habitat().SensorType, kind)
    sensor.resolution, sensor.hfov = [body.image_height, body.image_width], body.horizontal_fov
    sensor.position = [0.0, 0.0, 0.0]
    return sensor


def _load(scene: Path, sensors: list[Any], gpu: int = ANY_DEVICE) -> Any:
    # Both meshes are Z-up. habitat-sim turns every PLY upright by itself, and a second time unless it is told not to.
    stage = {"render_asset": str(scene.resolve()), "up": [0, 0, 1], "front": [0, 1, 0], "shader_type": "flat"}
    if any(sensor.uuid == "SEMANTIC" for sensor in sensors):
        mesh = str(semantic_mesh(scene).resolve())
        stage |= {"semantic_asset": mesh, "semantic_up": [0, 1, 0], "semantic_front": [0, 0, -1]}
    with TemporaryDirectory() as folder:
        description = Path(folder, "scene.stage_config.json")
        description.write_text(json.dumps(stage), encoding="utf-8")
        dataset = Path(folder, "scene.scene_dataset_config.json")
        dataset.write_text(json.dumps({"pbr_ibl_configs": NO_LIGHT_MAP}), encoding="utf-8")
        try:
            with _without_stderr():
                return _start(str(description), str(dataset), sensors, gpu)
        except AssertionError as error:
            damaged = semantic_mesh(scene) if "semantic mesh" in str(error) else scene
            raise ValueError(f"habitat-sim cannot load {damaged}: unpack the scene again") from error


@contextmanager
def _without_stderr() -> Iterator[None]:
    """Even when it is quiet, habitat-sim logs the missing map of light as an error. It raises the real ones."""
    with Path(os.devnull).open("wb") as nowhere, os.fdopen(os.dup(2), "wb") as stderr:
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)


def _start(stage: str, dataset: str, sensors: list[Any], gpu: int) -> Any:
    habitat = _habitat()
    settings = habitat.SimulatorConfiguration()
    settings.scene_id, settings.scene_dataset_config_file = stage, dataset
    settings.gpu_device_id, settings.load_semantic_mesh = gpu, False
    agent = habitat.AgentConfiguration(sensor_specifications=sensors)
    return habitat.Simulator(habitat.Configuration(settings, [agent]))

"""The simulator of scans in Matterport3D's layout. It needs habitat-sim, and not habitat-lab."""

import math
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

import numpy as np

from lasar.embodiment import Action, Embodiment
from lasar.worlds.habitat_backend import ANY_DEVICE, Camera, NavMesh, require_habitat, scene_files
from lasar.worlds.interface import NoPath, Point, Pose, View
from lasar.worlds.matterport import Annotation

ARRIVAL_STEPS = 2  # VLN-CE's expert also stops within 0.5 m.
# What the expert would give up to avoid each of these, in steps of progress.
TURN_COST, COLLISION_COST, CROWDING_COST = 0.0125, 0.25, 0.05
PERSONAL_SPACE, LEAST_PROGRESS = 0.2, 0.001  # metres


def require_scenes(scenes: Iterable[Path], *, labels: bool) -> None:
    """Reports at once all that `HabitatSimulator` would miss, with what to get and where to put it."""
    wanted = [file for scene in sorted(set(scenes)) for file in (scene_files(scene) if labels else [scene])]
    problems = []
    if missing := [file for file in wanted if not file.is_file()]:
        problems.append(
            f"{len(missing)} of {len(wanted)} scene files are missing. Ask for Matterport3D at "
            "https://niessner.github.io/Matterport, download it with `download_mp.py --task habitat`, and unpack it "
            f"so that {missing[0]} exists"
        )
        if not any(file.suffix == ".glb" for file in missing):
            problems[0] += " (only questions need this file: navigation runs with --questions 0)"
    try:
        require_habitat()
    except ModuleNotFoundError as error:
        if not problems:
            raise
        problems.append(str(error))
    if problems:
        raise FileNotFoundError(". Also, ".join(problems))


class HabitatSimulator:
    """A `Simulator` of the scan `X.glb`, with `X.navmesh`, `X.house` and `X_semantic.ply` beside it.

    A missing navmesh is computed. Without `labels`, the last two files are not read: the scene has no regions or
    objects, and only `rgb` is drawn. The meshes load at the first `render`, on the CUDA device `gpu`.
    """

    def __init__(self, path: Path, embodiment: Embodiment, *, labels: bool = True, gpu: int = ANY_DEVICE) -> None:
        require_scenes([path], labels=labels)
        self.path, self.embodiment, self._labels, self._gpu = path, embodiment, labels, gpu
        self._annotation = Annotation(path.with_suffix(".house") if labels else None)
        self._navmesh = NavMesh(path, embodiment)
        self.scene = self._annotation.scene(path.stem, self._navmesh.triangles() if labels else np.empty((0, 3, 3)))

    @cached_property
    def _camera(self) -> Camera:
        return Camera(self.path, self.embodiment, labels=self._labels, gpu=self._gpu)

    def render(self, pose: Pose) -> View:
        images = self._camera.draw(pose)
        rgb = images["COLOR"][..., :3].copy()
        if not self._labels:
            nothing = np.full(rgb.shape[:2], -1, np.int16)
            return View(rgb, np.zeros(rgb.shape[:2], np.float32), nothing, nothing)
        return View(rgb, images["DEPTH"].copy(), *self._annotation.identify(images["SEMANTIC"]))

    def move(self, pose: Pose, action: Action) -> Pose:
        if action != Action.FORWARD:
            return pose.turned(action, self.embodiment)
        return pose._replace(position=self._navmesh.step(pose.position, pose.ahead(self.embodiment.step_length)))

    def distance(self, start: Point, goal: Point) -> float:
        return self._navmesh.distance(start, goal)

    def advise(self, pose: Pose, goal: Point) -> Action:
        """Heads for the step that gains most. Each turn towards it only adds to its lead, so the expert never dithers.

        habitat-sim's own follower weighs steps much alike, but it remembers its actions and needs an agent to move.
        """
        body, remaining = self.embodiment, self.distance(pose.position, goal)
        if remaining < ARRIVAL_STEPS * body.step_length:
            return Action.STOP
        if levelling := pose.levelling(body):
            return levelling
        best, choice = -math.inf, None
        reach = math.ceil(180 / body.turn_angle)
        for turns in sorted(range(reach, -reach, -1), key=abs):
            if best >= 1 - TURN_COST * abs(turns):
                break
            heading = Pose(pose.position, pose.yaw + turns * math.radians(body.turn_angle))
            if (gain := self._gain(heading, goal, remaining) - TURN_COST * abs(turns)) > best:
                best, choice = gain, Action.FORWARD if turns == 0 else Action.LEFT if turns > 0 else Action.RIGHT
        if choice is None:
            raise NoPath(f"No path leads from {pose.position} to {goal} in {self.scene.id}.")
        return choice

    def region_at(self, point: Point) -> int:
        return int(self._annotation.locate(np.array([point], float))[0])

    def _gain(self, pose: Pose, goal: Point, remaining: float) -> float:
        """What a step forward is worth. One that leads no nearer is never taken, so every walk ends."""
        wanted = pose.ahead(self.embodiment.step_length)
        reached = self._navmesh.step(pose.position, wanted)
        progress = remaining - self.distance(reached, goal)
        if not LEAST_PROGRESS < progress < math.inf:
            return -math.inf
        collides = math.dist(reached[::2], wanted[::2]) > LEAST_PROGRESS
        is_crowded = self._navmesh.clearance(reached, 2 * PERSONAL_SPACE) < PERSONAL_SPACE
        return min(progress / self.embodiment.step_length, 1) - COLLISION_COST * collides - CROWDING_COST * is_crowded

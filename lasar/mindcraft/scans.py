"""A VLN-CE split as a suite of tasks in habitat-sim."""

import hashlib
import itertools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from lasar.embodiment import Embodiment
from lasar.mindcraft.tasks import Task
from lasar.mindcraft.vlnce import (
    BODIES,
    ground_truth_beside,
    in_languages,
    read_expert_paths,
    read_routes,
    split_name,
)
from lasar.worlds.habitat import HabitatSimulator, require_scenes
from lasar.worlds.habitat_backend import ANY_DEVICE
from lasar.worlds.interface import Point, Scene

# Other words that instructions use for a category of object.
SYNONYMS = {
    "bathtub": ("tub",),
    "cabinet": ("cupboard",),
    "cushion": ("pillow",),
    "picture": ("painting", "portrait"),
    "shelf": ("shelves", "bookshelf", "bookcase"),
    "sofa": ("couch",),
    "television": ("tv",),
}


class Scans:
    """The `Suite` of the episodes in an R2R-CE or RxR-CE file, grouped by scene. Making one checks all that it needs.

    `scenes` is the folder that holds `mp3d`. The embodiment must be the benchmark's, at any size of image. `limit`
    keeps the file's first episodes. Without `questions`, and in a test split, no semantic file is needed.
    """

    def __init__(
        self,
        episodes: Path,
        scenes: Path,
        embodiment: Embodiment | None = None,
        *,
        ground_truth: Path | None = None,
        languages: Sequence[str] = (),
        limit: int | None = None,
        questions: bool = True,
        render_gpu: int = ANY_DEVICE,
    ) -> None:
        if limit is not None and limit < 1:
            raise ValueError(f"the number of episodes must be at least 1, not {limit}")
        self.routes = dict(itertools.islice(in_languages(read_routes(episodes), languages).items(), limit))
        self.benchmark, self.split = next(iter(self.routes.values())).benchmark, split_name(episodes)
        self.embodiment = embodiment or BODIES[self.benchmark]
        if differences := self.embodiment.differences(BODIES[self.benchmark].with_frames_of(self.embodiment)):
            raise ValueError(f"{episodes} is for the {self.benchmark} body, and this is another: {differences}")
        self.has_goals = all(route.goal for route in self.routes.values())
        ground_truth = ground_truth or ground_truth_beside(episodes)
        experts = read_expert_paths(ground_truth, self.routes) if self.has_goals else {}
        self._experts = {name: (np.array(expert.locations), len(expert.actions)) for name, expert in experts.items()}
        self._scenes, self._labels, self._gpu = scenes, questions and self.has_goals, render_gpu
        by_scene = defaultdict(list)
        for name, route in self.routes.items():
            by_scene[route.scene_file(scenes)].append(name)
        require_scenes(by_scene, labels=self._labels)
        self.groups = list(by_scene.values())
        self.settings = {"world": "habitat-sim", "benchmark": self.benchmark, "routes": self._digest()}
        self._simulator: HabitatSimulator | None = None

    def open(self, task_id: str) -> tuple[HabitatSimulator, Task]:
        route = self.routes[task_id]
        path, instruction = route.scene_file(self._scenes), route.instruction.instruction_text.strip()
        if self._simulator is None or self._simulator.path != path:
            self._simulator = HabitatSimulator(path, self.embodiment, labels=self._labels, gpu=self._gpu)
        simulator = self._simulator
        if not self.has_goals:
            return simulator, Task(task_id, instruction, route.start)
        reference, locations = _points(self._reference(task_id)), _points(self._experts[task_id][0])
        entered = (room for room in map(simulator.region_at, dict.fromkeys(reference)) if room >= 0)
        rooms = tuple(room for room, _ in itertools.groupby(entered))
        landmarks = find_landmarks(simulator.scene, rooms, instruction)
        # The route's points are where a tripod stood, and this body may not get to each.
        passed = (route.reference_path or ())[1:-1]
        waypoints = tuple(point for point in passed if simulator.distance(route.start_position, point) < math.inf)
        along = reference, rooms, landmarks, waypoints, locations
        return simulator, Task(task_id, instruction, route.start, route.goal, *along)

    def _reference(self, task_id: str) -> np.ndarray:
        """The expert's locations, repeated up to its number of steps so that questions fall all along a walk."""
        locations, actions = self._experts[task_id]
        steps = max(actions, len(locations))
        return locations[np.arange(steps) * len(locations) // steps]

    def _digest(self) -> str:
        digest = hashlib.sha256()
        for name, route in self.routes.items():
            digest.update(repr(route).encode() + (self._reference(name).tobytes() if self.has_goals else b""))
        return f"{len(self.routes)}, {digest.hexdigest()[:16]}"


def find_landmarks(scene: Scene, rooms: Sequence[int], instruction: str) -> tuple[int, ...]:
    """The objects that an instruction must mean, in the order of the route. People's instructions come with no list.

    A room has a landmark if the instruction names just one kind of its objects, and no other room of the route holds
    that kind. A route that returns to a room has none, because "the next room" could mean two.
    """
    if len(set(rooms)) < len(rooms):
        return ()
    named: dict[int, dict[str, int]] = {room: {} for room in rooms}
    for index, thing in enumerate(scene.objects):
        if thing.region in named:
            words = "|".join(map(re.escape, (thing.category, *SYNONYMS.get(thing.category, ()))))
            if re.search(rf"\b({words})(e?s)?\b(?! room)", instruction, re.IGNORECASE):
                named[thing.region].setdefault(thing.category, index)
    rooms_with = Counter(kind for kinds in named.values() for kind in kinds)
    return tuple(
        index for kinds in named.values() for kind, index in kinds.items() if len(kinds) == rooms_with[kind] == 1
    )


def _points(array: np.ndarray) -> tuple[Point, ...]:
    return tuple((x, y, z) for x, y, z in array.tolist())

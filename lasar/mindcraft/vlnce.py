"""R2R-CE's and RxR-CE's files of episodes and of expert paths, as they are published."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import Field, FiniteFloat

from lasar.embodiment import Action, Embodiment
from lasar.mindcraft.typed_json import checked
from lasar.records import Placed, by_id, read_document
from lasar.worlds.interface import Pose

BODIES = {
    "r2r": Embodiment(),
    "rxr": Embodiment(
        turn_angle=30.0,
        can_look=True,
        can_slide=False,
        height=0.88,
        radius=0.18,
        camera_height=0.88,
        horizontal_fov=79.0,
        image_height=480,
        image_width=640,
    ),
}
WHERE_TO_GET = "R2R_VLNCE_v1-3_preprocessed.zip and RxR_VLNCE_v0.zip are at https://github.com/jacobkrantz/VLN-CE#data"
SAME_PLACE = 0.5  # metres; an expert may begin on the navmesh, a little way from where its episode says

Position = tuple[FiniteFloat, FiniteFloat, FiniteFloat]


@dataclass(frozen=True)
class Instruction:
    instruction_text: str
    instruction_id: int | None = None  # RxR only, as is the language
    language: str = "en-US"


@dataclass(frozen=True)
class Goal:
    position: Position


@dataclass(frozen=True)
class Route:
    """An episode, under the file's own names. The test split has no goals or reference path."""

    episode_id: int | str
    scene_id: str
    start_position: Position
    start_rotation: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]  # x, y, z, w
    instruction: Instruction
    goals: tuple[Goal, ...] | None = None
    reference_path: tuple[Position, ...] | None = None

    @property
    def start(self) -> Pose:
        _, y, _, w = self.start_rotation
        return Pose(self.start_position, math.remainder(2 * math.atan2(y, w), math.tau))

    @property
    def goal(self) -> Position | None:
        return self.goals[0].position if self.goals else None

    @property
    def benchmark(self) -> str:
        return "r2r" if self.instruction.instruction_id is None else "rxr"

    def scene_file(self, scenes: Path) -> Path:
        """`scenes` is the folder that holds `mp3d`, or `mp3d` itself."""
        name = self.scene_id.removeprefix("data/scene_datasets/")
        is_mp3d = scenes.name == "mp3d" and not (scenes / "mp3d").is_dir()
        return scenes / (name.removeprefix("mp3d/") if is_mp3d else name)


@dataclass(frozen=True)
class ExpertPath:
    """`locations` is the start, and the position after each step forward."""

    locations: Annotated[tuple[Position, ...], Field(min_length=1)]
    actions: tuple[Action, ...] = ()


def read_routes(path: Path) -> dict[str, Route]:
    """A split's episodes by id."""
    document = _read(path, "episodes")
    episodes = document.get("episodes") if isinstance(document, dict) else None
    if not isinstance(episodes, list) or not episodes:
        raise ValueError(f'{path} is not a VLN-CE split: it has no list of "episodes"')
    numbered = (Placed(f"{path}, episode {number}", episode) for number, episode in enumerate(episodes, start=1))
    routes = {name: checked(Route, fields, place) for name, (place, fields) in by_id(numbered, "episode_id").items()}
    if 0 < len(aimless := [name for name, route in routes.items() if not route.goal]) < len(routes):
        raise ValueError(f"in {path}, episode {aimless[0]} has no goal, though others have")
    return routes


def in_languages(routes: dict[str, Route], languages: Sequence[str]) -> dict[str, Route]:
    """A language is a whole tag such as en-IN, or its first part. None means all."""
    spoken = {route.instruction.language for route in routes.values()}
    wanted = set() if languages else spoken
    for language in languages:
        if not (tags := {tag for tag in spoken if language.lower() in (tag.lower(), tag.split("-")[0])}):
            raise ValueError(f"the split has no instruction in {language}, only in {', '.join(sorted(spoken))}")
        wanted |= tags
    return {name: route for name, route in routes.items() if route.instruction.language in wanted}


def read_expert_paths(path: Path, routes: dict[str, Route]) -> dict[str, ExpertPath]:
    """The ground truth of these episodes."""
    document = _read(path, "ground truth")
    experts = {}
    for name, route in routes.items():
        if not isinstance(document, dict) or name not in document:
            raise ValueError(f"{path} has no episode {name}: it is not the ground truth of this split")
        experts[name] = checked(ExpertPath, document[name], f"{path}, episode {name}")
        require_start(path, name, route, experts[name].locations[0])
    return experts


def require_start(path: Path, name: str, route: Route, position: Sequence[float]) -> None:
    """Splits share ids, so only where a path begins tells that the file is of this one."""
    if (gap := math.dist(position, route.start_position)) > SAME_PLACE:
        raise ValueError(
            f"in {path}, episode {name} begins {gap:.1f} m from its start: the file is of another split or version, "
            "or leaves out the starting position"
        )


def split_name(episodes: Path) -> str:
    return episodes.name.removesuffix(".gz").removesuffix(".json")


def ground_truth_beside(episodes: Path) -> Path:
    """`X_gt.json.gz` for `X.json.gz`, unless only an unzipped one is there."""
    unzipped = episodes.with_name(f"{split_name(episodes)}_gt.json")
    return unzipped if unzipped.exists() else unzipped.with_suffix(".json.gz")


def benchmark_of(embodiment: Embodiment) -> str | None:
    """The benchmark whose body this is. Frames may have any size, as a model scales them anyway."""
    return next((name for name, body in BODIES.items() if body.with_frames_of(embodiment) == embodiment), None)


def _read(path: Path, what: str) -> object:
    if not path.is_file():
        raise FileNotFoundError(f"there is no file of {what} at {path}. {WHERE_TO_GET}: unpack yours so that there is")
    return read_document(path)

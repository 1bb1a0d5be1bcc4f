"""Where tasks come from. `lasar data` and `lasar eval` know a world only through its suite."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from lasar.embodiment import Embodiment
from lasar.mindcraft.tasks import Split, Task, check_split, generate_task
from lasar.worlds import HouseSimulator, Simulator

HOUSES_PER_SEED = 1_000_000


class Suite(Protocol):
    """A split's tasks for one body. It is pickled once for each worker process, before it has opened anything."""

    @property
    def embodiment(self) -> Embodiment: ...

    @property
    def split(self) -> str: ...

    @property
    def has_goals(self) -> bool:
        """False for a benchmark's test split, which only its leaderboard can score."""

    @property
    def settings(self) -> Mapping[str, Any]:
        """JSON that names the `world` and tells these tasks from any others, so that no job mixes two suites."""

    @property
    def groups(self) -> Sequence[Sequence[str]]:
        """Every task's id, always in the same order. The tasks of one group, such as a scene's, can be open at once."""

    def open(self, task_id: str) -> tuple[Simulator, Task]:
        """The simulator works until a task of another group is opened."""


@dataclass(frozen=True)
class Houses:
    """The first `episodes` generated tasks of a split. No two seeds share a house."""

    split: Split
    embodiment: Embodiment
    episodes: int
    seed: int = 0
    has_goals = True

    def __post_init__(self) -> None:
        check_split(self.split)
        if not 1 <= self.episodes <= HOUSES_PER_SEED:
            raise ValueError(f"the number of episodes must be from 1 to {HOUSES_PER_SEED:,}, not {self.episodes}")
        if self.seed < 0:
            raise ValueError(f"the seed must not be negative, got {self.seed}")

    @property
    def settings(self) -> Mapping[str, Any]:
        """Without the number of episodes, so that a job can be resumed with more."""
        return {"world": "generated houses", "seed": self.seed}

    @property
    def groups(self) -> Sequence[Sequence[str]]:
        first = self.seed * HOUSES_PER_SEED
        return [[f"{self.split}-{index}" for index in range(first, first + self.episodes)]]

    def index_of(self, task_id: str) -> int:
        return int(task_id.removeprefix(f"{self.split}-"))

    def open(self, task_id: str) -> tuple[HouseSimulator, Task]:
        return generate_task(self.split, self.index_of(task_id), self.embodiment)

"""What evaluation drives: one agent, or a batch of streams."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch

from lasar.embodiment import Action, Embodiment
from lasar.model import NO_ACTION
from lasar.model.stream import Asked, Stream


class Navigator(Protocol):
    """The part of `lasar.Agent` that evaluation uses. Anything with these members can be scored."""

    @property
    def embodiment(self) -> Embodiment: ...

    def reset(self, instruction: str) -> None: ...

    def step(self, rgb: np.ndarray, previous_action: Action | None) -> Action: ...

    def ask(self, question: str, options: Sequence[str] | None) -> str: ...


class OneAgent:
    """A navigator as a batch of one."""

    size = 1

    def __init__(self, agent: Navigator) -> None:
        self.agent, self.embodiment = agent, agent.embodiment
        self._answers: list[str] = []

    def reset(self, row: int, instruction: str) -> None:
        self.agent.reset(instruction)

    def step(self, frames: np.ndarray, previous_actions: list[Action | None]) -> list[Action]:
        return [self.agent.step(frames[0], previous_actions[0])]

    def ask_later(self, row: int, questions: Sequence[Asked]) -> None:
        self._answers += [self.agent.ask(*asked) for asked in questions]

    def answers(self, row: int) -> list[str]:
        answers, self._answers = self._answers, []
        return answers

    def cognitive_maps(self) -> np.ndarray | None:
        latest = getattr(self.agent, "cognitive_map", None)
        return None if latest is None else _to_numpy(latest[None])


class StreamBatch:
    """The rows of a stream, each taking its most likely action."""

    def __init__(self, stream: Stream) -> None:
        self.stream, self.size, self.embodiment = stream, stream.size, stream.model.config.embodiment
        self.reset, self.ask_later, self.answers = stream.reset, stream.ask_later, stream.answers

    def step(self, frames: np.ndarray, previous_actions: list[Action | None]) -> list[Action]:
        done = [NO_ACTION if action is None else action for action in previous_actions]
        return list(map(Action, self.stream.step(torch.from_numpy(frames), done).argmax(1).tolist()))

    def cognitive_maps(self) -> np.ndarray:
        return _to_numpy(self.stream.cognitive_maps)


def _to_numpy(maps: torch.Tensor) -> np.ndarray:
    return maps.detach().to("cpu", torch.float32, copy=True).numpy()

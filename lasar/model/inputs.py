"""What the model trains on. Nothing here comes from a simulator except through a label."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

NO_ACTION = -1


class Features(NamedTuple):
    """The frozen encoders' view of some frames, as `Lasar.encode` returns it, in any float dtype."""

    semantic: Tensor  # [frames, tokens, semantic width]
    geometric: Tensor  # [frames, tokens, geometric width]


@dataclass(frozen=True)
class Question:
    """A question asked on seeing frame `step`, before acting on it.

    With `options` it is multiple choice, and `answer` is one of them. The last three fields are ST-CRL's labels. They
    choose contrastive pairs and never reach the network; a question without a `key` takes no part in ST-CRL.
    """

    step: int
    text: str
    answer: str
    options: Sequence[str] | None = None
    key: str | None = None  # type and arguments, without phrasing or answer: equal keys are equivalent queries
    template: str = ""
    region: str = ""  # unique across scenes, such as "house-12/room-3"

    def __post_init__(self) -> None:
        if self.options and self.answer not in self.options:
            raise ValueError(f"the answer {self.answer!r} is not among the options {self.options!r}")


@dataclass(frozen=True)
class Episode:
    """T frames, what was done after each, and what should have been.

    `actions` and `targets` are `Action` ids; they differ where DAgger lets the agent stray. `NO_ACTION` in `actions`
    marks a frame that no action followed, as in a video. In `targets` it leaves that decision out, cost included.
    """

    features: Features
    actions: Tensor  # int64 [T]
    targets: Tensor  # int64 [T]
    instruction: str | None = None
    questions: Sequence[Question] = ()

    def __post_init__(self) -> None:
        if len(self) == 0:
            raise ValueError("an episode needs at least one frame")
        lengths = {"geometric features": self.features.geometric, "actions": self.actions, "targets": self.targets}
        for name, values in lengths.items():
            if len(values) != len(self):
                raise ValueError(f"an episode of {len(self)} frames has {len(values)} {name}")
        for question in self.questions:
            if not 0 <= question.step < len(self):
                raise ValueError(f"{question.text!r} is asked at step {question.step} of {len(self)} frames")

    def __len__(self) -> int:
        return len(self.features.semantic)

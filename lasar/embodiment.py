"""The agent's body: what it can do and what it sees, in VLN-CE's conventions."""

import math
from dataclasses import asdict, dataclass, fields, replace
from enum import IntEnum
from numbers import Integral, Real

# What a value must stay under. A pinhole camera sees less than half of what is around it.
_LIMITS = {"turn_angle": 180, "horizontal_fov": 180, "image_height": 2**14, "image_width": 2**14}


class Action(IntEnum):
    """VLN-CE's action ids."""

    STOP = 0
    FORWARD = 1
    LEFT = 2
    RIGHT = 3
    LOOK_UP = 4
    LOOK_DOWN = 5


@dataclass(frozen=True)
class Embodiment:
    """A body and its camera, in metres, degrees and pixels. The defaults are R2R-CE's."""

    step_length: float = 0.25
    turn_angle: float = 15.0
    can_look: bool = False
    can_slide: bool = True
    height: float = 1.5
    radius: float = 0.1
    camera_height: float = 1.25
    horizontal_fov: float = 90.0
    image_height: int = 224
    image_width: int = 224

    def __post_init__(self) -> None:
        for field in fields(self):
            value, limit = getattr(self, field.name), _LIMITS.get(field.name, math.inf)
            if field.type is bool:
                if not isinstance(value, bool):
                    raise ValueError(f"{field.name} must be true or false, got {value!r}")
                continue
            kind, noun = (Integral, "whole number") if field.type is int else (Real, "number")
            if isinstance(value, bool) or not isinstance(value, kind) or not 0 < float(value) < limit:
                bound = f" below {limit}" if field.name in _LIMITS else ""
                raise ValueError(f"{field.name} must be a positive {noun}{bound}, got {value!r}")

    @property
    def actions(self) -> tuple[Action, ...]:
        return tuple(action for action in Action if self.can_look or action < Action.LOOK_UP)

    def with_frames_of(self, other: "Embodiment") -> "Embodiment":
        """This body, with frames of the other's size."""
        return replace(self, image_height=other.image_height, image_width=other.image_width)

    def differences(self, other: "Embodiment") -> str:
        """In words, for an error. Empty if there are none."""
        ours, theirs = asdict(self), asdict(other)
        return "; ".join(f"its {key} is {ours[key]}, not {theirs[key]}" for key in ours if ours[key] != theirs[key])

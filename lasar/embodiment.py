"""The agent's body: what it can do and what it sees, in VLN-CE's conventions."""

from dataclasses import dataclass
from enum import IntEnum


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

    @property
    def actions(self) -> tuple[Action, ...]:
        return tuple(action for action in Action if self.can_look or action < Action.LOOK_UP)

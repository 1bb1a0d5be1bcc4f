"""LASAR as a robot or a simulator sees it: frames in, actions and answers out."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from lasar.devices import choose_device
from lasar.embodiment import Action, Embodiment
from lasar.frames import to_rgb
from lasar.model import NO_ACTION, Lasar, Stream, load_model
from lasar.model.config import Quantization
from lasar.model.text import listed

Frame = np.ndarray | Tensor | Image.Image


class UnknownWordWarning(UserWarning):
    """A text has words that are outside the vocabulary of a `tiny` model."""


class Agent:
    """Follows an instruction a frame at a time, and answers questions about what it has seen.

    >>> agent = Agent.from_pretrained("checkpoint")
    >>> agent.reset("Go through the kitchen and stop at the sofa.")
    >>> while (action := agent.step(robot.camera())) != Action.STOP:
    ...     robot.do(action)
    >>> agent.ask("What colour was the sofa?")
    """

    def __init__(self, model: Lasar) -> None:
        self._stream = Stream(model)
        self._last_action: int = NO_ACTION
        self._has_frame = False
        self._unknown_words: set[str] = set()

    @classmethod
    def from_pretrained(
        cls, path: str | Path, device: torch.device | str | None = None, quantization: Quantization | None = None
    ) -> "Agent":
        """Load a checkpoint folder, by default on the GPU if there is one. `quantization` is "int8" or "nf4"."""
        device = choose_device(None) if device is None else device
        return cls(load_model(path, device=device, quantization=quantization))

    @property
    def embodiment(self) -> Embodiment:
        """The body and camera that the checkpoint was trained for."""
        return self._stream.model.config.embodiment

    @property
    def cognitive_map(self) -> Tensor | None:
        """m_t at the latest frame, or None before the first."""
        return self._stream.cognitive_maps[0].clone() if self._has_frame else None

    def reset(self, instruction: str | None = None) -> None:
        """Forget everything and start an episode."""
        self._stream.reset(0, instruction)
        self._last_action, self._has_frame = NO_ACTION, False
        self._warn_of_unknown_words(instruction or "")

    def step(self, rgb: Frame, previous_action: Action | int | None = None) -> Action:
        """Choose an action for a frame of any size: a PIL image, or RGB, RGBA or grey pixels with the channels last.

        The agent assumes that its last action was carried out, unless `previous_action` says what was done instead.
        """
        done = self._last_action if previous_action is None else Action(previous_action)
        action = Action(int(self._stream.step(self._to_camera(rgb), [done]).argmax()))
        self._last_action, self._has_frame = action, True
        return action

    def observe(self, rgb: Frame) -> None:
        """Take in a frame without choosing an action, as when watching a video."""
        self._stream.observe(self._to_camera(rgb), [self._last_action])
        self._last_action, self._has_frame = NO_ACTION, True

    def ask(self, question: str, options: Sequence[str] | None = None) -> str:
        """Answer at the latest frame, with one of `options` if there are any.

        The answer does not depend on the action chosen for that frame, and asking changes nothing that follows.
        """
        choices = listed(options)
        answer = self._stream.ask(0, question, choices or None)
        self._warn_of_unknown_words(" ".join([question, *choices]))
        return answer

    def _warn_of_unknown_words(self, text: str) -> None:
        """Once for each word. The result may still be right, as when the word is "please"."""
        words = dict.fromkeys(self._stream.model.text.unknown_words(text))
        if new := [word for word in words if word not in self._unknown_words]:
            self._unknown_words.update(new)
            message = f"this checkpoint does not know {', '.join(map(repr, new))}: all unknown words read alike"
            warnings.warn(message, UnknownWordWarning, stacklevel=3)

    def _to_camera(self, rgb: Frame) -> Tensor:
        """A batch of one frame at the size that the model was trained on."""
        if isinstance(rgb, Tensor):
            rgb = (rgb.float() if rgb.is_floating_point() else rgb).numpy(force=True)
        frames = torch.from_numpy(to_rgb(rgb).copy())[None]
        size = (self.embodiment.image_height, self.embodiment.image_width)
        if frames.shape[1:3] == size:
            return frames
        # Pillow's bicubic to within a level, and several times faster.
        return F.interpolate(frames.permute(0, 3, 1, 2), size, mode="bicubic", antialias=True).permute(0, 2, 3, 1)

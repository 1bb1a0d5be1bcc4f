"""LASAR as a robot or a simulator sees it: frames in, actions and answers out."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from lasar.embodiment import Action, Embodiment
from lasar.model import NO_ACTION, Lasar, Stream, load_model
from lasar.model.config import Quantization

Frame = np.ndarray | Tensor | Image.Image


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

    @classmethod
    def from_pretrained(
        cls, path: str | Path, device: torch.device | str | None = None, quantization: Quantization | None = None
    ) -> "Agent":
        """Load a checkpoint folder, by default on the GPU if there is one. `quantization` is "int8" or "nf4"."""
        if device is None:
            device = "cuda" if torch.cuda.is_available() else "cpu"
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

    def step(self, rgb: Frame, previous_action: Action | int | None = None) -> Action:
        """Choose an action for a frame: uint8 [H,W,3] of any size, or a PIL image.

        The agent assumes that its last action was carried out, unless `previous_action` says what was done instead.
        `lasar.model.NO_ACTION` says that nobody knows, as between the frames of a recording.
        """
        done = self._last_action if previous_action is None else previous_action
        logits = self._stream.step(self._to_camera(rgb), [NO_ACTION if done == NO_ACTION else Action(done)])
        action = Action(int(logits.argmax()))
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
        return self._stream.ask(0, question, options)

    def _to_camera(self, rgb: Frame) -> Tensor:
        """A batch of one frame at the size that the model was trained on."""
        if isinstance(rgb, Image.Image):
            if rgb.mode.startswith(("I", "F")):  # Pillow would clip them to white or black
                raise ValueError(f"a PIL image must have 8 bits a channel, got mode {rgb.mode}")
            rgb = ImageOps.exif_transpose(rgb).convert("RGB")
        frame = rgb.cpu() if isinstance(rgb, Tensor) else np.asarray(rgb)
        if frame.dtype not in (torch.uint8, np.uint8) or frame.shape[2:] != (3,) or 0 in frame.shape:
            raise ValueError(f"rgb must be uint8 [H,W,3] or a PIL image, got {frame.dtype} {list(frame.shape)}")
        pixels = np.asarray(frame)
        height, width = self.embodiment.image_height, self.embodiment.image_width
        if pixels.shape[:2] != (height, width):
            pixels = np.asarray(Image.fromarray(pixels).resize((width, height), Image.Resampling.BICUBIC))
        return torch.from_numpy(pixels.copy())[None]

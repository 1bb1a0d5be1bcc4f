"""The LASAR model: its configuration, training pass, objective, streaming and checkpoints."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lasar.model.config import EncoderConfig, LossConfig, ModelConfig, Preprocessing, ReasonerConfig
from lasar.model.manifest import load_config
from lasar.model.presets import PAPER, SLIM
from lasar.model.tiny import tiny

if TYPE_CHECKING:
    from lasar.model.checkpoint import load_model, save_model
    from lasar.model.inputs import NO_ACTION, Episode, Features, Question
    from lasar.model.network import Lasar, Outputs
    from lasar.model.objective import Losses, Objective
    from lasar.model.stream import Stream

__all__ = [
    "NO_ACTION",
    "PAPER",
    "SLIM",
    "EncoderConfig",
    "Episode",
    "Features",
    "Lasar",
    "LossConfig",
    "Losses",
    "ModelConfig",
    "Objective",
    "Outputs",
    "Preprocessing",
    "Question",
    "ReasonerConfig",
    "Stream",
    "load_config",
    "load_model",
    "save_model",
    "tiny",
]


def __getattr__(name: str) -> Any:
    # Imported on first use: torch and Transformers take seconds to load, and checking a config needs neither.
    if name in __all__:
        for part in ("inputs", "network", "checkpoint", "objective", "stream"):
            if hasattr(module := import_module(f"{__name__}.{part}"), name):
                return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

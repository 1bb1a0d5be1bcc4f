"""The LASAR model: its configuration, training pass, objective, streaming and checkpoints."""

from lasar.model.checkpoint import load_config, load_model, save_model
from lasar.model.config import EncoderConfig, LossConfig, ModelConfig, Preprocessing, ReasonerConfig
from lasar.model.inputs import NO_ACTION, Episode, Features, Question
from lasar.model.network import Lasar, Outputs
from lasar.model.objective import Losses, Objective
from lasar.model.presets import PAPER, SLIM
from lasar.model.stream import Stream
from lasar.model.tiny import tiny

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

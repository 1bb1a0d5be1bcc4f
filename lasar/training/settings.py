"""The settings of `lasar train`: a preset's, then a TOML file's, then those of the command line."""

import ast
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import reduce
from pathlib import Path
from typing import Any, Literal

from lasar.model.config import parse
from lasar.training.recipe import Budget
from lasar.training.samples import Draws

# What each preset changes of the defaults.
PRESETS: dict[str, dict[str, Any]] = {
    "tiny": {
        "optimizer": "muon",
        "learning_rate": Budget.learning_rate,
        "batch_size": Budget.batch_size,
        "gradient_checkpointing": False,
    },
    "slim": {},
    "paper": {},
}
_POSITIVE = ("epochs", "batch_size", "accumulation", "learning_rate", "teaching_steps", "save_every", "log_every")


@dataclass(frozen=True)
class TrainConfig:
    """docs/training.md describes each."""

    start: str = "slim"  # a preset, or the folder of a checkpoint
    model: dict[str, Any] = field(default_factory=dict)  # changes to its `ModelConfig`
    quantization: Literal["none", "int8", "nf4"] = "none"
    teaching_steps: int = Budget.encoder_steps  # of `tiny`'s encoders

    seed: int = 0
    epochs: int = 2
    steps: int = 0  # if above 0, in place of `epochs`
    batch_size: int = 2  # episodes a process a pass
    accumulation: int = 1  # passes an update
    optimizer: Literal["adamw", "muon"] = "adamw"
    learning_rate: float = 1e-4
    weight_decay: float = 0.01
    draws: Draws = field(default_factory=Draws)
    allow_held_out: bool = False

    fsdp: bool = False
    gradient_checkpointing: bool = True
    cache_features: bool = True
    cache_folder: str | None = None
    save_every: int = 200
    keep_every: int = 0
    log_every: int = 10

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name in _POSITIVE and value <= 0:
                raise ValueError(f"{name} must be above 0, got {value}")
            if isinstance(value, int | float) and value < 0:
                raise ValueError(f"{name} must be 0 or more, got {value}")
        if self.learning_rate > 1:
            raise ValueError(f"learning_rate must be at most 1, got {self.learning_rate}")
        if self.fsdp and self.optimizer == "muon":
            raise ValueError("Muon needs whole matrices, and fsdp shards them: set optimizer=adamw")


def read_config(file: Path | None = None, overrides: Iterable[str] = ()) -> TrainConfig:
    """`overrides` read `key=value`, as in `model.reasoner.lora_rank=16`. Later ones win."""
    given = reduce(merged, map(_override, overrides), _read_toml(file) if file else {})
    preset = PRESETS.get(str(given.get("start", TrainConfig.start)), {})
    return parse(TrainConfig, preset | given, "config")


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`base` with `changes`, table by table."""
    nested = {key for key, value in changes.items() if isinstance(value, dict) and isinstance(base.get(key), dict)}
    return {**base, **changes, **{key: merged(base[key], changes[key]) for key in nested}}


def _read_toml(file: Path) -> dict[str, Any]:
    try:
        values = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"{file} is not valid TOML in UTF-8: {error}") from None
    if not values:
        raise ValueError(f"{file} holds no settings")
    return values


def _override(text: str) -> dict[str, Any]:
    key, equals, written = (part.strip() for part in text.partition("="))
    if not (key and equals and written):
        raise ValueError(f"an override reads KEY=VALUE, got {text!r}")
    value: Any
    try:
        value = ast.literal_eval(written.title() if written in ("true", "false") else written)
    except (SyntaxError, TypeError, ValueError):
        value = written  # a name or a path needs no quotes
    for name in reversed(key.split(".")):
        value = {name: value}
    return value

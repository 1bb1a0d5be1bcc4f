"""The settings of `lasar train`: a preset's, then a TOML file's, then those of the command line."""

import ast
import os
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import reduce
from pathlib import Path
from typing import Any, Literal

from lasar.embodiment import Embodiment
from lasar.model import PAPER, SLIM, ModelConfig, load_config, tiny
from lasar.model.config import parse
from lasar.training.budget import Budget

# What each preset changes of the defaults.
PRESETS: dict[str, dict[str, Any]] = {
    "tiny": {
        "epochs": 8,  # after 2 epochs of 1,000 episodes, it answers hardly better than a blind rule
        "optimizer": "muon",
        "learning_rate": Budget.learning_rate,
        "batch_size": Budget.batch_size,
        "gradient_checkpointing": False,
    },
    "slim": {},
    "paper": {},
}
PRETRAINED = {"slim": SLIM, "paper": PAPER}
PARTS = ("semantic", "geometric", "reasoner")
_POSITIVE = ("epochs", "batch_size", "accumulation", "learning_rate", "teaching_steps", "save_every", "log_every")


@dataclass(frozen=True)
class Draws:
    """What one visit to an episode trains on."""

    decision_share: float = 0.5  # Neighbouring decisions teach much the same, so half buy more episodes a second.
    questions: int = 5  # at most
    video_share: float = 0.04  # of visits, with no instruction or actions, for `Agent.observe`
    multiple_choice_share: float = 0.15  # of questions

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name.endswith("_share") and not 0 <= value <= 1:
                raise ValueError(f"{name} must be from 0 to 1, got {value}")
        if self.questions < 0:
            raise ValueError(f"questions must be 0 or more, got {self.questions}")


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
            if isinstance(value, int) and value >= 2**64:
                raise ValueError(f"{name} must fit in 64 bits, got {value}")
        if self.learning_rate > 1:
            raise ValueError(f"learning_rate must be at most 1, got {self.learning_rate}")
        if self.fsdp and self.optimizer == "muon":
            raise ValueError("Muon needs whole matrices, and fsdp shards them: set optimizer=adamw")
        if self.fsdp and self.quantization != "none":
            raise ValueError("a quantized reasoner cannot be sharded: set fsdp=false")


def read_config(file: Path | None = None, overrides: Iterable[str] = ()) -> TrainConfig:
    """`overrides` read `key=value`, as in `model.reasoner.lora_rank=16`. Later ones win."""
    given = reduce(merged, map(_override, overrides), _read_toml(file) if file else {})
    preset = PRESETS.get(str(given.get("start", TrainConfig.start)), {})
    try:
        config = parse(TrainConfig, preset | given, "config")
    except ValueError as error:  # name the key as it is typed
        raise ValueError(str(error).replace("config.", "", 1)) from None
    return replace(config, start=os.path.expanduser(config.start))  # noqa: PTH111 (Path's would make "./tiny" a preset)


def model_config(config: TrainConfig, embodiment: Embodiment) -> ModelConfig:
    """Reads no weights, so a mistake in `config.model` shows at once. `tiny` has no vocabulary until it is taught."""
    if "embodiment" in config.model:
        raise ValueError("model.embodiment cannot be set: the model takes that of its episodes")
    if config.start in PRETRAINED:
        base, fixed = PRETRAINED[config.start], set()
    elif config.start == "tiny":
        base, fixed = tiny((), embodiment), {"name", "kind"}
    elif Path(config.start).exists():
        base, fixed = load_config(config.start), {"name", "kind", "architecture", "vocabulary"}
    else:
        raise FileNotFoundError(f"{config.start} is neither a checkpoint nor one of the presets {', '.join(PRESETS)}")

    values = asdict(replace(base, embodiment=embodiment))
    for part in PARTS:
        if isinstance(changes := config.model.get(part), dict):
            if refused := fixed & changes.keys():
                raise ValueError(f"model.{part}.{min(refused)} can be set only for the presets slim and paper")
            if "architecture" in changes:
                values[part]["name"] = None
    shape = parse(ModelConfig, merged(values, config.model), "model")
    for name, value in vars(shape.loss).items():
        if min(value if isinstance(value, tuple) else [value]) < 0 or (name == "temperature" and value == 0):
            raise ValueError(f"model.loss.{name} cannot be {value}")
    if config.quantization != "none" and not shape.reasoner.lora_rank:
        raise ValueError("a quantized reasoner trains only through adapters: set model.reasoner.lora_rank")
    return shape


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
        value = ast.literal_eval(written.title() if written.lower() in ("true", "false") else written)
    except (SyntaxError, TypeError, ValueError):
        value = written  # a name or a path needs no quotes
    if key in ("start", "cache_folder") and not isinstance(value, str):  # a folder such as 2024
        value = written
    for name in reversed(key.split(".")):
        value = {name: value}
    return value

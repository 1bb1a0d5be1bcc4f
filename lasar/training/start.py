"""The model that a run starts from: a preset or a checkpoint, with the user's changes and the stores' embodiment."""

import hashlib
import math
from dataclasses import asdict, replace
from pathlib import Path

import torch

from lasar.mindcraft import vocabulary_texts
from lasar.model import PAPER, SLIM, Lasar, ModelConfig, load_config, save_model, tiny
from lasar.model.checkpoint import WEIGHTS, adapt_model
from lasar.model.config import parse
from lasar.model.text import Text, word_tokenizer
from lasar.training.corpus import Corpus
from lasar.training.head_start import give_head_start
from lasar.training.recipe import Budget, Journal, teach
from lasar.training.settings import PRESETS, TrainConfig, merged

PRETRAINED = {"slim": SLIM, "paper": PAPER}
PARTS = ("semantic", "geometric", "reasoner")


def model_config(config: TrainConfig, corpus: Corpus) -> ModelConfig:
    """Reads no weights, so a mistake in `config.model` shows at once."""
    if "embodiment" in config.model:
        raise ValueError("model.embodiment cannot be set: the model takes that of its episodes")
    if config.start in PRETRAINED:
        base, fixed = PRETRAINED[config.start], set()
    elif config.start == "tiny":
        base, fixed = tiny(sorted({*vocabulary_texts(), *corpus.texts()}), corpus.embodiment), {"name", "kind"}
    elif Path(config.start).exists():
        base, fixed = load_config(config.start), {"name", "kind", "architecture", "vocabulary"}
    else:
        raise FileNotFoundError(f"{config.start} is neither a checkpoint nor one of the presets {', '.join(PRESETS)}")

    values = asdict(replace(base, embodiment=corpus.embodiment))
    for part in PARTS:
        if isinstance(changes := config.model.get(part), dict):
            if refused := fixed & changes.keys():
                raise ValueError(f"model.{part}.{min(refused)} can be set only for the presets slim and paper")
            if "architecture" in changes:
                values[part]["name"] = None
    shape = parse(ModelConfig, merged(values, config.model), "config.model")
    for name, value in vars(shape.loss).items():
        if min(value if isinstance(value, tuple) else [value]) < 0 or (name == "temperature" and value == 0):
            raise ValueError(f"model.loss.{name} cannot be {value}")
    return shape


def checkpoint_digest(path: Path) -> str:
    with (path / WEIGHTS).open("rb") as weights:
        return f"checkpoint {hashlib.file_digest(weights, 'sha256').hexdigest()[:12]}"


def build_model(config: TrainConfig, shape: ModelConfig, device: torch.device, checkpoint: Path | None) -> Lasar:
    """The same weights in every process and at every start: new ones, or else those of `checkpoint`."""
    torch.manual_seed(config.seed)
    quantization = None if config.quantization == "none" else config.quantization
    if checkpoint is None:
        return Lasar(shape, device=device, quantization=quantization)
    saved = load_config(checkpoint)
    reasoner = replace(saved.reasoner, lora_rank=shape.reasoner.lora_rank)
    return adapt_model(checkpoint, replace(shape, reasoner=reasoner), device=device, quantization=quantization)


def tiny_text(shape: ModelConfig) -> Text:
    """How `tiny` will read text, with no model built."""
    return Text(word_tokenizer(shape.reasoner.vocabulary), shape)


def teach_tiny(config: TrainConfig, shape: ModelConfig, device: torch.device, out: Path) -> None:
    """`tiny` has no pretraining. As in the demo, its encoders learn from generated houses before they are frozen."""
    torch.manual_seed(config.seed)
    model = Lasar(replace(shape, reasoner=replace(shape.reasoner, lora_rank=0), dtype="float32"), device=device)
    houses = range(math.ceil(config.teaching_steps * Budget.picture_houses / Budget.encoder_steps))
    give_head_start(model, teach(model, houses, config.teaching_steps, Journal()))
    save_model(model, out)

"""The model that a run starts from: a preset or a checkpoint, with the user's changes and the stores' embodiment."""

import hashlib
import math
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import torch
from transformers import AutoConfig

from lasar.mindcraft import vocabulary_texts
from lasar.model import Lasar, ModelConfig, load_config, save_model
from lasar.model.checkpoint import adapt_model
from lasar.model.manifest import WEIGHTS
from lasar.model.text import Text, word_tokenizer
from lasar.model.tiny import GEOMETRIC, SEMANTIC
from lasar.training.budget import Budget
from lasar.training.display import Display
from lasar.training.head_start import give_head_start
from lasar.training.recipe import teach, usable_cores
from lasar.training.settings import TrainConfig

MAX_PICTURE_HOUSES = 3000  # their pictures take 1 GB


def start_digest(path: Path) -> str:
    """As run.json records it. The other weights need none here: a snapshot holds either them or their digest."""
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
    """Counts tokens as `tiny` will, before it has a vocabulary: a word is one, whether or not it is known."""
    return Text(word_tokenizer(()), shape)


def teach_tiny(config: TrainConfig, shape: ModelConfig, texts: set[str], device: torch.device, out: Path) -> None:
    """`tiny` has no pretraining. As in the demo, its encoders learn from generated houses before they are frozen.

    It will know the words of `texts`, and those of generated houses.
    """
    _check_teachable(shape)
    vocabulary = shape.reasoner.vocabulary or tuple(sorted({*vocabulary_texts(), *texts}))
    reasoner = replace(shape.reasoner, vocabulary=vocabulary, lora_rank=0)
    torch.manual_seed(config.seed)
    model = Lasar(replace(shape, reasoner=reasoner, dtype="float32"), device=device)
    houses = min(math.ceil(config.teaching_steps * Budget.picture_houses / Budget.encoder_steps), MAX_PICTURE_HOUSES)
    with closing(Display()) as display:
        give_head_start(model, teach(model, range(houses), config.teaching_steps, display, usable_cores()))
    save_model(model, out)


def _check_teachable(shape: ModelConfig) -> None:
    """What teaching and the head start assume of a user's changes to `tiny`."""
    if shape.feature_grid[0] != 1:
        raise ValueError(f"tiny learns from vertical strips, so model.feature_grid has 1 row, not {shape.feature_grid}")
    lm = shape.reasoner.architecture or {}
    known = {"semantic": SEMANTIC, "geometric": GEOMETRIC, "reasoner": AutoConfig.for_model(lm["model_type"]).to_dict()}
    for part, keys in known.items():
        if unknown := getattr(shape, part).architecture.keys() - keys:  # Transformers would ignore it
            raise ValueError(f"unknown key model.{part}.architecture.{min(unknown)}")
    width, heads, shared = (lm[key] for key in ("hidden_size", "num_attention_heads", "num_key_value_heads"))
    if not (type(width) is type(heads) is int and 0 < heads == shared and width > 0 and width % (2 * heads) == 0):
        raise ValueError(
            "tiny needs num_key_value_heads equal to num_attention_heads, and a hidden_size that twice their number "
            f"divides: got {shared!r}, {heads!r} and {width!r}"
        )

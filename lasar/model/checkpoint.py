"""Writing and reading checkpoints: folders of JSON and safetensors that load offline and run no code.

Transformers renames its modules from one release to the next, so its models are left for it to write and read.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path

import torch
from huggingface_hub.errors import StrictDataclassError
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers.initialization import no_init_weights

from lasar.model.config import ModelConfig, Quantization, ReasonerConfig
from lasar.model.drafts import new_folder
from lasar.model.manifest import CONFIG, FORMAT_VERSION, REASONER, WEIGHTS, encoder_folders, load_config
from lasar.model.network import Lasar
from lasar.model.pretrained import quietly
from lasar.model.reasoner import is_adapter


def save_model(model: Lasar, path: str | Path) -> None:
    """Write a checkpoint to a new or empty folder. It appears whole or not at all, and never replaces anything."""
    if not isinstance(model, Lasar):
        raise TypeError(f"model must be a Lasar, got {type(model).__name__}")
    config = replace(
        model.config,
        semantic=model.semantic.config,
        geometric=model.geometric.config,
        reasoner=ReasonerConfig(REASONER, lora_rank=model.config.reasoner.lora_rank),
    )
    with new_folder(Path(path).expanduser()) as draft, quietly():
        model.reasoner.save_base(draft / REASONER)
        for name in encoder_folders(config):
            encoder = getattr(model, name)
            encoder.backbone.model.save_pretrained(draft / name)
            config = replace(config, **{name: replace(encoder.config, name=name, architecture=None)})
        save_file({key: value.contiguous() for key, value in _own_weights(model).items()}, draft / WEIGHTS)
        description = {"format_version": FORMAT_VERSION, "config": asdict(config)}
        (draft / CONFIG).write_text(json.dumps(description, indent=2) + "\n", encoding="utf-8")


@torch.inference_mode(False)  # weights made in that mode could not be trained or cached outside it
def load_model(
    path: str | Path,
    *,
    device: torch.device | str = "cpu",
    quantization: Quantization | None = None,
    trainable: bool = False,
) -> Lasar:
    """Read a checkpoint, for inference unless `trainable`. One saved from a quantized model loads quantized."""
    config = load_config(path := Path(path).expanduser())
    with _building(path), no_init_weights():
        model = Lasar(config, device=device, quantization=quantization, trainable=trainable)
    _set_weights(model, load_file(Path(path, WEIGHTS)), f"the weights in {path} do not fit its {CONFIG}")
    return model if trainable else model.prepare_for_inference()


def adapt_model(
    path: str | Path,
    config: ModelConfig,
    *,
    device: torch.device | str = "cpu",
    quantization: Quantization | None = None,
) -> Lasar:
    """A checkpoint's weights, to train on, under a changed copy of its `load_config`.

    Adapters and actions that the checkpoint lacks start afresh. Any other change of shape is refused.
    """
    with _building(path):
        model = Lasar(config, device=device, quantization=quantization)
    weights = load_file(Path(path, WEIGHTS))
    for key, fresh in _own_weights(model).items():
        if is_adapter(key) and key not in weights:
            weights[key] = fresh
        elif key.startswith("action_head.") and key in weights:  # looking up and down come last
            weights[key] = torch.cat([weights[key], fresh.cpu()[len(weights[key]) :]])[: len(fresh)]
    _set_weights(model, weights, f"the weights in {path} do not fit the changed model")
    return model


@contextmanager
def _building(path: str | Path) -> Iterator[None]:
    """Only the code that builds a part knows which settings are valid for it."""
    try:
        yield
    except (TypeError, KeyError, StrictDataclassError) as error:
        raise ValueError(f"the checkpoint {path} has a wrong setting: {' '.join(str(error).split())}") from error


def _set_weights(model: Lasar, weights: dict[str, Tensor], complaint: str) -> None:
    expected = _own_weights(model)
    for key in sorted(expected.keys() | weights.keys()):
        if key not in weights or key not in expected or weights[key].shape != expected[key].shape:
            raise ValueError(f"{complaint}, starting with {key}")
    # Not `load_state_dict` on the whole: quantized layers refuse a state that leaves them out.
    for name, part in model.named_children():
        own = {key.removeprefix(f"{name}."): value for key, value in weights.items() if key.startswith(f"{name}.")}
        if part is model.reasoner:
            for key, value in own.items():
                part.get_parameter(key).detach().copy_(value)
        elif own:
            part.load_state_dict(own)


def _own_weights(model: Lasar) -> dict[str, Tensor]:
    elsewhere = (REASONER, *encoder_folders(model.config))
    weights = model.state_dict()
    return {key: value for key, value in weights.items() if key.split(".")[0] not in elsewhere or is_adapter(key)}

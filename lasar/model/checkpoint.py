"""Checkpoints: a folder of JSON and safetensors that loads offline and runs no code.

lasar.json           the format's version and the `ModelConfig`
lasar.safetensors    fusion, memory, the heads, any LoRA adapters, and encoders that are not from Transformers
reasoner/            the language model and its tokenizer
semantic/            each encoder that is from Transformers
geometric/

Transformers renames its modules from one release to the next, so its models are left for it to write and read.
"""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers.initialization import no_init_weights

from lasar.folders import PARTIAL
from lasar.model.config import ModelConfig, Quantization, ReasonerConfig
from lasar.model.network import Lasar
from lasar.model.reasoner import is_adapter

FORMAT_VERSION = 2
CONFIG, WEIGHTS, REASONER = "lasar.json", "lasar.safetensors", "reasoner"
ENCODERS = ("semantic", "geometric")


def save_model(model: Lasar, path: str | Path) -> None:
    """Write a checkpoint to a new or empty folder. It appears whole or not at all, and never replaces anything."""
    config = replace(
        model.config,
        semantic=model.semantic.config,
        geometric=model.geometric.config,
        reasoner=ReasonerConfig(REASONER, lora_rank=model.config.reasoner.lora_rank),
    )
    with new_folder(Path(path)) as draft:
        model.reasoner.save_base(draft / REASONER)
        for name in _encoder_folders(config):
            encoder = getattr(model, name)
            encoder.backbone.model.save_pretrained(draft / name)
            config = replace(config, **{name: replace(encoder.config, name=name, architecture=None)})
        save_file({key: value.contiguous() for key, value in _own_weights(model).items()}, draft / WEIGHTS)
        description = {"format_version": FORMAT_VERSION, "config": asdict(config)}
        (draft / CONFIG).write_text(json.dumps(description, indent=2) + "\n", encoding="utf-8")


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """A folder to fill, which becomes `path` only once it is whole and on the disk."""
    path = path.resolve()
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise FileExistsError(f"{path} already exists; a checkpoint is never written over")
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(PARTIAL, f".{path.name}.", path.parent) as scratch:
        (draft := Path(scratch, "draft")).mkdir()
        try:
            yield draft
        except SafetensorError as error:  # a full disk, for one
            raise OSError(f"cannot write {path}: {error}") from error
        for written in (draft, *draft.rglob("*")):
            if written.suffix == ".safetensors":
                written.chmod(draft.stat().st_mode & 0o666)  # safetensors ignores the umask and shuts colleagues out
            _sync(written)
        draft.rename(path)
    _sync(path.parent)


def load_config(path: str | Path) -> ModelConfig:
    """The configuration of the checkpoint at `path`."""
    file = Path(path, CONFIG)
    if not file.is_file():
        raise FileNotFoundError(f"{path} is not a LASAR checkpoint: it has no {CONFIG}")
    try:
        description = json.loads(file.read_bytes())
        if not isinstance(description, dict) or not {"format_version", "config"} <= description.keys():
            raise ValueError("it needs the keys 'format_version' and 'config'")
        if (version := description["format_version"]) not in range(1, FORMAT_VERSION + 1):
            raise ValueError(
                f"it has format {version!r} and this release reads up to {FORMAT_VERSION}; upgrade lasar-kernels"
            )
        config = ModelConfig.from_dict(description["config"])
        if version == 1:
            config = replace(config, map_projections=True)
    except ValueError as error:
        raise ValueError(f"cannot read {file}: {error}") from error
    folders = {name: Path(path, name).resolve() for name in (REASONER, *_encoder_folders(config))}
    for part in (WEIGHTS, f"{REASONER}/tokenizer.json", *(f"{name}/config.json" for name in folders)):
        if not Path(path, part).is_file():
            raise FileNotFoundError(f"the checkpoint {path} is incomplete: it has no {part}")
    parts = {name: replace(getattr(config, name), name=str(folder)) for name, folder in folders.items()}
    return replace(config, **parts)


@torch.inference_mode(False)  # weights made in that mode could not be trained or cached outside it
def load_model(
    path: str | Path,
    *,
    device: torch.device | str = "cpu",
    quantization: Quantization | None = None,
    trainable: bool = False,
) -> Lasar:
    """Read a checkpoint, for inference unless `trainable`. One saved from a quantized model loads quantized."""
    config = load_config(path)
    with _reading(path), no_init_weights():
        model = Lasar(config, device=device, quantization=quantization, trainable=trainable)
        weights = load_file(Path(path, WEIGHTS))
    _set_weights(model, weights, f"the weights in {path} do not fit its {CONFIG}")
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
    with _reading(path):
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
def _reading(path: str | Path) -> Iterator[None]:
    try:
        yield
    except SafetensorError as error:
        raise ValueError(f"the checkpoint {path} has damaged weights: {error}") from error
    except json.JSONDecodeError as error:
        raise ValueError(f"the checkpoint {path} has a damaged JSON file: {error}") from error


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
    elsewhere = (REASONER, *_encoder_folders(model.config))
    weights = model.state_dict()
    return {key: value for key, value in weights.items() if key.split(".")[0] not in elsewhere or is_adapter(key)}


def _encoder_folders(config: ModelConfig) -> list[str]:
    return [name for name in ENCODERS if getattr(config, name).kind == "transformers"]


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

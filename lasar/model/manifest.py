"""What a checkpoint folder holds, read without importing torch, so that a wrong one is refused at once.

lasar.json           the format's version and the `ModelConfig`
lasar.safetensors    fusion, memory, the heads, any LoRA adapters, and encoders that are not from Transformers
reasoner/            the language model and its tokenizer
semantic/            each encoder that is from Transformers
geometric/
"""

import hashlib
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from lasar.model.config import ModelConfig

FORMAT_VERSION = 2
CONFIG, WEIGHTS, REASONER = "lasar.json", "lasar.safetensors", "reasoner"
ENCODERS = ("semantic", "geometric")


def load_config(path: str | Path) -> ModelConfig:
    """The configuration of the checkpoint at `path`, once its files are found to be there and whole."""
    file = Path(path, CONFIG)
    if not file.is_file():
        raise FileNotFoundError(f"{path} is not a LASAR checkpoint: {_why_not(Path(path))}")
    try:
        config = _parse(_json_object(file.read_bytes()))
    except ValueError as error:
        raise ValueError(f"cannot read {file}: {error}") from error
    folders = {name: Path(path, name).resolve() for name in (REASONER, *encoder_folders(config))}
    _check_files(Path(path), list(folders))
    parts = {name: replace(getattr(config, name), name=str(folder)) for name, folder in folders.items()}
    return replace(config, **parts)


def encoder_folders(config: ModelConfig) -> list[str]:
    return [name for name in ENCODERS if getattr(config, name).kind == "transformers"]


def checkpoint_files(path: Path) -> list[Path]:
    """In a fixed order, and without what a user or a file manager has put beside them."""
    parts = (file for part in (REASONER, *ENCODERS) for file in (path / part).glob("[!.]*") if file.is_file())
    return [path / CONFIG, path / WEIGHTS, *sorted(parts)]


def checkpoint_digest(path: Path) -> str:
    """Of the contents, wherever they lie. Jobs record it in order to resume, so it must never change."""
    digest = hashlib.sha256()
    for name in checkpoint_files(path):
        with name.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]


def _why_not(path: Path) -> str:
    if not path.exists():
        return "there is no such folder, and a hub name is not downloaded"
    if not path.is_dir():
        return f"it is a file, and a checkpoint is the folder that holds {CONFIG}"
    inside = path / "checkpoint"  # where the demo and a training run leave theirs
    return f"it has no {CONFIG}" + (f", but {inside} does" if (inside / CONFIG).is_file() else "")


def _parse(description: dict[str, Any]) -> ModelConfig:
    if "format_version" not in description:
        raise ValueError("it has no 'format_version'")
    if (version := description["format_version"]) not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"it has format {version!r} and this release reads up to {FORMAT_VERSION}; upgrade lasar-kernels"
        )
    config = ModelConfig.from_dict(description.get("config", {}))
    return replace(config, map_projections=True) if version == 1 else config


def _check_files(path: Path, folders: list[str]) -> None:
    needed = [WEIGHTS, f"{REASONER}/tokenizer.json", f"{REASONER}/tokenizer_config.json"]
    for folder in folders:
        is_sharded = (path / folder / "model.safetensors.index.json").exists()
        needed += [f"{folder}/config.json", *([] if is_sharded else [f"{folder}/model.safetensors"])]
    for name in needed:
        if not (path / name).is_file():
            raise FileNotFoundError(f"the checkpoint {path} is incomplete: it has no {name}")
    for file in checkpoint_files(path):
        try:
            if file.suffix == ".json" and file.name != CONFIG:
                _json_object(file.read_text(encoding="utf-8"))  # as Transformers will
            elif file.suffix == ".safetensors":
                file.open("rb").close()  # safetensors would call a file that it may not read missing
                safe_open(file, "numpy")  # reads only the header, and compares it with the file's length
        except (ValueError, SafetensorError) as error:
            raise ValueError(f"{file} is damaged: {error}") from error


def _json_object(text: str | bytes) -> dict[str, Any]:
    if not isinstance(value := json.loads(text), dict):
        raise ValueError("it must hold a JSON object")
    return value

"""Reading other people's models safely."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

import transformers


@contextmanager
def quietly() -> Iterator[None]:
    """Transformers would print a table of the faults that are raised here, and warn of parts that go unused.

    Its progress bars go too, but not the hub's, which show a download.
    """
    hook = transformers.logging.set_tqdm_hook(lambda bar, args, options: bar(*args, **options | {"disable": True}))
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)
        transformers.logging.set_tqdm_hook(hook)


@contextmanager
def loading(part: str, name: str | None) -> Iterator[None]:
    """When the hub is out of reach, Transformers does not say which model it wanted."""
    try:
        yield
    except OSError as error:
        raise OSError(f"cannot load {part}, {name}: {error}") from error


def read_pretrained_config(name: str) -> Any:
    with quietly():
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)


def read_pretrained_tokenizer(name: str) -> Any:
    try:
        return transformers.PreTrainedTokenizerFast.from_pretrained(name)
    except ValueError as error:  # also for files that could not be fetched, where it advises installing sentencepiece
        raise ValueError(f"{name} has no tokenizer.json that could be fetched and read") from error


def read_pretrained(model_class: Any, name: str, **options: Any) -> Any:
    """`from_pretrained` with no pickles, no remote code, and no random weight for a missing or misshapen one."""
    # A config.json may name a repository of kernels for either of these, which Transformers would download and import.
    options = {"attn_implementation": None, "experts_implementation": None} | options
    with quietly():
        model, report = model_class.from_pretrained(
            name,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **options,
        )
    if report["missing_keys"]:
        raise ValueError(f"{name} lacks weights, starting with {min(report['missing_keys'])}")
    if report["mismatched_keys"]:
        raise ValueError(
            f"the weights in {name} do not fit its config.json, starting with {min(report['mismatched_keys'])[0]}"
        )
    return model


def import_bitsandbytes() -> bool:
    """Import it offline, before Transformers or PEFT does, and return whether it is installed.

    On some CPUs its import downloads and runs a kernel for repacked NF4 weights, or warns that it could not. The
    reasoner never repacks them. Nor can a user act on its warning that int8 layers cast their inputs.
    """
    if find_spec("bitsandbytes") is None:
        return False
    for logger in ("bitsandbytes.backends.cpu.ops", "bitsandbytes.autograd._functions", "kernels"):
        logging.getLogger(logger).setLevel(logging.ERROR)
    with patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):
        import_module("bitsandbytes")
    return True

"""Which back end serves a tensor."""

import functools
import importlib.util
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.autograd import forward_ad

from lasar_kernels.checks import check_type

BACKENDS = ("triton", "native", "reference")
KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

_REQUIREMENTS = {
    "triton": ("triton", "install it with `pip install 'triton>=3.6'`"),
    "native": ("_lasar_native", "build it with `pip install .` in a clone of the repository"),
}


class _Forced(threading.local):
    def __init__(self) -> None:
        self.name: str | None = None


_forced = _Forced()


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Force one back end in this thread. A backward pass uses its forward's, wherever it runs."""
    if name not in BACKENDS:
        raise ValueError(f"name must be one of {BACKENDS}, got {name!r}")
    previous, _forced.name = _forced.name, name
    try:
        yield
    finally:
        _forced.name = previous


def backend_for(tensor: Tensor) -> str:
    """The name of the back end that a call on `tensor` would take."""
    check_type("tensor", tensor, Tensor)
    name = _choose(tensor.device, tensor.dtype, _forced.name)
    # The kernels have neither batching rules nor tangents, and a missing tangent would pass for zero.
    return "reference" if is_transformed() else name


def is_transformed() -> bool:
    """Whether this runs inside a `torch.func` transform or forward-mode AD."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def backend_for_call(*operands: Tensor) -> str:
    """Like `backend_for`, but kernels never see an empty or float64 operand."""
    name = backend_for(operands[0])  # A forced back end that cannot serve the call still raises.
    for operand in operands:
        if operand.numel() == 0 or operand.dtype not in KERNEL_DTYPES:
            return "reference"
    return name


def _choose(device: torch.device, dtype: torch.dtype, forced: str | None) -> str:
    return _resolve(device, dtype, forced)


# All that `torch.compiler.assume_constant_result` does, without importing the compiler and, with it, Triton.
_choose._dynamo_marked_constant = True  # type: ignore[attr-defined]


@functools.cache
def _resolve(device: torch.device, dtype: torch.dtype, forced: str | None) -> str:
    able = _able_backends(device, dtype)
    name = forced or able[0]
    if name not in able:
        raise ValueError(
            f"the {name!r} back end cannot run {dtype} on {device}: 'native' needs the CPU, 'triton' an NVIDIA GPU "
            "of sm_80 or newer (or TRITON_INTERPRET=1), and both need float32, bfloat16 or float16"
        )
    if name == "reference":
        return name
    module, remedy = _REQUIREMENTS[name]
    if importlib.util.find_spec(module):
        return name
    problem = f"the {name!r} back end of lasar_kernels is not installed: {remedy}"
    if forced:
        raise ImportError(problem)
    warnings.warn(f"{problem}. Using the much slower 'reference' back end.", RuntimeWarning, stacklevel=2)
    return "reference"


def _able_backends(device: torch.device, dtype: torch.dtype) -> tuple[str, ...]:
    """The back ends that can run such a tensor, the fastest first."""
    if dtype in KERNEL_DTYPES:
        if device.type == "cpu":
            interpreted = os.environ.get("TRITON_INTERPRET") == "1"
            return ("native", "triton", "reference") if interpreted else ("native", "reference")
        if device.type == "cuda" and torch.version.cuda and torch.cuda.get_device_capability(device) >= (8, 0):
            return ("triton", "reference")
    return ("reference",)

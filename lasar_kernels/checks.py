"""Argument checks whose messages name the argument and what was expected."""

import math
from numbers import Integral, Real
from typing import Literal

import torch
from torch import Tensor

_DTYPES = {
    "floating-point": (torch.float32, torch.bfloat16, torch.float16, torch.float64),
    "integer": tuple(getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (64, 32, 16, 8)),
    "bool": (torch.bool,),
}
_SMALLEST, _LARGEST = torch.finfo(torch.float32).tiny, torch.finfo(torch.float32).max


def check_tensor(
    name: str,
    value: Tensor,
    shape: tuple[int | str, ...],
    *,
    kind: Literal["floating-point", "integer", "bool"] = "floating-point",
    beside: Tensor | None = None,
) -> None:
    """In `shape`, a string is any size and a leading "..." any number of them. `beside` gives the device."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.dtype not in _DTYPES[kind]:
        wanted = "float32, bfloat16, float16 or float64" if kind == "floating-point" else kind
        raise TypeError(f"{name} must have a dtype that is {wanted}, got {value.dtype}")
    if value.is_nested or value.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got a {'nested' if value.is_nested else value.layout} one")
    if not _fits(value.shape, shape):
        raise ValueError(f"{name} must have shape [{', '.join(map(str, shape))}], got {list(value.shape)}")
    if beside is not None and value.device != beside.device:
        raise ValueError(f"{name} must be on device {beside.device}, like the other inputs, got {value.device}")


def _fits(actual: torch.Size, expected: tuple[int | str, ...]) -> bool:
    start = len(actual) - len(expected)
    if expected and type(expected[0]) is str and expected[0] == "...":
        start, expected = start + 1, expected[1:]
    elif start > 0:
        return False
    if start < 0:
        return False
    for axis, wanted in enumerate(expected, start):  # noqa: SIM110 (a generator would double the time)
        if type(wanted) is not str and actual[axis] != wanted:
            return False
    return True


def check_codebook(name: str, codes: Tensor, rows_name: str, rows: Tensor) -> None:
    check_tensor(rows_name, rows, ("...", "D"))
    check_tensor(name, codes, ("K", rows.shape[-1]), beside=rows)
    if codes.shape[0] == 0 and math.prod(rows.shape[:-1]) > 0:
        raise ValueError(f"{name} must hold at least one row, got shape {list(codes.shape)}")


def check_type(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be a {kind.__name__}, got {type(value).__name__}")


def check_values(valid: Tensor, message: str) -> None:
    """Raise unless all of `valid` is true. On a GPU, which is never waited for, this is an asynchronous assertion."""
    if not torch.compiler.is_compiling():
        valid = torch.func.debug_unwrap(valid)  # An assertion has no rule for `vmap`.
    try:
        torch._assert_async(valid.all(), message)
    except RuntimeError as error:
        if message not in str(error):
            raise
        raise ValueError(message) from None


def as_number(name: str, value: float) -> float:
    """`value` as one of Python's own numbers, which NumPy's are not."""
    if not isinstance(value, (float, int)):
        if not isinstance(value, Real):
            raise TypeError(f"{name} must be a number, got {type(value).__name__}")
        value = float(value)
    if not -_LARGEST < value < _LARGEST:
        raise ValueError(f"{name} must be finite in float32, got {value}")
    return value


def as_temperature(temperature: float) -> float:
    temperature = as_number("temperature", temperature)
    if temperature < _SMALLEST:
        raise ValueError(f"temperature must be positive in float32, got {temperature}")
    return temperature


def as_decay(decay: float) -> float:
    decay = as_number("decay", decay)
    if not 0 < decay <= 1:
        raise ValueError(f"decay must be in (0, 1], got {decay}")
    return decay


def as_count(name: str, value: int, *, least: int = 1) -> int:
    if not isinstance(value, (int, Integral)) or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}, got {value!r}")
    return int(value)


def as_heads(heads: int, width: int) -> int:
    heads = as_count("heads", heads)
    if width % heads:
        raise ValueError(f"heads must divide the width {width}, got {heads}")
    return heads

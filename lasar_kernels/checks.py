"""Argument checks whose messages name the argument and what was expected."""

import math
from typing import Literal

import torch
from torch import Tensor

_DTYPES = {
    "floating-point": (torch.float32, torch.bfloat16, torch.float16, torch.float64),
    "integer": (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8),
    "bool": (torch.bool,),
}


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
        raise TypeError(f"{name} must have a dtype that is {kind}, got {value.dtype}")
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


def check_positive(name: str, value: float) -> None:
    if not isinstance(value, (int, float)):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    if not 0 < value < math.inf:
        raise ValueError(f"{name} must be positive and finite, got {value}")


def check_decay(decay: float) -> None:
    check_positive("decay", decay)
    if decay > 1:
        raise ValueError(f"decay must be in (0, 1], got {decay}")


def check_codebook(name: str, codes: Tensor, rows_name: str, rows: Tensor) -> None:
    check_tensor(rows_name, rows, ("...", "D"))
    check_tensor(name, codes, ("K", rows.shape[-1]), beside=rows)
    if codes.shape[0] == 0 and math.prod(rows.shape[:-1]) > 0:
        raise ValueError(f"{name} must hold at least one row, got shape {list(codes.shape)}")


def check_count(name: str, value: int) -> None:
    if not isinstance(value, int) or value < 1:
        raise ValueError(f"{name} must be a positive integer, got {value!r}")


def check_heads(heads: int, width: int) -> None:
    if not isinstance(heads, int) or heads < 1 or width % heads:
        raise ValueError(f"heads must be a positive integer that divides the width {width}, got {heads!r}")

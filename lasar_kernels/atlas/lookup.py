"""`nearest_code`: its op and public function."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from lasar_kernels.atlas import reference
from lasar_kernels.backends import backend_for_call
from lasar_kernels.checks import check_codebook
from lasar_kernels.ops import KernelOp, empty


class Nearest(NamedTuple):
    indices: Tensor  # [R] int64


def lookup(x: Tensor, codes: Tensor) -> Nearest:
    """The exact nearest of `codes` [K,D] to each of `x` [R,D]. Their dtypes may differ. A NaN distance never wins."""
    return Nearest(empty(x, x.shape[0], dtype=torch.int64))


_lookup = KernelOp(lookup)


def as_rows(x: Tensor) -> Tensor:
    """[...,D] as [R,D], also where R or D is 0."""
    return x if x.ndim == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def nearest_code(x: Tensor, codes: Tensor) -> Tensor:
    """The index (int64 [...]) of the row of `codes` [K,D] that is nearest to each row of `x` [...,D].

    Exact: the code that float64 distances would pick, and the lowest index among identical codes. A row that holds
    NaN still gets an index in range.
    """
    check_codebook("codes", codes, "x", x)
    rows = as_rows(x.detach() if x.requires_grad else x)
    codes = codes.detach() if codes.requires_grad else codes
    backend = backend_for_call(rows, codes)
    indices = reference.nearest_code(rows, codes) if backend == "reference" else _lookup(rows, codes, backend).indices
    return indices if x.ndim == 2 else indices.view(x.shape[:-1])

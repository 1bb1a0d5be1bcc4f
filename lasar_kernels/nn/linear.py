"""Linear maps that are quick for the few rows of a streaming step, where reading the weight is all the work."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lasar_kernels.backends import backend_for_call
from lasar_kernels.ops import KernelOp, autocast_dtype, empty, wants_grad

_FEW_ROWS = 4


class Product(NamedTuple):
    output: Tensor  # [R,O] in x's dtype


def matvec(x: Tensor, weight: Tensor, bias: Tensor | None) -> Product:
    """output[r,o] = x[r,g] · weight[o] + bias[o], for `x` [R,G,D] and `weight` [O,D], where g = o // (O / G)."""
    return Product(empty(x, x.shape[0], weight.shape[0]))


_matvec = KernelOp(matvec)


def project(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` with a square weight."""
    output = _few_rows(x, 1, weight, bias)
    return F.linear(x, weight, bias) if output is None else output.view(x.shape)


def project_heads(pooled: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Each head's value projection, after the pooling: [...,heads,D] to [...,D]."""
    *batch, heads, dim = pooled.shape
    output = _few_rows(pooled, heads, weight, bias)
    if output is None:
        rows, weight = pooled.flatten(0, -3).transpose(0, 1), weight.view(heads, -1, dim).mT
        output = rows @ weight if bias is None else torch.baddbmm(bias.view(heads, 1, -1), rows, weight)
        output = output.transpose(0, 1)
    return output.reshape(*batch, dim)


def _few_rows(x: Tensor, groups: int, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """The kernel's result, or None where PyTorch's product is the one to use."""
    dim = weight.shape[1]
    # Compiled code would be tied to the number of rows.
    if torch.compiler.is_compiling() or x.numel() > _FEW_ROWS * groups * dim or wants_grad(x, weight, bias):
        return None
    backend, lowered = backend_for_call(x, weight), autocast_dtype(x)
    if backend == "reference" or (lowered is None and x.dtype != weight.dtype) or type(weight.data) is not Tensor:
        return None
    if backend == "native" and not _NATIVE:
        return None
    return _matvec((x if lowered is None else x.to(lowered)).reshape(-1, groups, dim), weight, bias, backend).output


_NATIVE = __import__("importlib.util").util.find_spec("lasar_kernels.nn.native")

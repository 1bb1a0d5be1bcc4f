"""The modules' linear maps. The kernels take them where they beat the vendor's GEMM.

That is for the few rows of a streaming step, where reading the weight is all the work, and for wide float32 on the
CPU, where PyTorch's BLAS reaches half of an AMD core's speed.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lasar_kernels.backends import backend_for_call
from lasar_kernels.ops import PLAIN_TENSORS, KernelOp, autocast_dtype, empty, wants_grad

_FEW_ROWS = 4
_WIDE = 256


class Product(NamedTuple):
    output: Tensor  # [R,O] in x's dtype


class ProductGrads(NamedTuple):
    x: Tensor  # [G,R,D]
    weight: Tensor  # [O,D]


def matvec(x: Tensor, weight: Tensor, bias: Tensor | None) -> Product:
    """output[r,o] = x[r,g] · weight[o] + bias[o], for `x` [R,G,D] and `weight` [O,D], where g = o // (O / G)."""
    return Product(empty(x, x.shape[0], weight.shape[0]))


def matvec_backward(x: Tensor, weight: Tensor, grad: Tensor, want_x: bool, want_weight: bool) -> ProductGrads:
    """For float32 on the CPU only."""
    R, G, D = x.shape
    return ProductGrads(empty(x, G, R, D, wanted=want_x), empty(weight, *weight.shape, wanted=want_weight))


_forward = KernelOp(matvec)
_backward = KernelOp(matvec_backward)


def _save(ctx: Any, _: Product, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    ctx.save_for_backward(x, weight)


def _gradients(ctx: Any, grad: Product) -> tuple[Tensor | None, ...]:
    if grad.output is None:
        return ()
    want_x, want_weight, want_bias = ctx.needs_input_grad[:3]
    out = _backward(*ctx.saved_tensors, grad.output, want_x, want_weight, ctx.backend)
    return out.x.transpose(0, 1) if want_x else None, out.weight, grad.output.sum(0) if want_bias else None


_forward.register_autograd(_save, _gradients)


def project(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` with a square weight."""
    output = _by_kernel(x, 1, weight, bias)
    return F.linear(x, weight, bias) if output is None else output.view(*x.shape)


def project_heads(pooled: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Each head's value projection, after the pooling: [...,heads,D] to [...,D]."""
    *batch, heads, dim = pooled.shape
    output = _by_kernel(pooled, heads, weight, bias)
    if output is None:
        rows, weight = pooled.flatten(0, -3).transpose(0, 1), weight.view(heads, -1, dim).mT
        output = rows @ weight if bias is None else torch.baddbmm(bias.view(heads, 1, -1), rows, weight)
        output = output.transpose(0, 1)
    return output.reshape(*batch, dim)


def _by_kernel(x: Tensor, groups: int, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """The kernel's result, or None where PyTorch's product is the one to use."""
    backend, lowered, dim = backend_for_call(x, weight), autocast_dtype(x), weight.shape[1]
    if backend == "reference" or (lowered is None and x.dtype != weight.dtype) or type(weight) not in PLAIN_TENSORS:
        return None
    if backend != "native" or dim < _WIDE or lowered or x.dtype != torch.float32:
        # Compiled code would be tied to the number of rows.
        if torch.compiler.is_compiling() or x.numel() > _FEW_ROWS * groups * dim or wants_grad(x, weight, bias):
            return None
        x = x if lowered is None else x.to(lowered)
    return _forward(x.reshape(-1, groups, dim), weight, bias, backend).output

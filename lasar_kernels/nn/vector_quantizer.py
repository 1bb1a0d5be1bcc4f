"""`VectorQuantizer`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from lasar_kernels.atlas.lookup import as_rows, nearest_code
from lasar_kernels.backends import backend_for_call
from lasar_kernels.checks import as_number
from lasar_kernels.nn.codebook import Codebook
from lasar_kernels.ops import accumulation_dtype, weight_dtype

# PyTorch's CUDA gradient of an embedding sums in float32 only above this many rows.
_MOST_ROWS_SUMMED_IN_HALF = 3072


class VectorQuantizer(Codebook):
    """A VQ bottleneck with an exact lookup, whose codes the optimizer learns from the returned loss.

    It equals vector-quantize-pytorch's `VectorQuantize(dim, num_codes, learnable_codebook=True, ema_update=False,
    rotation_trick=False)`, and its codes start from data and restart as `Codebook` describes.
    """

    def __init__(self, dim: int, num_codes: int, *, commitment_weight: float = 1.0, patience: int = 25) -> None:
        super().__init__(dim, num_codes, patience)
        self.commitment_weight = as_number("commitment_weight", commitment_weight)
        if commitment_weight < 0:
            raise ValueError(f"commitment_weight must not be negative, got {commitment_weight}")

    def forward(self, x: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """Quantize `x` [...,D].

        Returns:
            The nearest codes [...,D], through which the gradient passes straight to `x`; their indices [...]; and
            `commitment_weight` times the mean squared error, which is 0 in eval mode. A row that `mask` (bool [...])
            drops gets zeros and −1.
        """
        codes = self._codes_for(x, mask)
        indices = nearest_code(x, codes)
        kept_indices = indices if mask is None else indices.where(mask, -1)
        self._record_usage(kept_indices)
        if not self.training:
            quantized = _straight_through(_kept(x, mask), _kept(F.embedding(indices, codes), mask))
            return quantized, kept_indices, x.new_zeros((), dtype=accumulation_dtype(x, codes))

        # The compiler fuses the plain formula by itself, and only that one has every kind of derivative.
        transformed = torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()
        plain = transformed or backend_for_call(x, codes) == "reference"
        quantized, error = (_quantize if plain else _LeanQuantize.apply)(x, codes, indices, mask)
        count = max(indices.numel(), 1) if mask is None else mask.sum().clamp_min(1)
        return quantized, kept_indices, error * (self.commitment_weight / self.dim) / count


def _kept(rows: Tensor, mask: Tensor | None) -> Tensor:
    return rows if mask is None else rows.where(mask[..., None], 0)


def _straight_through(x: Tensor, nearest: Tensor) -> Tensor:
    quantized = nearest.detach().to(x.dtype)
    return quantized + (x - x.detach()) if x.requires_grad else quantized


def _quantize(x: Tensor, codes: Tensor, indices: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """The chosen codes, and the sum of the squared errors."""
    dtype = accumulation_dtype(x, codes)  # Also of the sum of a code's gradients, which half precision would stall.
    x, nearest = _kept(x, mask), _kept(F.embedding(indices, codes.to(dtype)), mask)
    return _straight_through(x, nearest), F.mse_loss(nearest, x.to(dtype), reduction="sum")


class _LeanQuantize(torch.autograd.Function):
    """`_quantize` with one temporary of the size of `x`, the residuals, from which both gradients follow."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, codes: Tensor, indices: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        nearest = F.embedding(indices, codes.to(torch.promote_types(weight_dtype(x), codes.dtype)))
        residuals = _kept(x - nearest, mask)
        quantized = _kept(nearest.to(x.dtype), mask)
        ctx.save_for_backward(residuals, indices, mask)
        ctx.num_codes = len(codes)
        if not ctx.needs_input_grad[0]:
            ctx.mark_non_differentiable(quantized)
        norms = [torch.linalg.vector_norm(part, dim=-1, dtype=torch.float32) for part in _parts(residuals)]
        return quantized, torch.cat(norms).square().sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_quantized: Tensor, grad_error: Tensor) -> tuple[Tensor | None, ...]:
        residuals, indices, mask = ctx.saved_tensors
        slope, grad_x, grad_codes = 2 * grad_error, None, None
        if ctx.needs_input_grad[1]:
            grad_codes = _sum_by_code(residuals, indices.flatten(), ctx.num_codes).mul_(-slope)
        if ctx.needs_input_grad[0]:
            grad_x = _kept(grad_quantized, mask).addcmul(residuals, slope.to(residuals.dtype))
        return grad_x, grad_codes, None, None


def _parts(residuals: Tensor) -> tuple[Tensor, ...]:
    """The rows, in runs that stay in the cache if the CPU must first copy them to float32."""
    rows = as_rows(residuals)
    return rows.split(1 + 2**18 // rows.shape[1]) if rows.is_cpu and rows.dtype != torch.float32 else (rows,)


def _sum_by_code(residuals: Tensor, indices: Tensor, num_codes: int) -> Tensor:
    """In float32 and in a fixed order, which `index_add_` keeps only on the CPU."""
    if residuals.is_cpu:
        parts = _parts(residuals)
        sums = residuals.new_zeros(num_codes, residuals.shape[-1], dtype=torch.float32)
        for part, chosen in zip(parts, indices.split(len(parts[0])), strict=True):
            sums.index_add_(0, chosen, part.float())
        return sums
    rows = as_rows(residuals if len(indices) > _MOST_ROWS_SUMMED_IN_HALF else residuals.float())
    return torch.ops.aten.embedding_dense_backward(rows, indices, num_codes, -1, False).float()

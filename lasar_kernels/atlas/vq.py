"""`vq_loss`: its ops, gradient and public function."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from lasar_kernels.atlas import reference
from lasar_kernels.atlas.lookup import as_rows
from lasar_kernels.backends import backend_for_call
from lasar_kernels.checks import check_codebook, check_positive, check_tensor
from lasar_kernels.ops import KernelOp, accumulation_dtype, empty, full_precision, wants_grad, weight_dtype


class VQLoss(NamedTuple):
    """The terms of vector quantization, over the rows that the mask keeps. e_j is a row's nearest code."""

    indices: Tensor
    """int64 [...]: `nearest_code`, or −1 for a masked row."""
    codebook: Tensor
    """The mean over rows and D of (stopgrad(x) − e_j)²."""
    commitment: Tensor
    """The mean over rows and D of (x − stopgrad(e_j))²."""
    usage: Tensor
    """[K]: the mean over rows of softmax_k(−‖x − e_k‖² / temperature)."""
    entropy: Tensor
    """−Σ usage · log usage."""


class VQSums(NamedTuple):
    indices: Tensor  # [R] int64, −1 where masked
    errors: Tensor  # [2] float32, Σ ‖x − e_j‖² twice: the first moves the codes and the second moves x
    assignments: Tensor  # [K] float64, the sum of the soft assignments p
    probabilities: Tensor  # [R,K] in `weight_dtype(x)`, p, zero where masked; only if `save`
    residuals: Tensor  # [K,D] float32, for each code the sum of x − e over the rows that chose it; only if `save`


class VQGrads(NamedTuple):
    x: Tensor  # [R,D], zero where masked
    codes: Tensor  # [K,D] float32, through the soft assignments alone


def vq_forward(x: Tensor, codes: Tensor, mask: Tensor | None, temperature: float, save: bool) -> VQSums:
    """Sums over the kept rows of `x` [R,D]. `codes` [K,D] may have another dtype."""
    R, (K, D) = x.shape[0], codes.shape
    return VQSums(
        empty(x, R, dtype=torch.int64),
        empty(x, 2, dtype=torch.float32),
        empty(x, K, dtype=torch.float64),
        empty(x, R, K, dtype=weight_dtype(x), wanted=save),
        empty(x, K, D, dtype=torch.float32, wanted=save),
    )


def vq_backward(
    x: Tensor,
    codes: Tensor,
    mask: Tensor | None,
    indices: Tensor,
    probabilities: Tensor,
    pull: Tensor | None,
    commitment: Tensor,
    want_x: bool,
    want_codes: bool,
) -> VQGrads:
    """With W_rk = p_rk (pull_k − Σ p_r·pull / Σ p_r), or 0 without `pull` [K] (float32, like the 0-d `commitment`):

    dx_r = Σ_k W_rk·e_k + commitment · (x_r − e_j)        de_k = Σ_r W_rk (x_r − e_k)
    """
    return VQGrads(empty(x, *x.shape, wanted=want_x), empty(x, *codes.shape, dtype=torch.float32, wanted=want_codes))


_forward = KernelOp(vq_forward)
_backward = KernelOp(vq_backward)


def _save(ctx: Any, out: VQSums, x: Tensor, codes: Tensor, mask: Tensor | None, temperature: float, _: bool) -> None:
    ctx.temperature = temperature
    ctx.mark_non_differentiable(out.probabilities, out.residuals)
    ctx.save_for_backward(x, codes, mask, out.indices, out.probabilities, out.assignments, out.residuals)


def _gradients(ctx: Any, grad: VQSums) -> tuple[Tensor | None, ...]:
    *saved, assignments, residuals = ctx.saved_tensors
    codebook, commitment = residuals.new_zeros(2) if grad.errors is None else 2 * grad.errors
    pull = None
    if grad.assignments is not None:
        # A softmax ignores a shift. Removing it in float64 keeps the small differences that remain near uniform usage.
        shift = (grad.assignments * assignments).sum() / assignments.sum().clamp_min(1)
        pull = ((grad.assignments - shift) * (2 / ctx.temperature)).float()
    want_x, want_codes = ctx.needs_input_grad[0], ctx.needs_input_grad[1] and pull is not None
    out = _backward(*saved, pull, commitment, want_x, want_codes, ctx.backend)
    return out.x, out.codes.addcmul(residuals, codebook, value=-1) if want_codes else residuals * -codebook


_forward.register_autograd(_save, _gradients)


def vq_loss(x: Tensor, codes: Tensor, *, mask: Tensor | None = None, temperature: float | None = None) -> VQLoss:
    """The nearest codes of `x` [...,D] among `codes` [K,D], and the losses that train a codebook.

    `mask` (bool [...]) keeps rows; with none kept, every loss is 0. `temperature` softens `usage`, √D by default.
    """
    check_codebook("codes", codes, "x", x)
    if mask is not None:
        check_tensor("mask", mask, tuple(x.shape[:-1]), kind="bool", beside=x)
        mask = mask.reshape(-1)
    width = max(x.shape[-1], 1)
    temperature = width**0.5 if temperature is None else temperature
    check_positive("temperature", temperature)

    rows = as_rows(x)
    backend = backend_for_call(rows, codes)
    if backend == "reference":
        with full_precision(rows):
            indices, errors, assignments = reference.vq_sums(rows, codes, mask, temperature)
    else:
        indices, errors, assignments, _, _ = _forward(rows, codes, mask, temperature, wants_grad(x, codes), backend)

    count = max(rows.shape[0], 1) if mask is None else mask.sum().clamp_min(1)
    codebook, commitment = errors / (count * width)
    usage = assignments / count
    entropy = -(usage * usage.clamp_min(1e-37).log()).sum()  # The floor gives an unused code a finite gradient.
    dtype = accumulation_dtype(x, codes)
    return VQLoss(indices.view(x.shape[:-1]), codebook.clone(), commitment.clone(), usage.to(dtype), entropy.to(dtype))

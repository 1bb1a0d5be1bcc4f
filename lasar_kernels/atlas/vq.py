"""`vq_loss`: its ops, gradient and public function."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from lasar_kernels.atlas import reference
from lasar_kernels.atlas.lookup import as_rows
from lasar_kernels.backends import backend_for_call
from lasar_kernels.checks import as_temperature, check_codebook, check_tensor
from lasar_kernels.ops import KernelOp, empty, full_precision, wants_grad, weight_dtype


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
    errors: Tensor  # [2] float32, Σ ‖x − e_j‖² twice, for the codebook and the commitment
    indices: Tensor  # [R] int64, −1 where masked
    assignments: Tensor  # [K] float64, the sum of the soft assignments p
    probabilities: Tensor  # [R,K] in `weight_dtype(x)`, p, zero where masked; only if `save`
    residuals: Tensor  # [K,D] float32, for each code the sum of x − e over the rows that chose it; only if `save`


class VQGrads(NamedTuple):
    x: Tensor  # [R,D], zero where masked
    codes: Tensor  # [K,D] float32, through the soft assignments alone


class VQTerms(NamedTuple):
    """`VQLoss` in float32, and what its gradient needs. `opcheck` wants a floating-point output first."""

    codebook: Tensor
    commitment: Tensor
    usage: Tensor
    entropy: Tensor
    indices: Tensor
    error_slope: Tensor  # 0-d, 2 / (kept rows · D)
    entropy_pull: Tensor  # [K], `vq_backward`'s pull for the entropy; only if `save`
    probabilities: Tensor  # as in `VQSums`
    residuals: Tensor


def vq_terms(x: Tensor, codes: Tensor, mask: Tensor | None, temperature: float, save: bool) -> VQTerms:
    """Means over the kept rows of `x` [R,D]. `codes` [K,D] may have another dtype.

    A back end's `vq_forward` takes the same arguments and fills the `VQSums` that they are made from.
    """
    R, (K, D) = x.shape[0], codes.shape
    scalar = empty(x, dtype=torch.float32)
    return VQTerms(
        scalar,
        empty(scalar),
        empty(scalar, K),
        empty(scalar),
        empty(x, R, dtype=torch.int64),
        empty(scalar),
        empty(scalar, K, wanted=save),
        empty(x, R, K, dtype=weight_dtype(x), wanted=save),
        empty(scalar, K, D, wanted=save),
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


def _run_terms(kernels: Any, *arguments: Any) -> None:
    x, codes, mask, temperature, save, out = arguments
    errors, assignments = empty(out.usage, 2), empty(x, len(codes), dtype=torch.float64)
    kernels.vq_forward(*arguments[:-1], VQSums(errors, out.indices, assignments, out.probabilities, out.residuals))

    R, D = x.shape
    count = R if mask is None else mask.sum(dtype=torch.float64).clamp_min_(1)
    torch.unbind_copy(errors.div_(count * D), out=(out.codebook, out.commitment))
    usage = assignments.div_(count)
    logs = usage.clamp_min(reference.USAGE_FLOOR).log_()
    mean_log = usage.dot(logs)
    out.usage.copy_(usage)
    out.entropy.copy_(-mean_log)
    out.error_slope.fill_(2 / (count * D))
    if save:
        # A softmax ignores a shift. Removing it in float64 keeps the small differences that remain near uniform usage.
        torch.mul(logs.sub_(mean_log), -2 / (temperature * count), out=out.entropy_pull)


_forward = KernelOp(vq_terms, composite=_run_terms)
_backward = KernelOp(vq_backward)


def _save(ctx: Any, out: VQTerms, x: Tensor, codes: Tensor, mask: Tensor | None, temperature: float, _: bool) -> None:
    ctx.temperature = temperature
    ctx.mark_non_differentiable(*out[5:])
    ctx.save_for_backward(x, codes, mask, out.indices, out.usage, *out[5:])


def _gradients(ctx: Any, grad: VQTerms) -> tuple[Tensor | None, ...]:
    x, codes, mask, indices, usage, error_slope, entropy_pull, probabilities, residuals = ctx.saved_tensors
    codebook, commitment = (error_slope * (0 if g is None else g) for g in (grad.codebook, grad.commitment))
    pull = None if grad.entropy is None else entropy_pull * grad.entropy
    if grad.usage is not None:
        usage_pull = (grad.usage - (grad.usage * usage).sum()) * (error_slope * x.shape[1] / ctx.temperature)
        pull = usage_pull if pull is None else pull + usage_pull
    want_x, want_codes = ctx.needs_input_grad[0], ctx.needs_input_grad[1] and pull is not None
    out = _backward(x, codes, mask, indices, probabilities, pull, commitment, want_x, want_codes, ctx.backend)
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
    temperature = max(x.shape[-1], 1) ** 0.5 if temperature is None else as_temperature(temperature)

    rows = as_rows(x)
    backend = backend_for_call(rows, codes)
    if backend == "reference":
        with full_precision(rows):
            *terms, indices = reference.vq_terms(rows, codes, mask, temperature)
    else:
        *terms, indices = _forward(rows, codes, mask, temperature, wants_grad(x, codes), backend)[:5]
    return VQLoss(indices if x.ndim == 2 else indices.view(x.shape[:-1]), *terms)

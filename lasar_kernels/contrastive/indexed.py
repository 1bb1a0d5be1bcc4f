"""InfoNCE of each anchor against its own few rows of a bank: the ops and their gradient."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from lasar_kernels.backends import backend_for_call
from lasar_kernels.contrastive import reference
from lasar_kernels.ops import KernelOp, empty, full_precision


class IndexedLosses(NamedTuple):
    """All float32. C is 1 + n. Every entry of an absent candidate, or of an anchor without a positive, is 0."""

    losses: Tensor  # [A]
    slopes: Tensor  # [A,C], ∂loss/∂cosine
    cosines: Tensor  # [A,C]
    anchor_scales: Tensor  # [A], 1 / max(norm, 1e-12)
    candidate_scales: Tensor  # [A,C], the same for each candidate


class IndexedGrads(NamedTuple):
    anchors: Tensor  # [A,D]
    bank: Tensor  # [M,D], zero for a row that is nobody's candidate


def indexed_forward(
    anchors: Tensor, bank: Tensor, temperature: Tensor, others: Tensor | None, candidates: Tensor
) -> IndexedLosses:
    """loss = log(Σ_c exp z_c + exp `others`) − z_0, where z = cosine / `temperature` (0-d float32).

    `candidates` (int64 [A,C]) index `bank`, the positive first; one outside [0, M) is absent. `others` (float32 [A],
    may be −inf) is the log-sum-exp of further negatives. `anchors` and `bank` may differ in dtype.
    """
    A, C = candidates.shape
    shapes = ((A,), (A, C), (A, C), (A,), (A, C))
    return IndexedLosses(*[empty(anchors, *shape, dtype=torch.float32) for shape in shapes])


def indexed_backward(
    anchors: Tensor,
    bank: Tensor,
    candidates: Tensor,
    grad_cosines: Tensor,
    cosines: Tensor,
    anchor_scales: Tensor,
    candidate_scales: Tensor,
    want_anchors: bool,
    want_bank: bool,
) -> IndexedGrads:
    """Sum, over each row's pairs, grad · ∂cos(u, v)/∂u = grad · s_u (s_v·v − cos · s_u·u), with s the scales.

    The last term is dropped where the norm was clamped (s_u ≥ 1e12). No row of an absent pair is read.
    """
    return IndexedGrads(empty(anchors, *anchors.shape, wanted=want_anchors), empty(bank, *bank.shape, wanted=want_bank))


_forward = KernelOp(indexed_forward)
_backward = KernelOp(indexed_backward)


def _save(ctx: Any, out: IndexedLosses, *arguments: Any) -> None:
    ctx.mark_non_differentiable(*out[1:])
    ctx.save_for_backward(*arguments, *out)


def _gradients(ctx: Any, grad: IndexedLosses) -> tuple[Tensor | None, ...]:
    if grad.losses is None:
        return ()
    anchors, bank, temperature, others, candidates, losses, slopes, cosines, *scales = ctx.saved_tensors
    want_anchors, want_bank, want_temperature, want_others = ctx.needs_input_grad[:4]
    grad_cosines = slopes * grad.losses[:, None]
    out = _backward(anchors, bank, candidates, grad_cosines, cosines, *scales, want_anchors, want_bank, ctx.backend)
    grad_temperature = -(grad_cosines * cosines).sum() / temperature if want_temperature else None
    grad_others = None
    if want_others:
        share = (others - cosines[:, 0] / temperature - losses).exp()
        grad_others = (grad.losses * share).where(candidates[:, 0] >= 0, 0)
    return out.anchors, out.bank, grad_temperature, grad_others


_forward.register_autograd(_save, _gradients)


def indexed_losses(
    anchors: Tensor, bank: Tensor, candidates: Tensor, temperature: Tensor, others: Tensor | None = None
) -> Tensor:
    """The loss of each anchor, as `indexed_forward` defines it."""
    backend = backend_for_call(anchors, bank)
    if backend == "reference":
        with full_precision(anchors):
            return reference.indexed_losses(anchors, bank, candidates, temperature, others)
    return _forward(anchors, bank, temperature, None if others is None else others.float(), candidates, backend).losses

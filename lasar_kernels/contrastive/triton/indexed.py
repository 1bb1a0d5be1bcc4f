"""InfoNCE against indexed rows of a bank. Rows are read in place, and every gradient row has one writer."""

import triton
import triton.language as tl
from torch import Tensor

from lasar_kernels.contrastive.indexed import IndexedGrads, IndexedLosses
from lasar_kernels.contrastive.triton.normalise import radial_factor, scale_of
from lasar_kernels.triton_common.arithmetic import INF, load, softmax_step, store
from lasar_kernels.triton_common.device import block_for, cdiv
from lasar_kernels.triton_common.segments import group_by


@triton.jit
def _in_bank(rows: tl.tensor, M: tl.tensor) -> tl.tensor:
    return (rows >= 0) & (rows < M)


@triton.jit(do_not_specialize=["M", "C"])
def _cosine_kernel(
    anchors: tl.tensor,
    bank: tl.tensor,
    candidates: tl.tensor,
    cosines: tl.tensor,
    anchor_scales: tl.tensor,
    candidate_scales: tl.tensor,
    M: tl.int64,
    C: tl.int32,
    D: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Cosines and scales, from one read of the rows. A program owns BLOCK_C candidates of one anchor."""
    blocks = tl.cdiv(C, BLOCK_C)
    anchor = (tl.program_id(0) // blocks).to(tl.int64)
    c = tl.program_id(0) % blocks * BLOCK_C + tl.arange(0, BLOCK_C)
    counted = _in_bank(tl.load(candidates + anchor * C), M)
    rows = tl.load(candidates + anchor * C + c, c < C, -1)
    present = _in_bank(rows, M) & counted
    products, squares = tl.zeros((BLOCK_C, BLOCK_D), tl.float32), tl.zeros((BLOCK_C, BLOCK_D), tl.float32)
    own_squares = tl.zeros((1, BLOCK_D), tl.float32)
    for start in tl.range(0, D, BLOCK_D, loop_unroll_factor=2):
        d = start + tl.arange(0, BLOCK_D)[None, :]
        own = load(anchors + anchor * D + d, counted & (d < D))
        other = load(bank + rows[:, None] * D + d, present[:, None] & (d < D))
        products += own * other
        squares += other * other
        own_squares += own * own
    own_scale, scales = scale_of(tl.sum(own_squares)), scale_of(tl.sum(squares, 1))
    tl.store(cosines + anchor * C + c, tl.where(present, tl.sum(products, 1) * scales * own_scale, 0.0), c < C)
    tl.store(candidate_scales + anchor * C + c, tl.where(present, scales, 0.0), c < C)
    tl.store(anchor_scales + anchor, tl.where(counted, own_scale, 0.0), tl.program_id(0) % blocks == 0)


@triton.jit
def _margins(
    cosines: tl.tensor, candidates: tl.tensor, c: tl.tensor, M: tl.tensor, C: tl.tensor, temperature: tl.tensor
) -> tl.tensor:
    """Each negative's logit less the positive's; −inf for anything else."""
    negative = _in_bank(tl.load(candidates + c, (c > 0) & (c < C), -1), M)
    return tl.where(negative, (load(cosines + c, negative) - tl.load(cosines)) / temperature, -INF)


@triton.jit(do_not_specialize=["M", "C"])
def _loss_kernel(
    cosines: tl.tensor,
    candidates: tl.tensor,
    temperature: tl.tensor,
    others: tl.tensor,
    losses: tl.tensor,
    slopes: tl.tensor,
    M: tl.int64,
    C: tl.int32,
    BLOCK_C: tl.constexpr,
) -> None:
    """loss = log(1 + Σ exp margin), which stays accurate near 0, and its slopes. A program owns one anchor."""
    anchor = tl.program_id(0).to(tl.int64)
    cosines, candidates, tau = cosines + anchor * C, candidates + anchor * C, tl.load(temperature)
    counted = _in_bank(tl.load(candidates), M)
    peak, total = tl.zeros((), tl.float32), tl.zeros((), tl.float32)
    if others is not None:
        margin = tl.load(others + anchor) - tl.load(cosines) / tau
        peak = tl.maximum(margin, 0.0)
        total = tl.exp(margin - peak)
    for start in range(0, C, BLOCK_C):
        margins = _margins(cosines, candidates, start + tl.arange(0, BLOCK_C), M, C, tau)
        _weights, _fade, peak, total = softmax_step(margins, peak, total, 0)
    partition = total + tl.exp(-peak)
    loss = peak + tl.log(total.to(tl.float64) + tl.exp(-peak))
    tl.store(losses + anchor, tl.where(counted, loss + 0 * tl.load(cosines), 0.0))  # A NaN cosine must show.
    for start in range(0, C, BLOCK_C):
        c = start + tl.arange(0, BLOCK_C)
        weights = tl.where(c == 0, -total, tl.exp(_margins(cosines, candidates, c, M, C, tau) - peak))
        tl.store(slopes + anchor * C + c, tl.where(counted, weights / (partition * tau), 0.0), c < C)


@triton.jit(do_not_specialize=["M", "C"])
def _gradient_kernel(
    own_rows: tl.tensor,
    other_rows: tl.tensor,
    candidates: tl.tensor,
    grad_cosines: tl.tensor,
    cosines: tl.tensor,
    anchor_scales: tl.tensor,
    candidate_scales: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    grads: tl.tensor,
    M: tl.int64,
    C: tl.int32,
    D: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """A row's gradient, summed over its pairs. A program owns BLOCK_D columns of one row.

    The row is an anchor, whose pairs are consecutive, or a row of the bank, whose pairs `order` and `bounds` list.
    All rows take a block of columns in turn, so that the L2 holds the part of the other side that they share.
    """
    row = tl.program_id(0).to(tl.int64)
    d = tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)
    if order is None:
        begin, end = row * C, row * C + C
    else:
        begin, end = tl.load(bounds + row), tl.load(bounds + row + 1)
    own = load(own_rows + row * D + d, (d < D) & (begin < end))
    sums, radial = tl.zeros((BLOCK_P, BLOCK_D), tl.float32), tl.zeros((BLOCK_P,), tl.float32)
    for start in range(begin, end, BLOCK_P):
        pairs = start + tl.arange(0, BLOCK_P)
        listed = pairs < end
        if order is None:
            others, anchor = tl.load(candidates + pairs, listed, -1), row + tl.zeros_like(pairs)
            listed &= _in_bank(others, M)
        else:
            pairs = tl.load(order + pairs, listed, 0)
            others, anchor = pairs // C, pairs // C
        anchor_scale, candidate_scale = load(anchor_scales + anchor, listed), load(candidate_scales + pairs, listed)
        slope = tl.where(candidate_scale != 0, load(grad_cosines + pairs, listed), 0.0)
        radial += (
            slope * load(cosines + pairs, listed) * radial_factor(anchor_scale if order is None else candidate_scale)
        )
        other = load(other_rows + others[:, None] * D + d[None, :], (candidate_scale != 0)[:, None] & (d < D)[None, :])
        sums += (slope * anchor_scale * candidate_scale)[:, None] * other
    along = tl.sum(radial)
    store(grads + row * D + d, tl.sum(sums, 0) - tl.where(along == 0, 0.0, along * own), d < D)


def indexed_forward(
    anchors: Tensor, bank: Tensor, temperature: Tensor, others: Tensor | None, candidates: Tensor, out: IndexedLosses
) -> None:
    (A, C), (M, D) = candidates.shape, bank.shape
    results = (out.cosines, out.anchor_scales, out.candidate_scales)
    _cosine_kernel[(A * cdiv(C, 4),)](anchors, bank, candidates, *results, M, C, D, 4, block_for(D, 512), num_warps=2)
    _loss_kernel[(A,)](out.cosines, candidates, temperature, others, out.losses, out.slopes, M, C, 64, num_warps=1)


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
    out: IndexedGrads,
) -> None:
    C, (M, D) = candidates.shape[1], bank.shape
    pairs = (candidates, grad_cosines, cosines, anchor_scales, candidate_scales)
    block = block_for(D, 1024 // bank.itemsize)

    def sum_pairs(own: Tensor, other: Tensor, order: Tensor | None, bounds: Tensor | None, grads: Tensor) -> None:
        sizes = (M, C, D, bank.itemsize // 2, block)
        _gradient_kernel[len(own), cdiv(D, block)](own, other, *pairs, order, bounds, grads, *sizes, num_warps=1)

    if want_anchors:
        sum_pairs(anchors, bank, None, None, out.anchors)
    if want_bank:
        sum_pairs(bank, anchors, *group_by(candidates, M), out.bank)

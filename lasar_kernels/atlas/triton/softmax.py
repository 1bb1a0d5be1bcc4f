"""Softmax over the codes, and its gradient, for scores that a matrix product has left in memory."""

from collections.abc import Iterator

import torch
import triton
import triton.language as tl
from torch import Tensor

from lasar_kernels.triton_common.arithmetic import INF, load, narrow, softmax_step, store, widen
from lasar_kernels.triton_common.device import block_for, cdiv, current_gpu

_TILE = 4096


def row_spans(rows: int, scores_a_row: int) -> Iterator[slice]:
    """Runs of rows that keep the scores in bounded memory, yet give every multiprocessor whole tiles."""
    step = max(1, current_gpu().multiprocessors * 1024 // scores_a_row) * 128
    for start in range(0, rows, step):
        yield slice(start, min(start + step, rows))


@triton.jit
def _logits(
    scores: tl.tensor,
    offsets: tl.tensor,
    scale: tl.tensor,
    r: tl.tensor,
    k: tl.tensor,
    kept: tl.tensor,
    K: tl.constexpr,
) -> tl.tensor:
    logits = load(scores + r[:, None] * K + k[None, :], kept[:, None] & (k < K)[None, :])
    if offsets is not None:
        logits -= load(offsets + k, k < K)[None, :]
    return tl.where((k < K)[None, :], logits * scale, -INF)


@triton.jit
def _add_to(column_sums: tl.tensor, k: tl.tensor, tile: tl.tensor, first: tl.tensor, K: tl.constexpr) -> None:
    """Keep this program's own row of `column_sums` up to date."""
    if column_sums is not None:
        cells = column_sums + tl.program_id(0).to(tl.int64) * K + k
        tl.debug_barrier()  # Threads may read what others wrote for the previous block.
        sums = load(cells, (k < K) & ~first) + tl.sum(tile, 0)
        tl.debug_barrier()
        tl.store(cells, sums, k < K)


@triton.jit(do_not_specialize=["R"])
def _softmax_kernel(
    scores: tl.tensor,
    offsets: tl.tensor,
    mask: tl.tensor,
    weights: tl.tensor,
    log_partition: tl.tensor,
    column_sums: tl.tensor,
    scale: tl.float32,
    R: tl.int64,
    K: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """weights = softmax(scale · (scores − offsets)), 0 in masked rows. A program owns blocks of BLOCK_R rows."""
    for block in range(tl.program_id(0), tl.cdiv(R, BLOCK_R), tl.num_programs(0)):
        r = tl.cast(block, tl.int64) * BLOCK_R + tl.arange(0, BLOCK_R)
        kept = r < R
        if mask is not None:
            kept &= tl.load(mask + r, kept, 0) != 0
        peak, total = tl.full((BLOCK_R,), -INF, tl.float32), tl.zeros((BLOCK_R,), tl.float32)
        tile = tl.zeros((BLOCK_R, BLOCK_K), tl.float32)
        for start in range(0, K, BLOCK_K):
            logits = _logits(scores, offsets, scale, r, start + tl.arange(0, BLOCK_K), kept, K)
            tile, _fade, peak, total = softmax_step(logits, peak, total, 1)
        if log_partition is not None:
            tl.store(log_partition + r, peak + tl.log(total), r < R)
        for start in range(0, K, BLOCK_K):
            k = start + tl.arange(0, BLOCK_K)
            if K > BLOCK_K:
                tile = tl.exp(_logits(scores, offsets, scale, r, k, kept, K) - peak[:, None])
            shares = tl.where(kept[:, None], tile * (1 / total)[:, None], 0.0)
            if weights is not None:
                store(weights + r[:, None] * K + k[None, :], shares, (r < R)[:, None] & (k < K)[None, :])
            _add_to(column_sums, k, shares, tl.program_id(0) == block, K)


@triton.jit(do_not_specialize=["R"])
def _softmax_gradient_kernel(
    weights: tl.tensor,
    pulls: tl.tensor,
    slopes: tl.tensor,
    column_sums: tl.tensor,
    scale: tl.float32,
    R: tl.int64,
    K: tl.constexpr,
    PULL_STRIDE: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """slopes = scale · p (pull − Σ p·pull / Σ p). A program owns blocks of BLOCK_R rows.

    Dividing by Σ p, and summing the columns as rounded, lets the rounding of half weights cancel in what follows.
    """
    for block in range(tl.program_id(0), tl.cdiv(R, BLOCK_R), tl.num_programs(0)):
        r = tl.cast(block, tl.int64) * BLOCK_R + tl.arange(0, BLOCK_R)[:, None]
        pulled, total = tl.zeros((BLOCK_R, 1), tl.float32), tl.zeros((BLOCK_R, 1), tl.float32)
        p, pull = tl.zeros((BLOCK_R, BLOCK_K), tl.float32), tl.zeros((BLOCK_R, BLOCK_K), tl.float32)
        for start in range(0, K, BLOCK_K):
            k = start + tl.arange(0, BLOCK_K)
            inside = (r < R) & (k < K)
            p, pull = load(weights + r * K + k, inside), load(pulls + r * PULL_STRIDE + k, inside)
            pulled += tl.sum(p * pull, 1, keep_dims=True)
            total += tl.sum(p, 1, keep_dims=True)
        baseline = tl.where(total == 0, 0.0, pulled / total)
        for start in range(0, K, BLOCK_K):
            k = start + tl.arange(0, BLOCK_K)
            inside = (r < R) & (k < K)
            if K > BLOCK_K:
                p, pull = load(weights + r * K + k, inside), load(pulls + r * PULL_STRIDE + k, inside)
            rounded = narrow(scale * p * (pull - baseline), slopes.dtype.element_ty)
            tl.store(slopes + r * K + k, rounded, inside)
            _add_to(column_sums, k, widen(rounded), tl.program_id(0) == block, K)


def _parts(R: int, block_r: int) -> int:
    """Programs enough to fill the GPU, and few enough that their column sums are small."""
    return min(cdiv(R, block_r), 8 * current_gpu().multiprocessors)


def _tiling(scores: Tensor) -> tuple[int, int, int, int]:
    K = scores.shape[-1]
    block_k = block_for(K, 1024)
    return scores.numel() // K, K, min(64, _TILE // block_k), block_k


def softmax(scores: Tensor, scale: float, weights: Tensor, log_partition: Tensor | None) -> None:
    R, K, block_r, block_k = _tiling(scores)
    _softmax_kernel[(cdiv(R, block_r),)](
        scores, None, None, weights, log_partition, None, scale, R, K, block_r, block_k
    )


def summed_softmax(
    scores: Tensor, offsets: Tensor, scale: float, mask: Tensor | None, weights: Tensor | None
) -> Tensor:
    """Fill `weights`, if given, and return partial sums over the rows, [parts, K]."""
    R, K, block_r, block_k = _tiling(scores)
    sums = scores.new_empty(_parts(R, block_r), K)
    _softmax_kernel[(len(sums),)](scores, offsets, mask, weights, None, sums, scale, R, K, block_r, block_k)
    return sums


def softmax_gradient(
    weights: Tensor, pulls: Tensor, scale: float, *, summed: bool = False
) -> tuple[Tensor, Tensor | None]:
    """The slopes for `pulls` [K] or of `weights`' shape and, if `summed`, their partial sums over the rows."""
    R, K, block_r, block_k = _tiling(weights)
    slopes = torch.empty_like(weights)
    sums = pulls.new_empty(_parts(R, block_r), K) if summed else None
    _softmax_gradient_kernel[(cdiv(R, block_r) if sums is None else len(sums),)](
        weights, pulls, slopes, sums, scale, R, K, K if pulls.ndim > 1 else 0, block_r, block_k
    )
    return slopes, sums

"""The recurrences over frames, forward and backward, on per-frame vectors that are small beside the tokens.

A program is one warp, and owns BLOCK_D columns of one episode and head. It loads the next ROWS frames while it works
through the current ones. Frames are weighed by their "level", the log weight less frame · log decay, so that decay
needs no further thought.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lasar_kernels.pooling.pool import Pooled
from lasar_kernels.triton_common.arithmetic import INF, finite_or_zero, load, store, widen
from lasar_kernels.triton_common.device import INTERPRETED, block_for, cdiv

_ROWS = 2 if INTERPRETED else 8
_COLUMNS = 1024 if INTERPRETED else 128


@triton.jit
def _weigh(level: tl.tensor, base: tl.tensor) -> tl.tuple:
    """exp(level − base), the factor on earlier sums, and the new base.

    The base moves seldom, so that the rounding of that factor does not pile up over a long episode.
    """
    moved = level > base + 4
    fade = tl.where(moved, tl.exp((base - level).to(tl.float32)), 1.0)
    base = tl.where(moved, level, base)
    return tl.exp((level - finite_or_zero(base)).to(tl.float32)), fade, base


@triton.jit
def _fetch(
    array: tl.tensor,
    columns: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tuple:
    """ROWS of the `count` rows that start at `array` and lie STRIDE apart."""
    rows = ()
    for offset in tl.static_range(ROWS):
        row = tl.cast(first + offset, tl.int64)
        rows += (tl.load(array + row * STRIDE + columns, (row < count) & (columns < WIDTH), 0.0),)
    return rows


@triton.jit(do_not_specialize=["T", "splits"])
def _merge_kernel(
    means: tl.tensor,
    run_log_weights: tl.tensor,
    old_mean: tl.tensor,
    old_log_weight: tl.tensor,
    pooled: tl.tensor,
    unrounded: tl.tensor,
    log_weights: tl.tensor,
    new_mean: tl.tensor,
    new_log_weight: tl.tensor,
    T: tl.int32,
    splits: tl.int32,
    log_decay: tl.float64,
    H: tl.constexpr,
    D: tl.constexpr,
    BLOCK_D: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Fold each run's mean into a running mean, in float64. The results may overwrite the means."""
    stream = tl.program_id(0).to(tl.int64)
    d, only = tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D), tl.zeros((), tl.int32)
    step, count = tl.full((), log_decay, tl.float64), T * splits
    source, target = stream // H * count * H + stream % H, stream // H * T * H + stream % H
    next_means = _fetch(means + source * D, d, 0, count, H * D, D, ROWS)
    next_weights = _fetch(run_log_weights + source, only, 0, count, H, 1, ROWS)
    if old_mean is None:
        mean, base = tl.zeros((BLOCK_D,), tl.float64), tl.full((), -INF, tl.float64)
    else:
        mean, base = tl.load(old_mean + stream * D + d, d < D, 0.0), tl.load(old_log_weight + stream) + step
    total = tl.where(base == -INF, 0.0, 1.0).to(tl.float64)
    decayed, split = tl.zeros((), tl.float64), tl.zeros((), tl.int32)

    for start in range(0, count, ROWS):
        run_means, run_weights = next_means, next_weights
        next_means = _fetch(means + source * D, d, start + ROWS, count, H * D, D, ROWS)
        next_weights = _fetch(run_log_weights + source, only, start + ROWS, count, H, 1, ROWS)
        for row in tl.static_range(ROWS):
            present = start + row < count
            weight, fade, base = _weigh(tl.where(present, run_weights[row] - decayed, -INF), base)
            total = total * fade + weight
            mean += tl.where(weight == 0, 0.0, weight / total.to(tl.float32)) * (widen(run_means[row]) - mean)

            closes_frame = present & (split == splits - 1)
            store(pooled + target * D + d, mean.to(tl.float32), closes_frame & (d < D))
            if unrounded is not None:
                store(unrounded + target * D + d, mean.to(tl.float32), closes_frame & (d < D))
            if log_weights is not None:
                log_weight = base + decayed + tl.log(total.to(tl.float32))
                tl.store(log_weights + target, log_weight, closes_frame & (tl.program_id(1) == 0))
            split = tl.where(closes_frame, 0, split + 1)
            target += tl.where(closes_frame, H, 0)
            decayed += tl.where(closes_frame, step, 0.0)

    tl.store(new_mean + stream * D + d, mean, d < D)
    tl.store(new_log_weight + stream, base + tl.log(total) + decayed - step, tl.program_id(1) == 0)


@triton.jit(do_not_specialize=["T"])
def _carry_kernel(
    grad_pooled: tl.tensor,
    pooled: tl.tensor,
    log_weights: tl.tensor,
    last_carried: tl.tensor,
    last_baseline: tl.tensor,
    carried: tl.tensor,
    baselines: tl.tensor,
    T: tl.int32,
    log_decay: tl.float64,
    H: tl.constexpr,
    D: tl.constexpr,
    BLOCK_D: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """carried = G and baselines = these columns' share of C: sums over the frames u ≥ t with exp(level_t − level_u)."""
    stream = tl.program_id(0).to(tl.int64)
    d, only = tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D), tl.zeros((), tl.int32)
    step = tl.full((), log_decay, tl.float64)
    last = (stream // H * T + T - 1) * H + stream % H
    next_grads = _fetch(grad_pooled + last * D, d, 0, T, -H * D, D, ROWS)
    next_pooled = _fetch(pooled + last * D, d, 0, T, -H * D, D, ROWS)
    next_weights = _fetch(log_weights + last, only, 0, T, -H, 1, ROWS)
    if last_carried is None:
        sums, baseline = tl.zeros((BLOCK_D,), tl.float32), tl.zeros((), tl.float32)
    else:
        sums, baseline = load(last_carried + stream * D + d, d < D), load(last_baseline + stream, tl.program_id(1) == 0)
    base = -next_weights[0]

    for start in range(0, T, ROWS):
        grads, frames, weights = next_grads, next_pooled, next_weights
        next_grads = _fetch(grad_pooled + last * D, d, start + ROWS, T, -H * D, D, ROWS)
        next_pooled = _fetch(pooled + last * D, d, start + ROWS, T, -H * D, D, ROWS)
        next_weights = _fetch(log_weights + last, only, start + ROWS, T, -H, 1, ROWS)
        for row in tl.static_range(ROWS):
            back = tl.cast(start + row, tl.int64)
            started = (back < T) & (weights[row] != -INF)  # Before an episode's first token nothing has weight.
            weight, fade, base = _weigh(tl.where(started, -weights[row] - back * step, -INF), base)
            sums = sums * fade + weight * widen(grads[row])
            baseline = baseline * fade + weight * tl.sum(widen(grads[row]) * frames[row])
            share, cell = tl.where(started, 1 / weight, 0.0), last - back * H
            tl.store(carried + cell * D + d, sums * share, (back < T) & (d < D))
            tl.store(baselines + cell * tl.num_programs(1) + tl.program_id(1), baseline * share, back < T)


def merge_runs(
    means: Tensor,
    run_log_weights: Tensor,
    mean: Tensor | None,
    log_weight: Tensor | None,
    log_decay: float,
    out: Pooled,
) -> None:
    """Fill all of `out` but the scores from the runs' `means` [B, T · splits, H, D], after the given state."""
    B, T, H, D = out.pooled.shape
    block = block_for(D, _COLUMNS, 32)
    saved = (tensor if tensor.numel() else None for tensor in (out.unrounded, out.log_weights))
    tensors = (means, run_log_weights, mean, log_weight, out.pooled, *saved, out.mean, out.log_weight)
    _merge_kernel[B * H, cdiv(D, block)](*tensors, T, means.shape[1] // T, log_decay, H, D, block, _ROWS, num_warps=1)


def carry_back(
    grad_pooled: Tensor,
    pooled: Tensor,
    log_weights: Tensor,
    last_carried: Tensor | None,
    last_baseline: Tensor | None,
    log_decay: float,
) -> tuple[Tensor, Tensor]:
    """G [B,T,H,D] and C [B,T,H]."""
    B, T, H, D = pooled.shape
    block = block_for(D, _COLUMNS, 32)
    carried, baselines = torch.empty_like(pooled), pooled.new_empty(B, T, H, cdiv(D, block))
    tensors = (grad_pooled, pooled, log_weights, last_carried, last_baseline, carried, baselines)
    _carry_kernel[B * H, cdiv(D, block)](*tensors, T, log_decay, H, D, block, _ROWS, num_warps=1)
    return carried, baselines.sum(-1)

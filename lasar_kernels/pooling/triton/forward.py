"""The forward pass: a softmax mean of each run of tokens, then a scan that merges the runs in order."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lasar_kernels.pooling.pool import Pooled
from lasar_kernels.pooling.triton.tiles import (
    HEADS,
    TOKENS,
    UNSPECIALISED,
    add_tile,
    frame_splits,
    kept_tokens,
    load_tile,
    load_vectors,
    piece_columns,
    score_tile,
    score_wide_tokens,
    tiling,
    token_layout,
    zero_vectors,
)
from lasar_kernels.triton_common.arithmetic import INF, dot, finite_or_zero, load, narrow, softmax_step, store
from lasar_kernels.triton_common.device import block_for, cdiv, current_gpu

_SCAN = {"ROWS": 16, "num_warps": 2}


@triton.jit(do_not_specialize=UNSPECIALISED)
def _mean_kernel(
    tokens: tl.tensor,
    T: tl.int32,
    batch_stride: tl.int64,
    frame_stride: tl.int64,
    token_stride: tl.int64,
    N: tl.constexpr,
    D: tl.constexpr,
    ALIGN: tl.constexpr,
    queries: tl.tensor,
    mask: tl.tensor,
    wide_scores: tl.tensor,
    saved_scores: tl.tensor,
    means: tl.tensor,
    log_weights: tl.tensor,
    splits: tl.int32,
    run: tl.int32,
    H: tl.constexpr,
    SHAPE: tl.tuple,
) -> None:
    """means = Σ softmax(s)·x and log_weights = log Σ exp s, over one run of a frame's tokens.

    A program owns a run, for one group of heads and one slab of the width.
    """
    groups: tl.constexpr = (H + HEADS - 1) // HEADS
    item = tl.program_id(0).to(tl.int64) // groups
    heads = tl.program_id(0) % groups * HEADS + tl.arange(0, HEADS)
    first = 0 if wide_scores is None else tl.program_id(1) * (SHAPE[0] * SHAPE[1] * SHAPE[2])
    frame, start = item // splits, (item % splits).to(tl.int32) * run
    end = tl.minimum(start + run, N)
    tokens += (frame // T * batch_stride + frame % T * frame_stride) * ALIGN
    if wide_scores is None:
        vectors = load_vectors(queries, heads, H, D, SHAPE)

    sums = zero_vectors(SHAPE)
    peak = tl.full((HEADS,), -INF, tl.float32)
    total = tl.zeros((HEADS,), tl.float32)
    for tile_start in range(start, end, TOKENS):
        n = tile_start + tl.arange(0, TOKENS)
        kept = kept_tokens(mask, frame, n, end, N)
        tile = load_tile(tokens + n * token_stride * ALIGN, kept, D, first, SHAPE)
        cells, inside = (frame * H + heads[None, :]) * N + n[:, None], (n < end)[:, None] & (heads < H)[None, :]
        scores = score_tile(tile, vectors, SHAPE) if wide_scores is None else load(wide_scores + cells, inside)
        scores = tl.where(kept[:, None], scores, -INF)
        weights, fade, peak, total = softmax_step(scores, peak, total, 0)
        if saved_scores is None:
            weights = narrow(weights, tokens.dtype.element_ty)  # Only a gradient would magnify this rounding.
        else:
            tl.store(saved_scores + cells, scores, inside & (first == 0))
        sums = add_tile(sums, fade[None, None, :], tile, weights, SHAPE)

    tl.store(log_weights + item * H + heads, finite_or_zero(peak) + tl.log(total), (heads < H) & (first == 0))
    share = tl.where(total == 0, 0.0, 1 / total)[None, None, :]
    for piece in tl.static_range(SHAPE[0]):
        columns = piece_columns(first, piece, SHAPE[1], SHAPE[2])[:, :, None]
        pointers = means + (item * H + heads[None, None, :]) * D + columns
        store(pointers, sums[piece] * share, (heads < H)[None, None, :] & (columns < D))


@triton.jit(do_not_specialize=["T", "splits"])
def _scan_kernel(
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
    """Merge the runs' means into every prefix, ROWS runs at a time by a triangular product.

    A program owns BLOCK_D columns of one episode and head, and may overwrite the means with its results. A run's
    "level" is its log weight less frame · log decay, so that decay needs no further thought. The past is float64.
    """
    stream = tl.program_id(0).to(tl.int64)
    batch, head = stream // H, stream % H
    d = tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)
    step = tl.full((), log_decay, tl.float64)
    if old_mean is None:
        past, past_level = tl.zeros((BLOCK_D,), tl.float64), tl.full((), -INF, tl.float64)
    else:
        past, past_level = tl.load(old_mean + stream * D + d, d < D, 0.0), tl.load(old_log_weight + stream) + step

    row = tl.arange(0, ROWS)
    for start in range(0, T * splits, ROWS):
        runs = start + row
        frames, present = runs // splits, runs < T * splits
        sources = (batch * T * splits + runs) * H + head
        levels = tl.load(run_log_weights + sources, present, -INF).to(tl.float64) - frames * step
        values = load(means + sources[:, None] * D + d[None, :], present[:, None] & (d < D)[None, :])

        causal = tl.where(row[None, :] <= row[:, None], levels[None, :], -INF)
        peaks = finite_or_zero(tl.maximum(tl.max(causal, 1), past_level))
        weights = tl.exp((causal - peaks[:, None]).to(tl.float32))
        past_weights = tl.exp((past_level - peaks).to(tl.float32))
        totals = tl.sum(weights, 1) + past_weights
        # 0 · NaN would carry a bad frame back in time, so it goes round the product.
        finite = tl.abs(values) < INF
        merged = dot(weights, tl.where(finite, values, 0.0), past_weights[:, None] * past.to(tl.float32)[None, :])
        spoiled = row[:, None] >= tl.min(tl.where(finite, ROWS, row[:, None]), 0)[None, :]
        merged = tl.where(spoiled, INF - INF, merged * tl.where(totals == 0, 0.0, 1 / totals)[:, None])

        targets, closes_frame = (batch * T + frames) * H + head, present & (runs % splits == splits - 1)
        cells, inside = targets[:, None] * D + d[None, :], closes_frame[:, None] & (d < D)[None, :]
        store(pooled + cells, merged, inside)
        if unrounded is not None:
            tl.store(unrounded + cells, merged, inside)
        if log_weights is not None:
            frame_log_weights = peaks + tl.log(totals) + frames * step
            tl.store(log_weights + targets, frame_log_weights, closes_frame & (tl.program_id(1) == 0))

        peak = finite_or_zero(tl.maximum(tl.max(levels, 0), past_level))
        last_weights = tl.exp((levels - peak).to(tl.float32))
        past_weight = tl.exp(past_level - peak)
        total = past_weight + tl.sum(last_weights, 0)
        past = (past_weight * past + tl.sum(last_weights[:, None] * values, 0)) * tl.where(total == 0, 0.0, 1 / total)
        past_level = peak + tl.log(total)

    tl.store(new_mean + stream * D + d, past, d < D)
    tl.store(new_log_weight + stream, past_level + (T - 1) * step, tl.program_id(1) == 0)


def pool_forward(
    tokens: Tensor,
    queries: Tensor,
    mean: Tensor | None,
    log_weight: Tensor | None,
    mask: Tensor | None,
    log_decay: float,
    save: bool,
    out: Pooled,
) -> None:
    (B, T, N, D), H = tokens.shape, len(queries)
    gpu = current_gpu()
    slabs, options = tiling(D, tokens.dtype, gpu)
    groups = cdiv(H, HEADS.value)
    splits, run = frame_splits(B * T * groups * slabs, N, 2 * gpu.multiprocessors)
    unrounded = out.unrounded if out.unrounded.numel() else None
    means = out.pooled if unrounded is None else unrounded
    if splits > 1:
        means = means.new_empty(B, T * splits, H, D)
    run_log_weights = tokens.new_empty(B, T * splits, H, dtype=torch.float32)

    scores = (score_wide_tokens(tokens, queries) if slabs > 1 else None, out.scores if save else None)
    _mean_kernel[B * T * splits * groups, slabs](
        *token_layout(tokens), queries, mask, *scores, means, run_log_weights, splits, run, H, **options
    )
    block = block_for(D, 128)
    results = (out.pooled, unrounded, out.log_weights if save else None, out.mean, out.log_weight)
    _scan_kernel[B * H, cdiv(D, block)](
        means, run_log_weights, mean, log_weight, *results, T, splits, log_decay, H, D, block, **_SCAN
    )

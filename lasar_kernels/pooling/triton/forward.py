"""The forward pass: a softmax mean of each run of tokens, then a scan that merges the runs in order."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lasar_kernels.pooling.pool import Pooled
from lasar_kernels.pooling.triton.scans import merge_runs
from lasar_kernels.pooling.triton.tiles import (
    HEADS,
    TOKENS,
    UNSPECIALISED,
    add_tile,
    frame_splits,
    hold_vectors,
    kept_tokens,
    load_tile,
    score_tile,
    store_sums,
    tiling,
    token_layout,
    zero_sums,
)
from lasar_kernels.pooling.triton.wide import score_wide_tokens
from lasar_kernels.triton_common.arithmetic import INF, finite_or_zero, load, narrow, softmax_step
from lasar_kernels.triton_common.device import cdiv, current_gpu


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
    STAGES: tl.constexpr,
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
        held = hold_vectors(queries, heads, H, D, tokens.dtype.element_ty, SHAPE)

    sums = zero_sums(SHAPE)
    peak = tl.full((HEADS,), -INF, tl.float32)
    total = tl.zeros((HEADS,), tl.float32)
    for tile_start in tl.range(start, end, TOKENS, num_stages=STAGES):
        n = tile_start + tl.arange(0, TOKENS)
        kept = kept_tokens(mask, frame, n, end, N)
        rows = tokens + n.to(tl.int64) * token_stride * ALIGN
        tile = load_tile(rows, kept, D, first, SHAPE)
        cells, inside = (frame * H + heads[None, :]) * N + n[:, None], (n < end)[:, None] & (heads < H)[None, :]
        scores = (
            score_tile(tile, held, rows, kept, queries, heads, H, D, SHAPE)
            if wide_scores is None
            else load(wide_scores + cells, inside)
        )
        scores = tl.where(kept[:, None], scores, -INF)
        weights, fade, peak, total = softmax_step(scores, peak, total, 0)
        if saved_scores is None:
            weights = narrow(weights, tokens.dtype.element_ty)  # Only a gradient would magnify this rounding.
        else:
            tl.store(saved_scores + cells, scores, inside & (first == 0))
        sums = add_tile(sums, fade, weights, tile, rows, kept, D, first, SHAPE)

    tl.store(log_weights + item * H + heads, finite_or_zero(peak) + tl.log(total), (heads < H) & (first == 0))
    store_sums(means + item * H * D, sums, tl.where(total == 0, 0.0, 1 / total), heads, first, H, D, SHAPE)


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
    slabs, options = tiling(D, tokens.itemsize)
    groups = cdiv(H, HEADS.value)
    splits, run = frame_splits(B * T * groups * slabs, N, 2 * gpu.multiprocessors)
    means = out.unrounded if out.unrounded.numel() else out.pooled
    if splits > 1:
        means = means.new_empty(B, T * splits, H, D)
    run_log_weights = tokens.new_empty(B, T * splits, H, dtype=torch.float32)

    scores = (score_wide_tokens(tokens, queries) if slabs > 1 else None, out.scores if save else None)
    _mean_kernel[B * T * splits * groups, slabs](
        *token_layout(tokens), queries, mask, *scores, means, run_log_weights, splits, run, H, **options
    )
    merge_runs(means, run_log_weights, mean, log_weight, log_decay, out)

"""The backward pass: a reverse scan for G and C, one read of the tokens for ds and dq, and one write of dx."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lasar_kernels.pooling.pool import PoolGrads
from lasar_kernels.pooling.triton.scans import carry_back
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
from lasar_kernels.triton_common.arithmetic import INF, dot, dot_unrounded, finite_or_zero, load, store
from lasar_kernels.triton_common.device import block_for, cdiv, current_gpu


@triton.jit(do_not_specialize=UNSPECIALISED)
def _score_gradient_kernel(
    tokens: tl.tensor,
    T: tl.int32,
    batch_stride: tl.int64,
    frame_stride: tl.int64,
    token_stride: tl.int64,
    N: tl.constexpr,
    D: tl.constexpr,
    ALIGN: tl.constexpr,
    mask: tl.tensor,
    scores: tl.tensor,
    log_weights: tl.tensor,
    carried: tl.tensor,
    baselines: tl.tensor,
    wide_products: tl.tensor,
    coefficients: tl.tensor,
    query_sums: tl.tensor,
    splits: tl.int32,
    run: tl.int32,
    items: tl.int64,
    H: tl.constexpr,
    SHAPE: tl.tuple,
    STAGES: tl.constexpr,
) -> None:
    """ds = w (x·G − C), and a partial dq = Σ ds·x. `coefficients` [frames, groups, N, 2·HEADS] takes w and ds.

    A program owns one group of heads and one slab of the width, and walks over its share of the runs.
    """
    group = tl.program_id(1)
    heads = group * HEADS + tl.arange(0, HEADS)
    first = 0 if wide_products is None else tl.program_id(2) * (SHAPE[0] * SHAPE[1] * SHAPE[2])
    sums, ones = zero_sums(SHAPE), tl.full((HEADS,), 1.0, tl.float32)
    # In float32 no registers are left for values hoisted out of the loops.
    crowded: tl.constexpr = tokens.dtype.element_ty == tl.float32
    for index in tl.range(tl.program_id(0), items, tl.num_programs(0), disable_licm=crowded):
        item = tl.cast(index, tl.int64)
        frame = item // splits
        episode = frame // T
        # Remainders by subtraction: with `%`, Triton 3.9 spills a register.
        start = (item - frame * splits).to(tl.int32) * run
        end = tl.minimum(start + run, N)
        origin = tokens + (episode * batch_stride + (frame - episode * T) * frame_stride) * ALIGN
        log_weight = finite_or_zero(tl.load(log_weights + frame * H + heads, heads < H, 0.0))
        baseline = load(baselines + frame * H + heads, heads < H)
        if wide_products is None:
            held = hold_vectors(carried + frame * H * D, heads, H, D, tokens.dtype.element_ty, SHAPE)
        for tile_start in tl.range(start, end, TOKENS, num_stages=STAGES, disable_licm=crowded):
            n = tile_start + tl.arange(0, TOKENS)
            kept = kept_tokens(mask, frame, n, end, N)
            rows = origin + n.to(tl.int64) * token_stride * ALIGN
            tile = load_tile(rows, kept, D, first, SHAPE)
            cells, inside = (frame * H + heads[None, :]) * N + n[:, None], kept[:, None] & (heads < H)[None, :]
            products = (
                score_tile(tile, held, rows, kept, carried + frame * H * D, heads, H, D, SHAPE)
                if wide_products is None
                else load(wide_products + cells, inside)
            )
            weights = tl.exp((tl.load(scores + cells, inside, -INF) - log_weight[None, :]).to(tl.float32))
            slopes = tl.where(inside, weights * (products - baseline[None, :]), 0.0)
            if coefficients is not None:
                first_slots = ((frame * tl.num_programs(1) + group) * N + n) * (2 * HEADS)
                slots = first_slots[:, None] + tl.arange(0, HEADS)[None, :]
                tl.store(coefficients + slots, weights, (n < end)[:, None] & (first == 0))
                tl.store(coefficients + slots + HEADS, slopes, (n < end)[:, None] & (first == 0))
            sums = add_tile(sums, ones, slopes, tile, rows, kept, D, first, SHAPE)

    store_sums(query_sums + tl.program_id(0).to(tl.int64) * H * D, sums, ones, heads, first, H, D, SHAPE)


@triton.jit
def _token_gradient_kernel(
    coefficients: tl.tensor,
    carried: tl.tensor,
    queries: tl.tensor,
    mask: tl.tensor,
    grad_tokens: tl.tensor,
    N: tl.constexpr,
    H: tl.constexpr,
    D: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """dx = [w, ds] · [G; q]. A program owns BLOCK_D columns of one frame."""
    blocks: tl.constexpr = (D + BLOCK_D - 1) // BLOCK_D
    groups: tl.constexpr = (H + HEADS - 1) // HEADS
    frame = tl.program_id(0).to(tl.int64) // blocks
    d = tl.program_id(0) % blocks * BLOCK_D + tl.arange(0, BLOCK_D)
    slot = tl.arange(0, 2 * HEADS)
    if groups == 1:
        basis = _basis(carried + frame * H * D, queries, 0, d, H, D)
    for start in range(0, N, BLOCK_N):
        n = start + tl.arange(0, BLOCK_N)
        total = tl.zeros((BLOCK_N, BLOCK_D), tl.float32)
        for group in range(groups):
            slots = ((frame * groups + group) * N + n[:, None]) * (2 * HEADS) + slot[None, :]
            vectors = basis if groups == 1 else _basis(carried + frame * H * D, queries, group, d, H, D)
            factors = load(coefficients + slots, (n < N)[:, None])
            if grad_tokens.dtype.element_ty == tl.float32:
                total = dot_unrounded(factors, vectors, total)
            else:
                total = dot(factors, vectors, total)
        if mask is not None:
            total = tl.where(kept_tokens(mask, frame, n, N, N)[:, None], total, 0.0)
        store(grad_tokens + (frame * N + n[:, None]) * D + d[None, :], total, (n < N)[:, None] & (d < D)[None, :])


@triton.jit
def _basis(
    carried: tl.tensor, queries: tl.tensor, group: tl.tensor, d: tl.tensor, H: tl.constexpr, D: tl.constexpr
) -> tl.tensor:
    """[G; q] for one group of heads."""
    slot = tl.arange(0, 2 * HEADS)[:, None]
    heads = group * HEADS + slot % HEADS
    cells, inside = heads * D + d[None, :], (heads < H) & (d < D)[None, :]
    return load(carried + cells, inside & (slot < HEADS)) + load(queries + cells, inside & (slot >= HEADS))


def pool_backward(
    tokens: Tensor,
    queries: Tensor,
    mask: Tensor | None,
    scores: Tensor,
    log_weights: Tensor,
    pooled: Tensor,
    grad_pooled: Tensor,
    last_carried: Tensor | None,
    last_baseline: Tensor | None,
    mean: Tensor | None,
    log_weight: Tensor | None,
    grad_log_weight: Tensor | None,
    log_decay: float,
    want_tokens: bool,
    want_state: bool,
    out: PoolGrads,
) -> None:
    (B, T, N, D), H = tokens.shape, len(queries)
    carried, baselines = carry_back(grad_pooled, pooled, log_weights, last_carried, last_baseline, log_decay)
    if want_state:
        out.carried.copy_(carried[:, 0])
        out.baseline.copy_(baselines[:, 0])

    gpu = current_gpu()
    slabs, options = tiling(D, tokens.itemsize)
    groups = cdiv(H, HEADS.value)
    programs = cdiv(8 * gpu.multiprocessors, groups * slabs * options["num_warps"])
    splits, run = frame_splits(B * T, N, programs)
    items = B * T * splits
    query_sums = pooled.new_empty(min(items, programs), H, D)
    coefficients = pooled.new_empty(B * T, groups, N, 2 * HEADS.value) if want_tokens else None
    inputs = (mask, scores, log_weights, carried, baselines, score_wide_tokens(tokens, carried) if slabs > 1 else None)
    _score_gradient_kernel[len(query_sums), groups, slabs](
        *token_layout(tokens), *inputs, coefficients, query_sums, splits, run, items, H, **options
    )
    torch.sum(query_sums, 0, out=out.queries)
    if want_tokens:
        block = block_for(D, 128)
        _token_gradient_kernel[(B * T * cdiv(D, block),)](
            coefficients, carried, queries, mask, out.tokens, N, H, D, block, BLOCK_N=32
        )

"""The backward pass: a reverse scan for G and C, one read of the tokens for ds and dq, and one write of dx."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lasar_kernels.pooling.pool import PoolGrads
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
from lasar_kernels.triton_common.arithmetic import INF, dot, finite_or_zero, load, store
from lasar_kernels.triton_common.device import block_for, cdiv, current_gpu

_SCAN = {"ROWS": 16, "num_warps": 2}
_WRITE = {"BLOCK_N": 32, "num_warps": 4}
_WRITE_COLUMNS = 128
_PROGRAMS_PER_SM = 2


@triton.jit(do_not_specialize=["T"])
def _reverse_scan_kernel(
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
    """carried = G and baselines = C, ROWS frames at a time by a triangular product.

    A program owns BLOCK_D columns of one episode and head, and writes their share of C. Frame u passes
    exp(level_t − level_u) of its gradient back to frame t, where level_t = L_t − t · log decay.
    """
    stream = tl.program_id(0).to(tl.int64)
    origin = stream // H * T * H + stream % H
    d = tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)
    step = tl.full((), log_decay, tl.float64)
    if last_carried is None:
        future, future_baseline = tl.zeros((BLOCK_D,), tl.float32), tl.zeros((), tl.float32)
    else:
        future = load(last_carried + stream * D + d, d < D)
        future_baseline = load(last_baseline + stream, tl.program_id(1) == 0)

    row = tl.arange(0, ROWS)
    for done in range(0, T, ROWS):
        t = T - 1 - done - row
        cells, inside = origin + t.to(tl.int64) * H, (t >= 0)[:, None] & (d < D)[None, :]
        levels = tl.load(log_weights + cells, t >= 0, -INF) - t * step
        future_frame = tl.minimum(T - done, T - 1)
        future_level = tl.load(log_weights + origin + future_frame.to(tl.int64) * H) - future_frame * step
        gaps = (levels[:, None] - finite_or_zero(levels)[None, :]).to(tl.float32)
        shares = tl.where(row[None, :] <= row[:, None], tl.exp(gaps), 0.0)
        future_shares = tl.exp((levels - finite_or_zero(future_level)).to(tl.float32))

        grads = load(grad_pooled + cells[:, None] * D + d[None, :], inside)
        products = tl.sum(grads * load(pooled + cells[:, None] * D + d[None, :], inside), 1)
        sums = dot(shares, grads, future_shares[:, None] * future[None, :])
        baseline = tl.sum(shares * products[None, :], 1) + future_shares * future_baseline
        tl.store(carried + cells[:, None] * D + d[None, :], sums, inside)
        tl.store(baselines + cells * tl.num_programs(1) + tl.program_id(1), baseline, t >= 0)
        future = tl.sum(tl.where((row == ROWS - 1)[:, None], sums, 0.0), 0)
        future_baseline = tl.sum(tl.where(row == ROWS - 1, baseline, 0.0), 0)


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
) -> None:
    """ds = w (x·G − C), and a partial dq = Σ ds·x. `coefficients` [frames, groups, N, 2·HEADS] takes w and ds.

    A program owns one group of heads and one slab of the width, and walks over its share of the runs.
    """
    group = tl.program_id(1)
    heads = group * HEADS + tl.arange(0, HEADS)
    first = 0 if wide_products is None else tl.program_id(2) * (SHAPE[0] * SHAPE[1] * SHAPE[2])
    sums = zero_vectors(SHAPE)
    for index in range(tl.program_id(0), items, tl.num_programs(0)):
        item = tl.cast(index, tl.int64)
        frame, start = item // splits, (item % splits).to(tl.int32) * run
        end = tl.minimum(start + run, N)
        rows = tokens + (frame // T * batch_stride + frame % T * frame_stride) * ALIGN
        log_weight = finite_or_zero(tl.load(log_weights + frame * H + heads, heads < H, 0.0))
        baseline = load(baselines + frame * H + heads, heads < H)
        if wide_products is None:
            vectors = load_vectors(carried + frame * H * D, heads, H, D, SHAPE)
        for tile_start in range(start, end, TOKENS):
            n = tile_start + tl.arange(0, TOKENS)
            kept = kept_tokens(mask, frame, n, end, N)
            tile = load_tile(rows + n * token_stride * ALIGN, kept, D, first, SHAPE)
            cells, inside = (frame * H + heads[None, :]) * N + n[:, None], kept[:, None] & (heads < H)[None, :]
            weights = tl.exp((tl.load(scores + cells, inside, -INF) - log_weight[None, :]).to(tl.float32))
            products = (
                score_tile(tile, vectors, SHAPE) if wide_products is None else load(wide_products + cells, inside)
            )
            slopes = tl.where(inside, weights * (products - baseline[None, :]), 0.0)
            sums = add_tile(sums, 1.0, tile, slopes, SHAPE)
            if coefficients is not None:
                slots = ((frame * tl.num_programs(1) + group) * N + n[:, None]) * (2 * HEADS) + tl.arange(0, HEADS)[
                    None, :
                ]
                tl.store(coefficients + slots, weights, (n < end)[:, None] & (first == 0))
                tl.store(coefficients + slots + HEADS, slopes, (n < end)[:, None] & (first == 0))

    for piece in tl.static_range(SHAPE[0]):
        columns = piece_columns(first, piece, SHAPE[1], SHAPE[2])[:, :, None]
        pointers = query_sums + (tl.program_id(0).to(tl.int64) * H + heads[None, None, :]) * D + columns
        tl.store(pointers, sums[piece], (heads < H)[None, None, :] & (columns < D))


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
    precision: tl.constexpr = "tf32x3" if grad_tokens.dtype.element_ty == tl.float32 else "tf32"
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
            total = dot(load(coefficients + slots, (n < N)[:, None]), vectors, total, precision)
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
    log_decay: float,
    want_tokens: bool,
    want_state: bool,
    out: PoolGrads,
) -> None:
    (B, T, N, D), H = tokens.shape, len(queries)
    block = block_for(D, 128)
    carried, baselines = torch.empty_like(pooled), pooled.new_empty(B, T, H, cdiv(D, block))
    last = (last_carried, last_baseline)
    _reverse_scan_kernel[B * H, cdiv(D, block)](
        grad_pooled, pooled, log_weights, *last, carried, baselines, T, log_decay, H, D, block, **_SCAN
    )
    baselines = baselines.sum(-1)
    if want_state:
        out.carried.copy_(carried[:, 0])
        out.baseline.copy_(baselines[:, 0])

    gpu = current_gpu()
    slabs, options = tiling(D, tokens.dtype, gpu)
    groups = cdiv(H, HEADS.value)
    programs = cdiv(_PROGRAMS_PER_SM * gpu.multiprocessors * 4, groups * slabs * options["num_warps"])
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
        block = block_for(D, _WRITE_COLUMNS)
        _token_gradient_kernel[(B * T * cdiv(D, block),)](
            coefficients, carried, queries, mask, out.tokens, N, H, D, block, **_WRITE
        )

"""Fused attention for heads that fit in registers: the scores never reach memory.

A head's columns are held as one or two blocks whose WIDTHS are powers of two, so 144 costs 128 + 16 and not 256. All
rows share the atlas, so its gradient is summed over parts of the rows, in a fixed order.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from lasar_kernels.atlas.attention import Attended, AttentionGrads
from lasar_kernels.triton_common.arithmetic import INF, dot, load, narrow, store, widen
from lasar_kernels.triton_common.device import Gpu, block_for, cdiv, current_gpu

WIDEST = 192
_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _cells(matrix: tl.tensor, rows: tl.tensor, count: tl.tensor, block: tl.constexpr, HEAD: tl.tuple) -> tl.tuple:
    """Pointers and mask of one block. HEAD is (heads, head width, *WIDTHS); `matrix` points at the head."""
    columns = tl.arange(0, HEAD[2 + block])[None, :] + block * HEAD[2]
    return matrix + rows[:, None].to(tl.int64) * (HEAD[0] * HEAD[1]) + columns, (rows < count)[:, None] & (
        columns < HEAD[1]
    )


@triton.jit
def _load(matrix: tl.tensor, rows: tl.tensor, count: tl.tensor, HEAD: tl.tuple) -> tl.tuple:
    blocks = ()
    for block in tl.static_range(len(HEAD) - 2):
        pointers, inside = _cells(matrix, rows, count, block, HEAD)
        blocks += (tl.load(pointers, inside, 0.0),)
    return blocks


@triton.jit
def _store(
    matrix: tl.tensor, rows: tl.tensor, count: tl.tensor, blocks: tl.tuple, factor: tl.tensor, HEAD: tl.tuple
) -> None:
    for block in tl.static_range(len(HEAD) - 2):
        pointers, inside = _cells(matrix, rows, count, block, HEAD)
        store(pointers, blocks[block] * factor, inside)


@triton.jit
def _zeros(ROWS: tl.constexpr, HEAD: tl.tuple) -> tl.tuple:
    blocks = ()
    for block in tl.static_range(len(HEAD) - 2):
        blocks += (tl.zeros((ROWS, HEAD[2 + block]), tl.float32),)
    return blocks


@triton.jit
def _inner(a: tl.tuple, b: tl.tuple) -> tl.tensor:
    """a·bᵀ."""
    total = tl.zeros((a[0].shape[0], b[0].shape[0]), tl.float32)
    for block in tl.static_range(len(a)):
        total = dot(a[block], tl.trans(b[block]), total)
    return total


@triton.jit
def _mix(sums: tl.tuple, fade: tl.tensor, weights: tl.tensor, rows: tl.tuple) -> tl.tuple:
    """fade · sums + weights·rows."""
    rounded = narrow(weights, rows[0].dtype)
    updated = ()
    for block in tl.static_range(len(rows)):
        updated += (dot(rounded, rows[block], sums[block] * fade),)
    return updated


@triton.jit(do_not_specialize=["R"])
def _forward_kernel(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    output: tl.tensor,
    log_partition: tl.tensor,
    scale: tl.float32,
    R: tl.int32,
    K: tl.constexpr,
    HEAD: tl.tuple,
    BLOCK_R: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """An online softmax over the codes. A program owns BLOCK_R rows of one head."""
    head = tl.program_id(0) % HEAD[0]
    r = tl.program_id(0) // HEAD[0] * BLOCK_R + tl.arange(0, BLOCK_R)
    q = _load(query + head * HEAD[1], r, R, HEAD)
    sums = _zeros(BLOCK_R, HEAD)
    peak, total = tl.full((BLOCK_R,), -INF, tl.float32), tl.zeros((BLOCK_R,), tl.float32)
    for start in range(0, K, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        scores = _inner(q, _load(keys + head * HEAD[1], k, K, HEAD)) * (scale * _LOG2_E)
        if K % BLOCK_K != 0:
            scores = tl.where((k < K)[None, :], scores, -INF)
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        peak, total = new_peak, total * fade + tl.sum(weights, 1)
        sums = _mix(sums, fade[:, None], weights, _load(values + head * HEAD[1], k, K, HEAD))
    _store(output + head * HEAD[1], r, R, sums, 1 / total[:, None], HEAD)
    tl.store(log_partition + r.to(tl.int64) * HEAD[0] + head, peak / _LOG2_E + tl.log(total), r < R)


@triton.jit(do_not_specialize=["R"])
def _query_gradient_kernel(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    log_partition: tl.tensor,
    grad_output: tl.tensor,
    baselines: tl.tensor,
    output: tl.tensor,
    grad_query: tl.tensor,
    scale: tl.float32,
    R: tl.int32,
    K: tl.constexpr,
    HEAD: tl.tuple,
    BLOCK_R: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """baselines = Σ P·dP and dQ = dS·K. A program owns BLOCK_R rows of one head."""
    head = tl.program_id(0) % HEAD[0]
    r = tl.program_id(0) // HEAD[0] * BLOCK_R + tl.arange(0, BLOCK_R)
    cells = r.to(tl.int64) * HEAD[0] + head
    grads, outputs = _load(grad_output + head * HEAD[1], r, R, HEAD), _load(output + head * HEAD[1], r, R, HEAD)
    baseline = tl.zeros((BLOCK_R,), tl.float32)
    for block in tl.static_range(len(grads)):
        baseline += tl.sum(widen(grads[block]) * widen(outputs[block]), 1)
    if grad_query is not None:
        q = _load(query + head * HEAD[1], r, R, HEAD)
        shift = load(log_partition + cells, r < R) * _LOG2_E
        sums = _zeros(BLOCK_R, HEAD)
        for start in range(0, K, BLOCK_K):
            k = start + tl.arange(0, BLOCK_K)
            key = _load(keys + head * HEAD[1], k, K, HEAD)
            weights = tl.exp2(_inner(q, key) * (scale * _LOG2_E) - shift[:, None])
            if K % BLOCK_K != 0:
                weights = tl.where((k < K)[None, :], weights, 0.0)
            pulls = _inner(grads, _load(values + head * HEAD[1], k, K, HEAD))
            sums = _mix(sums, 1.0, weights * (pulls - baseline[:, None]), key)
        _store(grad_query + head * HEAD[1], r, R, sums, scale, HEAD)
    tl.store(baselines + cells, baseline, r < R)


@triton.jit(do_not_specialize=["R"])
def _atlas_gradient_kernel(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    log_partition: tl.tensor,
    grad_output: tl.tensor,
    baselines: tl.tensor,
    grad_keys: tl.tensor,
    grad_values: tl.tensor,
    scale: tl.float32,
    R: tl.int32,
    K: tl.constexpr,
    HEAD: tl.tuple,
    BLOCK_R: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """dK = dSᵀ·Q and dV = Pᵀ·dO. A program owns BLOCK_K codes of one head, over one part of the rows."""
    head, part = tl.program_id(0) % HEAD[0], tl.program_id(1)
    k = tl.program_id(0) // HEAD[0] * BLOCK_K + tl.arange(0, BLOCK_K)
    key, value = _load(keys + head * HEAD[1], k, K, HEAD), _load(values + head * HEAD[1], k, K, HEAD)
    key_sums, value_sums = _zeros(BLOCK_K, HEAD), _zeros(BLOCK_K, HEAD)
    for start in range(part * BLOCK_R, R, tl.num_programs(1) * BLOCK_R):
        r = start + tl.arange(0, BLOCK_R)
        cells = r.to(tl.int64) * HEAD[0] + head
        q, grads = _load(query + head * HEAD[1], r, R, HEAD), _load(grad_output + head * HEAD[1], r, R, HEAD)
        shift = load(log_partition + cells, r < R) * _LOG2_E
        weights = tl.exp2(_inner(key, q) * (scale * _LOG2_E) - shift[None, :])
        value_sums = _mix(value_sums, 1.0, weights, grads)
        slopes = weights * (_inner(value, grads) - load(baselines + cells, r < R)[None, :])
        key_sums = _mix(key_sums, 1.0, slopes, q)
    origin = (part.to(tl.int64) * K * HEAD[0] + head) * HEAD[1]
    _store(grad_keys + origin, k, K, key_sums, scale, HEAD)
    _store(grad_values + origin, k, K, value_sums, 1.0, HEAD)


@functools.cache
def _head(heads: int, width: int) -> tuple[tl.constexpr, ...]:
    whole = block_for(width, 256)
    widths = [whole] if whole == 16 or width > whole * 3 // 4 else [whole // 2, block_for(width - whole // 2, 64)]
    return tuple(map(tl.constexpr, (heads, width, *widths)))


@functools.cache
def _tiles(gpu: Gpu, width: int) -> tuple[dict[str, int], ...]:
    """For the forward pass, the query's gradient and the atlas's."""
    names = ("BLOCK_R", "BLOCK_K", "num_warps", "num_stages")
    if gpu.is_hopper and width > 160:  # Shared memory holds fewer of these.
        tiles = ((128, 64, 8, 2), (64, 32, 4, 2), (32, 128, 8, 2))
    elif gpu.is_hopper:
        tiles = ((128, 128, 8, 2), (64, 64, 4, 2), (64, 128, 8, 3))
    else:
        tiles = ((128, 32, 8, 2), (64, 32, 4, 2), (16, 32, 4, 2))
    return tuple(dict(zip(names, tile, strict=True)) for tile in tiles)


def forward(query: Tensor, keys: Tensor, values: Tensor, heads: int, scale: float, out: Attended) -> None:
    R, (K, D) = len(query), keys.shape
    tiles = _tiles(current_gpu(), D // heads)[0]
    _forward_kernel[(cdiv(R, tiles["BLOCK_R"]) * heads,)](
        query, keys, values, out.output, out.log_partition, scale, R, K, _head(heads, D // heads), **tiles
    )


def backward(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    output: Tensor,
    log_partition: Tensor,
    grad_output: Tensor,
    scale: float,
    out: AttentionGrads,
) -> None:
    (R, heads), (K, D) = log_partition.shape, keys.shape
    gpu = current_gpu()
    _, query_tiles, atlas_tiles = _tiles(gpu, D // heads)
    inputs = (query, keys, values, log_partition, grad_output, torch.empty_like(log_partition))
    sizes = (scale, R, K, _head(heads, D // heads))
    _query_gradient_kernel[(cdiv(R, query_tiles["BLOCK_R"]) * heads,)](
        *inputs, output, out.query if out.query.numel() else None, *sizes, **query_tiles
    )
    if out.keys.numel():
        programs = cdiv(K, atlas_tiles["BLOCK_K"]) * heads
        parts = max(1, min(gpu.multiprocessors // programs, cdiv(R, 4 * atlas_tiles["BLOCK_R"])))
        sums = log_partition.new_empty(2, parts, K, D)
        _atlas_gradient_kernel[programs, parts](*inputs, *sums, *sizes, **atlas_tiles)
        torch.sum(sums[0], 0, out=out.keys)
        torch.sum(sums[1], 0, out=out.values)

"""Exact nearest codes: a tensor-core screen with a proven error bound, then float64 for the few codes inside it.

The nearest code has the greatest s = x·e − ‖e‖²/2. The screen multiplies by ê, the code rounded for the tensor
cores, and by Cauchy–Schwarz its s is wrong by at most

    ‖x‖ · (error · ‖e‖ + ‖e − ê‖) + 2⁻²¹ · ‖e‖²

where `error` covers the rounding of x and the accumulation, and the last term the other float32 steps. A code is
dropped only if its upper bound is below another's lower bound. NaN compares false, so overflow drops nothing.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lasar_kernels.atlas.lookup import Nearest
from lasar_kernels.triton_common.arithmetic import INF, dot, dot_split, load, split, widen
from lasar_kernels.triton_common.device import Gpu, block_for, cdiv, current_gpu, tf32_allowed

_WORD = tl.constexpr(32)  # Candidates are bits of 32-bit words.


class Codebook(NamedTuple):
    """Codes [K,D] made ready for the screen."""

    codes: Tensor
    centre: Tensor | None  # float32 [D], subtracted from codes and rows alike, which shrinks the bound
    planes: Tensor  # [1 or 2, K, D] in the rows' dtype, which sum to ê
    terms: Tensor  # float32 [2,K]: ‖e‖²/2, and the factor on ‖x‖ in the bound


@triton.jit
def _prepare_kernel(
    codes: tl.tensor,
    centre: tl.tensor,
    planes: tl.tensor,
    terms: tl.tensor,
    error: tl.float32,
    D: tl.constexpr,
    PLANES: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """A program owns one code."""
    code = tl.program_id(0).to(tl.int64)
    squares, lost = tl.zeros((BLOCK_D,), tl.float64), tl.zeros((BLOCK_D,), tl.float64)
    for start in range(0, D, BLOCK_D):
        d = start + tl.arange(0, BLOCK_D)
        e = load(codes + code * D + d, d < D)
        if centre is not None:
            e -= load(centre + d, d < D)
        squares += e.to(tl.float64) * e
        if planes is not None:
            high, low = split(e, planes.dtype.element_ty)
            if PLANES == 1 and high.dtype == tl.float32:
                high = split(e + low, tl.float32)[0]  # Rounds to nearest, which halves the bound.
            tl.store(planes + code * D + d, high, d < D)
            residual = (e - widen(high)).to(tl.float64)
            if PLANES == 2:
                tl.store(planes + (code + tl.num_programs(0)) * D + d, low, d < D)
                residual -= widen(low)
            lost += residual * residual
    square = tl.sum(squares)
    tl.store(terms + code, square / 2)
    tl.store(terms + tl.num_programs(0) + code, 1.01 * (error * tl.sqrt(square) + tl.sqrt(tl.sum(lost))))


@triton.jit(do_not_specialize=["R"])
def _screen_kernel(
    x: tl.tensor,
    centre: tl.tensor,
    planes: tl.tensor,
    terms: tl.tensor,
    candidates: tl.tensor,
    bounds: tl.tensor,
    scores: tl.tensor,
    R: tl.int64,
    K: tl.constexpr,
    D: tl.constexpr,
    PLANES: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """A program owns BLOCK_R rows and a block of codes.

    For each row it marks the codes that may be the block's best, and bounds the best's s from below and above.
    `scores`, if given, takes x·ê.
    """
    blocks: tl.constexpr = (K + BLOCK_K - 1) // BLOCK_K
    block = tl.program_id(0) % blocks
    r = (tl.program_id(0) // blocks).to(tl.int64) * BLOCK_R + tl.arange(0, BLOCK_R)
    k = block * BLOCK_K + tl.arange(0, BLOCK_K)
    # Rows and codes past the end repeat the last one, which spares the loads a mask.
    row_pointers = x + tl.minimum(r, R - 1)[:, None] * D
    code_pointers = planes + tl.minimum(k, K - 1)[None, :].to(tl.int64) * D
    products = tl.zeros((BLOCK_R, BLOCK_K), tl.float32)
    squares = tl.zeros((BLOCK_R, BLOCK_D), tl.float32)
    for start in range(0, D, BLOCK_D):
        d = start + tl.arange(0, BLOCK_D)
        inside = (d < D) | (D % BLOCK_D == 0)
        rows = tl.load(row_pointers + d[None, :], inside[None, :], 0.0)
        if rows.dtype == tl.float32:
            # Negated, which costs nothing beside the centring and sends the rows through registers.
            rows = (0.0 if centre is None else load(centre + d, inside)[None, :]) - rows
            squares += rows * rows
        else:
            # Loaded again: when a tile in shared memory has a second reader, Triton 3.6 refills its buffer while an
            # asynchronous product may still be reading it.
            again = tl.load(row_pointers + d[None, :], inside[None, :], 0.0, eviction_policy="evict_last")
            squares += widen(again) * widen(again)
        high = tl.load(code_pointers + d[:, None], inside[:, None], 0.0)
        if PLANES == 1:
            products = dot(rows, high, products)
        else:
            products = dot_split(
                rows, high, tl.load(code_pointers + K * D + d[:, None], inside[:, None], 0.0), products
            )
    if x.dtype.element_ty == tl.float32:
        products = -products
    if scores is not None:
        tl.store(scores + r[:, None] * K + k[None, :], products, (r < R)[:, None] & (k < K)[None, :])

    # The floors stand for products and squares that underflow.
    half_squares = tl.load(terms + k, k < K, 0.0)
    norms = tl.sqrt(tl.sum(squares, 1) + D * 1e-37)
    margin = norms * tl.max(tl.load(terms + K + k, k < K, 0.0)) + tl.max(half_squares) * 2.0**-20 + D * 1e-37
    s = products - tl.where(k < K, half_squares, INF)[None, :]
    best = tl.max(s, 1)
    dropped = (s < (best - 2 * margin)[:, None]) | (k >= K)[None, :]
    bits = tl.where(dropped, 0, (1 << (k % _WORD))[None, :])
    words = block * (BLOCK_K // _WORD) + tl.arange(0, BLOCK_K // _WORD)
    packed = tl.sum(tl.reshape(bits, (BLOCK_R, BLOCK_K // _WORD, _WORD)), 2)
    tl.store(candidates + r[:, None] * (blocks * BLOCK_K // _WORD) + words[None, :], packed, (r < R)[:, None])
    trusted = (tl.abs(best) < INF) & (margin < INF)
    tl.store(bounds + (r * blocks + block) * 2, tl.where(trusted, best - margin, -INF), r < R)
    tl.store(bounds + (r * blocks + block) * 2 + 1, tl.where(trusted, best + margin, INF), r < R)


@triton.jit
def _lowest_bit(words: tl.tensor) -> tl.tensor:
    """The position of the lowest set bit, read from the exponent of its value as a float."""
    return (((words & -words).to(tl.float32).to(tl.int32, bitcast=True) >> 23) & 0xFF) - 127


@triton.jit(do_not_specialize=["R"])
def _refine_kernel(
    x: tl.tensor,
    codes: tl.tensor,
    mask: tl.tensor,
    candidates: tl.tensor,
    bounds: tl.tensor,
    indices: tl.tensor,
    R: tl.int64,
    D: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_W: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """A program owns BLOCK_R rows. A lone candidate wins; rivals are measured in float64, in order of index."""
    words_a_row: tl.constexpr = BLOCKS * BLOCK_K // _WORD
    span: tl.constexpr = BLOCK_W * _WORD
    origin = tl.program_id(0).to(tl.int64) * BLOCK_R
    row, w = tl.arange(0, BLOCK_R), tl.arange(0, BLOCK_W)
    r = origin + row
    kept = r < R
    if mask is not None:
        kept &= tl.load(mask + r, kept, 0) != 0
    inside = kept[:, None] & (w < words_a_row)[None, :]
    block_bounds = bounds + (r[:, None] * BLOCKS + w[None, :] // (BLOCK_K // _WORD)) * 2
    floor = tl.max(tl.load(block_bounds, inside, -INF), 1)
    words = tl.load(candidates + r[:, None] * words_a_row + w[None, :], inside, 0)
    words = tl.where(tl.load(block_bounds + 1, inside, -INF) < floor[:, None], 0, words)

    winners = tl.min(tl.where(words != 0, w[None, :] * _WORD + _lowest_bit(words), span), 1)
    rivals = tl.sum((words != 0).to(tl.int32) + ((words & (words - 1)) != 0).to(tl.int32), 1) > 1
    words = tl.where(rivals[:, None], words, 0)
    least = tl.full((BLOCK_R,), INF, tl.float64)
    places = row[:, None] * span + w[None, :] * _WORD
    place = tl.min(tl.where(words != 0, places + _lowest_bit(words), BLOCK_R * span))
    while place < BLOCK_R * span:
        squares = tl.zeros((BLOCK_D,), tl.float64)
        for start in tl.range(0, D, BLOCK_D, loop_unroll_factor=5):
            d = start + tl.arange(0, BLOCK_D)
            gap = load(x + (origin + place // span) * D + d, d < D).to(tl.float64)
            gap -= load(codes + (place % span).to(tl.int64) * D + d, d < D).to(tl.float64)
            squares += gap * gap
        distance = tl.sum(squares)
        better = (row == place // span) & (distance < least)
        least, winners = tl.where(better, distance, least), tl.where(better, place % span, winners)
        words = tl.where(places == place // _WORD * _WORD, words & (words - 1), words)
        place = tl.min(tl.where(words != 0, places + _lowest_bit(words), BLOCK_R * span))
    tl.store(indices + r, tl.where(kept, winners, -1), r < R)


def prepare(codes: Tensor, dtype: torch.dtype, *, accurate: bool, centred: bool = True) -> Codebook:
    """Ready `codes` for rows of `dtype`. If `accurate`, the screen's products are good enough to be used as scores."""
    K, D = codes.shape
    single = dtype == torch.float32
    count = 2 if accurate and (not tf32_allowed() if single else codes.dtype != dtype) else 1
    error = count * (D + 16) * 2.0**-22  # A tensor core may truncate at each addition.
    if single:
        error += 2.0**-10 if count == 1 else 2.0**-18
    centre = codes.mean(0, dtype=torch.float32) if single and centred else None  # It would round half rows.
    planes = codes.new_empty(count, K, D, dtype=dtype) if single or codes.dtype != dtype else None
    terms = codes.new_empty(2, K, dtype=torch.float32)
    _prepare_kernel[(K,)](codes, centre, planes, terms, error, D, count, block_for(D, 2048))
    return Codebook(codes, centre, codes[None] if planes is None else planes, terms)


def _screen_tiles(planes: Tensor, gpu: Gpu) -> dict[str, int]:
    count, K, D = planes.shape
    depth = 128 // planes.itemsize
    if not gpu.is_hopper:
        rows, codes, warps, stages = 128, 128 // count, 8, 2
    elif planes.itemsize == 4:
        rows, codes, warps, stages = 64, 256 // count, 4, 3
    else:
        rows, codes, warps, stages = 128, 256 // count, 8, 3
    blocks = {"BLOCK_R": rows, "BLOCK_K": block_for(K, codes, _WORD.value), "BLOCK_D": block_for(D, depth)}
    return blocks | {"num_warps": warps, "num_stages": stages}


def find_nearest(x: Tensor, book: Codebook, mask: Tensor | None, indices: Tensor, scores: Tensor | None = None) -> None:
    """Fill `indices` [R] and, if given, `scores` [R,K] with the products of the centred rows and codes."""
    R, (K, D) = len(x), book.codes.shape
    tiles = _screen_tiles(book.planes, current_gpu())
    blocks = cdiv(K, tiles["BLOCK_K"])
    words = blocks * tiles["BLOCK_K"] // _WORD.value
    candidates = x.new_empty(R, words, dtype=torch.int32)
    bounds = x.new_empty(R, blocks, 2, dtype=torch.float32)
    _screen_kernel[(cdiv(R, tiles["BLOCK_R"]) * blocks,)](
        x, book.centre, book.planes, book.terms, candidates, bounds, scores, R, K, D, len(book.planes), **tiles
    )
    block_w = block_for(words, words * 2, 1)
    block_r = max(1, min(8, 256 // block_w))
    sizes = (R, D, blocks, tiles["BLOCK_K"], block_r, block_w, block_for(D, 256))
    warps = block_for(cdiv(block_w, 512), 8, 1)
    _refine_kernel[(cdiv(R, block_r),)](x, book.codes, mask, candidates, bounds, indices, *sizes, num_warps=warps)


def lookup(x: Tensor, codes: Tensor, out: Nearest) -> None:
    find_nearest(x, prepare(codes, x.dtype, accurate=False), None, out.indices)

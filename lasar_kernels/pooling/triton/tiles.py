"""How both passes hold a tile of tokens on chip while they score it and then sum it.

Eight heads fill a single tensor-core instruction, so the warps of a program share out the width instead. A tile is a
tuple of pieces [warps, TOKENS, columns], and each warp multiplies its own columns; SHAPE is (pieces, warps, columns).
Tokens too wide for that are cut into slabs, and scored in a pass of their own.
"""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lasar_kernels.triton_common.arithmetic import dot_unrounded, store, widen
from lasar_kernels.triton_common.device import INTERPRETED, Gpu, alignment, block_for, cdiv

HEADS = tl.constexpr(8)  # of one program
TOKENS = tl.constexpr(16)
UNSPECIALISED = ["T", "batch_stride", "frame_stride", "token_stride", "splits", "run", "items"]
_CAN_PREFETCH = tl.constexpr(not INTERPRETED)
_PREFETCH = tl.constexpr("{ .reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.b32 $0, 0; }")


class Tiling(NamedTuple):
    slabs: int
    options: dict[str, Any]


@functools.cache
def tiling(width: int, dtype: torch.dtype, gpu: Gpu) -> Tiling:
    warps, columns = block_for(cdiv(width, 64), 8, 1), 16
    pieces = cdiv(width, warps * columns)
    slabs = 1 if pieces <= 9 else cdiv(pieces, 4)  # More pieces would not fit in registers.
    shape = tuple(map(tl.constexpr, (cdiv(pieces, slabs), warps, columns)))
    stages = 1 if dtype == torch.float32 else 3 if gpu.shared_memory > 128 * 1024 else 2
    return Tiling(slabs, {"SHAPE": shape, "STAGES": stages, "num_warps": warps})


def frame_splits(frames: int, tokens: int, programs: int) -> tuple[int, int]:
    """Into how many runs of how many tokens to cut each frame, so that few frames still fill `programs`."""
    tiles = cdiv(tokens, TOKENS.value)
    run = cdiv(tiles, min(tiles, max(1, programs // frames)))
    return cdiv(tiles, run), run * TOKENS.value


def token_layout(tokens: Tensor) -> tuple[Any, ...]:
    """The arguments that locate a token, from `tokens` to ALIGN in each kernel that reads them."""
    _, T, N, D = tokens.shape
    strides = [stride if size > 1 else 0 for size, stride in zip(tokens.shape[:3], tokens.stride(), strict=False)]
    align = alignment(D, *strides)
    return tokens, T, *(stride // align for stride in strides), N, D, align


@triton.jit
def kept_tokens(mask: tl.tensor, frame: tl.tensor, n: tl.tensor, end: tl.tensor, N: tl.constexpr) -> tl.tensor:
    kept = n < end
    if mask is not None:
        kept &= tl.load(mask + frame * N + n, kept, 0) != 0
    return kept


@triton.jit
def _columns(first: tl.tensor, piece: tl.constexpr, SHAPE: tl.tuple) -> tl.tensor:
    """[warps, columns]."""
    return (tl.arange(0, SHAPE[1]) + piece * SHAPE[1])[:, None] * SHAPE[2] + tl.arange(0, SHAPE[2])[None, :] + first


@triton.jit
def _piece(rows: tl.tensor, kept: tl.tensor, columns: tl.tensor, D: tl.constexpr) -> tl.tuple:
    """Pointers and mask."""
    return rows[None, :, None] + columns[:, None, :], kept[None, :, None] & (columns < D)[:, None, :]


@triton.jit
def load_tile(rows: tl.tensor, kept: tl.tensor, D: tl.constexpr, first: tl.tensor, SHAPE: tl.tuple) -> tl.tuple:
    """The tokens at `rows` [TOKENS], from column `first` on, with zeros for those not kept."""
    tile = ()
    for piece in tl.static_range(SHAPE[0]):
        pointers, inside = _piece(rows, kept, _columns(first, piece, SHAPE), D)
        tile += (tl.load(pointers, inside, 0.0),)
    return tile


@triton.jit
def prefetch_tile(rows: tl.tensor, wanted: tl.tensor, D: tl.constexpr, first: tl.tensor, SHAPE: tl.tuple) -> None:
    """Ask the L2 for a float32 tile, a line at a time. Triton pipelines half tiles, but has no room for these."""
    if _CAN_PREFETCH and rows.dtype.element_ty == tl.float32:
        slab: tl.constexpr = SHAPE[0] * SHAPE[1] * SHAPE[2]
        for start in tl.static_range(0, slab, 2 * SHAPE[1] * 32):
            columns = (tl.arange(0, 2 * SHAPE[1]) * 32 + start)[None, :]
            inside = wanted[:, None] & (columns + first < D) & (columns < slab)
            operands = [rows[:, None] + columns + first, inside.to(tl.int32)]
            tl.inline_asm_elementwise(_PREFETCH, "=r,l,r", operands, tl.int32, is_pure=False, pack=1)


@triton.jit
def load_factors(pointers: tl.tensor, inside: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """What tokens of `dtype` are multiplied by: in that dtype if they already are, else in float32."""
    factors = tl.load(pointers, inside, 0.0)
    return factors if factors.dtype == dtype else widen(factors)


@triton.jit
def load_vectors(
    vectors: tl.tensor, heads: tl.tensor, H: tl.constexpr, D: tl.constexpr, dtype: tl.constexpr, SHAPE: tl.tuple
) -> tl.tuple:
    """One vector of [H,D] for each head, as pieces [warps, columns, HEADS]."""
    pieces = ()
    for piece in tl.static_range(SHAPE[0]):
        columns, rows = _columns(0, piece, SHAPE)[:, :, None], heads[None, None, :]
        pieces += (load_factors(vectors + rows * D + columns, (rows < H) & (columns < D), dtype),)
    return pieces


@triton.jit
def score_tile(tile: tl.tuple, vectors: tl.tuple, SHAPE: tl.tuple) -> tl.tensor:
    """token · vector, [TOKENS, HEADS]."""
    scores = tl.zeros((SHAPE[1], TOKENS, HEADS), tl.float32)
    for piece in tl.static_range(SHAPE[0]):
        scores = dot_unrounded(tile[piece], vectors[piece], scores)
    return tl.sum(scores, 0)


@triton.jit
def zero_sums(SHAPE: tl.tuple) -> tl.tuple:
    sums = ()
    for _ in tl.static_range(SHAPE[0]):
        sums += (tl.zeros((SHAPE[1], HEADS, SHAPE[2]), tl.float32),)
    return sums


@triton.jit
def add_tile(
    sums: tl.tuple,
    fade: tl.tensor,
    weights: tl.tensor,
    tile: tl.tuple,
    rows: tl.tensor,
    kept: tl.tensor,
    D: tl.constexpr,
    first: tl.tensor,
    SHAPE: tl.tuple,
) -> tl.tuple:
    """fade · sums + Σ weight · token, for `weights` [TOKENS, HEADS]."""
    shared = tl.broadcast_to(tl.trans(weights)[None, :, :], (SHAPE[1], HEADS, TOKENS))
    updated = ()
    for piece in tl.static_range(SHAPE[0]):
        x = tile[piece]
        if x.dtype == tl.float32:  # Reading it again from the L1 is cheaper than spilling it.
            pointers, inside = _piece(rows, kept, _columns(first, piece, SHAPE), D)
            x = tl.load(pointers, inside, 0.0, eviction_policy="evict_first")
        updated += (dot_unrounded(shared, x, sums[piece] * fade[None, :, None]),)
    return updated


@triton.jit
def store_sums(
    vectors: tl.tensor,
    sums: tl.tuple,
    factors: tl.tensor,
    heads: tl.tensor,
    first: tl.tensor,
    H: tl.constexpr,
    D: tl.constexpr,
    SHAPE: tl.tuple,
) -> None:
    """Write each head's sum, times its factor, into [H,D]."""
    for piece in tl.static_range(SHAPE[0]):
        columns, rows = _columns(first, piece, SHAPE)[:, None, :], heads[None, :, None]
        store(vectors + rows * D + columns, sums[piece] * factors[None, :, None], (rows < H) & (columns < D))

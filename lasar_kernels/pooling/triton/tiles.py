"""How both passes score a tile of tokens and then sum it, with one read from memory.

Eight heads fill a single tensor-core instruction, so the warps of a program share out the width instead. A tile is a
tuple of pieces [warps, columns, TOKENS], and each warp multiplies its own columns; SHAPE is (pieces, warps, columns).
A half tile stays in shared memory for both products. A float32 tile is too large for that: it streams past for the
scores, and comes from the cache again for the sums. Tokens wider than `_WIDEST` are cut into slabs, and scored in a
pass of their own.
"""

import functools
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from lasar_kernels.triton_common.arithmetic import dot, dot_unrounded, load, split, store, widen
from lasar_kernels.triton_common.device import alignment, block_for, cdiv

HEADS = tl.constexpr(8)  # of one program
TOKENS = tl.constexpr(16)
UNSPECIALISED = ["T", "batch_stride", "frame_stride", "token_stride", "splits", "run", "items"]
_WIDEST = 1280  # The sums of more columns would not fit in registers.
_SLAB = 512
_COLUMNS = 32


class Tiling(NamedTuple):
    slabs: int
    options: dict[str, Any]


@functools.cache
def tiling(width: int, itemsize: int) -> Tiling:
    """Four warps at most, so that two programs share a multiprocessor and one loads while the other waits."""
    warps = block_for(cdiv(width, 2 * _COLUMNS), 4, 1)
    slabs = 1 if width <= _WIDEST else cdiv(width, _SLAB)
    shape = (cdiv(width, slabs * warps * _COLUMNS), warps, _COLUMNS)
    stages = 3 if slabs > 1 else 1 if itemsize == 4 else 2
    options = {"SHAPE": tuple(map(tl.constexpr, shape)), "STAGES": stages, "num_warps": warps}
    # Left to choose, the assembler would spill to fit more of the small programs on a multiprocessor.
    return Tiling(slabs, options | {"maxnreg": 255} if warps < 4 else options)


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
def _load_piece(
    rows: tl.tensor, kept: tl.tensor, D: tl.constexpr, first: tl.tensor, piece: tl.constexpr, SHAPE: tl.tuple
) -> tl.tensor:
    # The pieces share one set of pointers, at constant offsets that take no registers.
    pointers = rows[None, None, :] + _columns(first, 0, SHAPE)[:, :, None]
    inside = kept[None, None, :] & (_columns(first, piece, SHAPE) < D)[:, :, None]
    return tl.load(pointers + piece * SHAPE[1] * SHAPE[2], inside, 0.0)


@triton.jit
def load_tile(rows: tl.tensor, kept: tl.tensor, D: tl.constexpr, first: tl.tensor, SHAPE: tl.tuple) -> tl.tuple:
    """The tokens at `rows` [TOKENS], from column `first` on, with zeros for those not kept.

    Nothing of a wide float32 tile, which `add_tile` loads as it goes, one piece ahead.
    """
    tile = ()
    streamed: tl.constexpr = rows.dtype.element_ty == tl.float32 and SHAPE[0] > 4
    for piece in tl.static_range(0 if streamed else SHAPE[0]):
        tile += (_load_piece(rows, kept, D, first, piece, SHAPE),)
    return tile


@triton.jit
def hold_vectors(
    vectors: tl.tensor, heads: tl.tensor, H: tl.constexpr, D: tl.constexpr, dtype: tl.constexpr, SHAPE: tl.tuple
) -> tl.tuple:
    """For half tokens, each head's vector of [H,D] as pieces [warps, HEADS, columns], in one or two terms."""
    pieces = ()
    for piece in tl.static_range(0 if dtype == tl.float32 else SHAPE[0]):
        columns, rows = _columns(0, piece, SHAPE)[:, None, :], heads[None, :, None]
        factors = tl.load(vectors + rows * D + columns, (rows < H) & (columns < D), 0.0)
        pieces += ((factors,) if factors.dtype == dtype else split(widen(factors), dtype),)
    return pieces


@triton.jit
def score_tile(
    tile: tl.tuple,
    held: tl.tuple,
    rows: tl.tensor,
    kept: tl.tensor,
    vectors: tl.tensor,
    heads: tl.tensor,
    H: tl.constexpr,
    D: tl.constexpr,
    SHAPE: tl.tuple,
) -> tl.tensor:
    """token · vector, [TOKENS, HEADS]: from `tile` and `held` in half precision, and from memory in float32."""
    if rows.dtype.element_ty == tl.float32:
        scores = tl.zeros((SHAPE[1], TOKENS, HEADS), tl.float32)
        for start in tl.range(0, D, SHAPE[1] * SHAPE[2], num_stages=3):
            columns = _columns(start, 0, SHAPE)
            x = load(rows[None, :, None] + columns[:, None, :], kept[None, :, None] & (columns < D)[:, None, :])
            inside = (heads < H)[None, None, :] & (columns < D)[:, :, None]
            scores = dot_unrounded(x, load(vectors + heads[None, None, :] * D + columns[:, :, None], inside), scores)
    else:
        flipped = tl.zeros((SHAPE[1], HEADS, TOKENS), tl.float32)
        for piece in tl.static_range(SHAPE[0]):
            for term in tl.static_range(len(held[piece])):
                flipped = dot(held[piece][term], tile[piece], flipped)
        scores = tl.permute(flipped, 0, 2, 1)
    return tl.sum(scores, 0)


@triton.jit
def zero_sums(SHAPE: tl.tuple) -> tl.tuple:
    sums = ()
    for _ in tl.static_range(SHAPE[0]):
        sums += (tl.zeros((SHAPE[1], SHAPE[2], HEADS), tl.float32),)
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
    shared = tl.broadcast_to(weights[None, :, :], (SHAPE[1], TOKENS, HEADS))
    updated = ()
    for piece in tl.static_range(SHAPE[0]):
        for ahead in tl.static_range(len(tile), min(piece + 2, SHAPE[0])):
            tile += (_load_piece(rows, kept, D, first, ahead, SHAPE),)
        updated += (dot_unrounded(tile[piece], shared, sums[piece] * fade[None, None, :]),)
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
        scaled = tl.permute(sums[piece], 0, 2, 1) * factors[None, :, None]
        store(vectors + rows * D + columns, scaled, (rows < H) & (columns < D))

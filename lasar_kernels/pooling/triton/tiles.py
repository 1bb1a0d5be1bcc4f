"""How both passes hold a tile of tokens on chip while they score it and then sum it.

Eight heads fill a single tensor-core instruction, so the warps of a program share out the width instead: a tile is
a tuple of blocks [warps, TOKENS, columns], and each warp multiplies its own columns. SHAPE is (pieces, warps, columns).
Tokens too wide for that are cut into slabs, and `score_kernel` scores them in a pass of its own.
"""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lasar_kernels.triton_common.arithmetic import dot_unrounded, store, widen
from lasar_kernels.triton_common.device import INTERPRETED, Gpu, alignment, block_for, cdiv

HEADS = tl.constexpr(8)  # for each program
TOKENS = tl.constexpr(16)


class Tiling(NamedTuple):
    slabs: int
    options: dict[str, Any]


@functools.cache
def tiling(width: int, dtype: torch.dtype, gpu: Gpu) -> Tiling:
    warps, columns = (8, 16) if dtype == torch.float32 else (4, 32)
    while warps > 1 and warps * columns >= 2 * width:
        warps //= 2
    if width > 10 * warps * columns:
        warps = 8
    pieces = cdiv(width, warps * columns)
    piece_bytes = warps * columns * TOKENS.value * dtype.itemsize
    room = (gpu.shared_memory - 24 * 1024) // piece_bytes
    slabs = 1 if pieces <= min(10, room) else cdiv(pieces, 4)
    pieces = cdiv(pieces, slabs)
    stages = 3 if 2 * pieces <= room else 2
    return Tiling(
        slabs,
        {
            "SHAPE": tuple(
                map(
                    tl.constexpr,
                    (
                        pieces,
                        warps,
                        columns,
                        int(dtype != torch.float32),
                        int(dtype == torch.float32 and not INTERPRETED),
                    ),
                )
            ),
            "num_warps": warps,
            "STAGES": stages,
        },
    )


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


UNSPECIALISED = ["T", "batch_stride", "frame_stride", "token_stride", "splits", "run", "items"]


@triton.jit
def kept_tokens(mask: tl.tensor, frame: tl.tensor, n: tl.tensor, end: tl.tensor, N: tl.constexpr) -> tl.tensor:
    kept = n < end
    if mask is not None:
        kept &= tl.load(mask + frame * N + n, kept, 0) != 0
    return kept


@triton.jit
def piece_columns(first: tl.tensor, piece: tl.constexpr, WARPS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    return (tl.arange(0, WARPS) + piece * WARPS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :] + first


@triton.jit
def load_tile(rows: tl.tensor, kept: tl.tensor, D: tl.constexpr, first: tl.tensor, SHAPE: tl.tuple) -> tl.tuple:
    """The tokens at `rows` [TOKENS], from column `first` on, with zeros for those not kept."""
    tile = ()
    for piece in tl.static_range(SHAPE[0]):
        columns = piece_columns(first, piece, SHAPE[1], SHAPE[2])[:, None, :]
        tile += (tl.load(rows[None, :, None] + columns, kept[None, :, None] & (columns < D), 0.0),)
    return tile


@triton.jit
def load_vectors(vectors: tl.tensor, heads: tl.tensor, H: tl.constexpr, D: tl.constexpr, SHAPE: tl.tuple) -> tl.tuple:
    """One vector of [H,D] for each head, as pieces [WARPS, COLUMNS, HEADS]."""
    pieces = ()
    for piece in tl.static_range(SHAPE[0]):
        columns = piece_columns(0, piece, SHAPE[1], SHAPE[2])[:, :, None]
        pieces += (
            tl.load(vectors + heads[None, None, :] * D + columns, (heads < H)[None, None, :] & (columns < D), 0.0),
        )
    return pieces


@triton.jit
def zero_vectors(SHAPE: tl.tuple) -> tl.tuple:
    pieces = ()
    for _ in tl.static_range(SHAPE[0]):
        if SHAPE[3] == 1:
            pieces += (tl.zeros((SHAPE[1], HEADS, SHAPE[2]), tl.float32),)
        else:
            pieces += (tl.zeros((SHAPE[1], SHAPE[2], HEADS), tl.float32),)
    return pieces


@triton.jit
def _factor(vector: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    return vector if vector.dtype == tokens.dtype else widen(vector)


@triton.jit
def score_tile(tile: tl.tuple, vectors: tl.tuple, SHAPE: tl.tuple) -> tl.tensor:
    """token · vector, [TOKENS, HEADS]."""
    scores = tl.zeros((SHAPE[1], TOKENS, HEADS), tl.float32)
    for piece in tl.static_range(SHAPE[0]):
        scores = dot_unrounded(tile[piece], _factor(vectors[piece], tile[piece]), scores)
    return tl.sum(scores, 0)


@triton.jit
def add_tile(sums: tl.tuple, fade: tl.tensor, tile: tl.tuple, weights: tl.tensor, SHAPE: tl.tuple) -> tl.tuple:
    """fade · sums + Σ weight · token, for `weights` [TOKENS, HEADS]."""
    updated = ()
    if SHAPE[3] == 1:
        shared = tl.broadcast_to(tl.trans(weights)[None, :, :], (SHAPE[1], HEADS, TOKENS))
        for piece in tl.static_range(SHAPE[0]):
            updated += (dot_unrounded(shared, tile[piece], sums[piece] * fade[None, :, None]),)
    else:
        shared = tl.broadcast_to(weights[None, :, :], (SHAPE[1], TOKENS, HEADS))
        for piece in tl.static_range(SHAPE[0]):
            updated += (dot_unrounded(tl.permute(tile[piece], 0, 2, 1), shared, sums[piece] * fade[None, None, :]),)
    return updated


@triton.jit
def store_vectors(
    vectors: tl.tensor,
    sums: tl.tuple,
    factors: tl.tensor,
    heads: tl.tensor,
    first: tl.tensor,
    H: tl.constexpr,
    D: tl.constexpr,
    SHAPE: tl.tuple,
) -> None:
    """Write `sums`, each head's times its factor, into [H,D]."""
    for piece in tl.static_range(SHAPE[0]):
        columns, rows = piece_columns(first, piece, SHAPE[1], SHAPE[2])[:, None, :], heads[None, :, None]
        block = sums[piece] if SHAPE[3] == 1 else tl.permute(sums[piece], 0, 2, 1)
        store(vectors + rows * D + columns, block * factors[None, :, None], (rows < H) & (columns < D))


@triton.jit
def prefetch_tile(rows: tl.tensor, wanted: tl.tensor, D: tl.constexpr, first: tl.tensor, SHAPE: tl.tuple) -> None:
    """Ask the L2 for a tile, a 128-byte line for each thread at a time."""
    if SHAPE[4] == 1:
        line: tl.constexpr = 1024 // rows.dtype.element_ty.primitive_bitwidth
        for start in tl.static_range(0, SHAPE[0] * SHAPE[1] * SHAPE[2], 2 * SHAPE[1] * line):
            columns = (tl.arange(0, 2 * SHAPE[1]) * line + start)[None, :]
            inside = wanted[:, None] & (columns + first < D) & (columns < SHAPE[0] * SHAPE[1] * SHAPE[2])
            tl.inline_asm_elementwise(
                "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.b32 $0, 0; }",
                "=r,l,r",
                [rows[:, None] + columns + first, inside.to(tl.int32)],
                tl.int32,
                is_pure=False,
                pack=1,
            )


@triton.jit(do_not_specialize=UNSPECIALISED)
def score_kernel(
    tokens: tl.tensor,
    T: tl.int32,
    batch_stride: tl.int64,
    frame_stride: tl.int64,
    token_stride: tl.int64,
    N: tl.constexpr,
    D: tl.constexpr,
    ALIGN: tl.constexpr,
    vectors: tl.tensor,
    scores: tl.tensor,
    H: tl.constexpr,
    PER_FRAME: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """scores[frame, h, n] = token · vector. A program owns BLOCK_N tokens of a frame, for one group of heads."""
    blocks: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    frame = tl.program_id(0).to(tl.int64) // blocks
    n = tl.program_id(0) % blocks * BLOCK_N + tl.arange(0, BLOCK_N)
    heads = tl.program_id(1) * HEADS + tl.arange(0, HEADS)
    rows = tokens + (frame // T * batch_stride + frame % T * frame_stride + n.to(tl.int64) * token_stride) * ALIGN
    if PER_FRAME:
        vectors += frame * H * D
    total = tl.zeros((BLOCK_N, HEADS), tl.float32)
    for start in range(0, D, BLOCK_D):
        d = start + tl.arange(0, BLOCK_D)
        x = tl.load(rows[:, None] + d[None, :], (n < N)[:, None] & (d < D)[None, :], 0.0)
        vector = tl.load(vectors + heads[None, :] * D + d[:, None], (heads < H)[None, :] & (d < D)[:, None], 0.0)
        total = dot_unrounded(x, _factor(vector, x), total)
    tl.store(scores + (frame * H + heads[None, :]) * N + n[:, None], total, (n < N)[:, None] & (heads < H)[None, :])


def score_wide_tokens(tokens: Tensor, vectors: Tensor) -> Tensor:
    """[B,T,H,N], for `vectors` [H,D] or [B,T,H,D]."""
    (B, T, N, _), H = tokens.shape, vectors.shape[-2]
    scores = tokens.new_empty(B, T, H, N, dtype=torch.float32)
    block = block_for(N, 64)
    grid = (B * T * cdiv(N, block), cdiv(H, HEADS.value))
    score_kernel[grid](*token_layout(tokens), vectors, scores, H, vectors.ndim == 4, block, 256 // tokens.itemsize)
    return scores

"""Scores of tokens that are too wide to be held on chip."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lasar_kernels.pooling.triton.tiles import HEADS, UNSPECIALISED, token_layout
from lasar_kernels.triton_common.arithmetic import dot_unrounded, widen
from lasar_kernels.triton_common.device import block_for, cdiv


@triton.jit(do_not_specialize=UNSPECIALISED)
def _score_kernel(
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
        inside = (heads < H)[None, :] & (d < D)[:, None]
        vector = tl.load(vectors + heads[None, :] * D + d[:, None], inside, 0.0)
        total = dot_unrounded(x, vector if vector.dtype == x.dtype else widen(vector), total)
    tl.store(scores + (frame * H + heads[None, :]) * N + n[:, None], total, (n < N)[:, None] & (heads < H)[None, :])


def score_wide_tokens(tokens: Tensor, vectors: Tensor) -> Tensor:
    """[B,T,H,N], for `vectors` [H,D] or [B,T,H,D]."""
    (B, T, N, _), H = tokens.shape, vectors.shape[-2]
    scores = tokens.new_empty(B, T, H, N, dtype=torch.float32)
    block = block_for(N, 64)
    grid = (B * T * cdiv(N, block), cdiv(H, HEADS.value))
    _score_kernel[grid](*token_layout(tokens), vectors, scores, H, vectors.ndim == 4, block, 256 // tokens.itemsize)
    return scores

"""Attention for the few rows of a streaming step, where reading the atlas is all the work.

Two launches spread that reading over the whole GPU: the scores by codes, and then the output by columns.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lasar_kernels.atlas.attention import Attended
from lasar_kernels.triton_common.arithmetic import INF, load, softmax_step, store
from lasar_kernels.triton_common.device import block_for, cdiv

MOST = 4


@triton.jit
def _score_kernel(
    query: tl.tensor,
    keys: tl.tensor,
    scores: tl.tensor,
    scale: tl.float32,
    K: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """A program owns BLOCK_K codes of one head and row."""
    head, heads, row = tl.program_id(1), tl.num_programs(1), tl.program_id(2)
    k = tl.program_id(0) * BLOCK_K + tl.arange(0, BLOCK_K)
    products = tl.zeros((BLOCK_K, BLOCK_D), tl.float32)
    for start in tl.static_range(0, WIDTH, BLOCK_D):
        d = start + tl.arange(0, BLOCK_D)[None, :]
        key = load(keys + (k.to(tl.int64)[:, None] * heads + head) * WIDTH + d, (k < K)[:, None] & (d < WIDTH))
        products += key * load(query + (row * heads + head) * WIDTH + d, d < WIDTH)
    tl.store(scores + (row * heads + head) * K + k, scale * tl.sum(products, 1), k < K)


@triton.jit
def _mix_kernel(
    scores: tl.tensor,
    values: tl.tensor,
    output: tl.tensor,
    log_partition: tl.tensor,
    K: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """A program owns BLOCK_D columns of one head and row."""
    head, heads, row = tl.program_id(1), tl.num_programs(1), tl.program_id(2)
    d = tl.program_id(0) * BLOCK_D + tl.arange(0, BLOCK_D)
    peak, total = tl.full((1,), -INF, tl.float32), tl.zeros((1,), tl.float32)
    sums = tl.zeros((BLOCK_D,), tl.float32)
    for start in range(0, K, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)[:, None]
        value = load(values + (k.to(tl.int64) * heads + head) * WIDTH + d[None, :], (k < K) & (d < WIDTH)[None, :])
        logits = tl.load(scores + (row * heads + head) * K + k, k < K, -INF)
        weights, fade, peak, total = softmax_step(logits, peak, total, 0)
        sums = sums * fade + tl.sum(weights * value, 0)
    store(output + (row * heads + head) * WIDTH + d, sums / total, d < WIDTH)
    tl.store(log_partition + row * heads + head + tl.arange(0, 1), peak + tl.log(total), tl.program_id(0) == 0)


def forward(query: Tensor, keys: Tensor, values: Tensor, heads: int, scale: float, out: Attended) -> None:
    R, K, width = len(query), len(keys), keys.shape[1] // heads
    scores = query.new_empty(R, heads, K, dtype=torch.float32)
    block_d = block_for(width, 512)
    block_k = 2048 // block_d
    _score_kernel[cdiv(K, block_k), heads, R](query, keys, scores, scale, K, width, block_k, block_d)
    _mix_kernel[cdiv(width, 16), heads, R](
        scores, values, out.output, out.log_partition, K, width, block_for(K, 512), 16, num_warps=8
    )

"""The row kernels of the dense contrast, which `contrastive.blocks` specifies. Each program owns whole rows."""

import triton
import triton.language as tl
from torch import Tensor

from lasar_kernels.contrastive.blocks import Block, Rows
from lasar_kernels.contrastive.exclude import Exclude
from lasar_kernels.contrastive.triton.normalise import radial_factor, scale_of
from lasar_kernels.triton_common import matmul as products
from lasar_kernels.triton_common.arithmetic import INF, finite_or_zero, load, store
from lasar_kernels.triton_common.device import block_for, cdiv

_SELF, _POSITIVES = tl.constexpr(Exclude.SELF), tl.constexpr(Exclude.POSITIVES)
_BLOCK = {"ROWS": 1, "COLUMNS": 1024, "num_warps": 4}


def matmul(a: Tensor, b: Tensor, out: Tensor, accumulate: bool) -> None:
    """Only the width D is fixed. It is the inner dimension of the logits' product, and the last of the gradients'."""
    products.matmul(a, b, out, accumulate, steady="bo" if b.stride(1) == 1 else "ab")


@triton.jit
def _scale_kernel(x: tl.tensor, scales: tl.tensor, D: tl.constexpr, BLOCK_D: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    squares = tl.zeros((BLOCK_D,), tl.float32)
    for start in range(0, D, BLOCK_D):
        d = start + tl.arange(0, BLOCK_D)
        values = load(x + row * D + d, d < D)
        squares += values * values
    tl.store(scales + row, scale_of(tl.sum(squares)))


@triton.jit
def _project_kernel(
    grads: tl.tensor, x: tl.tensor, scales: tl.tensor, out: tl.tensor, D: tl.constexpr, BLOCK_D: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    along = tl.zeros((BLOCK_D,), tl.float32)
    for start in range(0, D, BLOCK_D):
        d = start + tl.arange(0, BLOCK_D)
        along += load(grads + row * D + d, d < D) * load(x + row * D + d, d < D)
    radial = tl.sum(along) * radial_factor(tl.load(scales + row))
    for start in range(0, D, BLOCK_D):
        d = start + tl.arange(0, BLOCK_D)
        store(out + row * D + d, load(grads + row * D + d, d < D) - radial * load(x + row * D + d, d < D), d < D)


@triton.jit
def _logits(block: tl.tuple, rows: tl.tensor, m: tl.tensor, M: tl.tensor, EXCLUDE: tl.constexpr) -> tl.tuple:
    """At `rows` and columns `m`: the logits, their factors on the products, and which are kept and which positive."""
    products, scales, column_scales, labels, column_labels, temperature, first_row = block
    factors = load(column_scales + m, m < M) * (tl.load(scales + rows) / tl.load(temperature))
    column_label = tl.load(column_labels + m, m < M, 0)
    kept, positive = m < M, column_label == tl.load(labels + rows)
    if EXCLUDE == _SELF:
        kept &= m != first_row + rows
    elif EXCLUDE == _POSITIVES:
        kept &= ~positive & (column_label >= 0)
    return load(products + rows.to(tl.int64) * M + m, m < M) * factors, factors, kept, positive & kept


@triton.jit
def _own_rows(count: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    """A program's rows, with the last one repeated past the end, and which are real."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    return tl.minimum(rows, count - 1), rows < count


@triton.jit(do_not_specialize=["first_row", "count", "M"])
def _reduce_kernel(
    tensors: tl.tuple,
    first_row: tl.int32,
    log_partition: tl.tensor,
    positive_means: tl.tensor,
    counts: tl.tensor,
    count: tl.int32,
    M: tl.int32,
    EXCLUDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Each lane keeps an online softmax of its own, so that the loop needs no exchange between threads."""
    rows, real = _own_rows(count, ROWS)
    peaks, totals = tl.full((ROWS, COLUMNS), -INF, tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    sums, found = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.int32)
    for start in range(0, M, COLUMNS):
        m = start + tl.arange(0, COLUMNS)[None, :]
        logits, _factors, kept, positive = _logits(tensors + (first_row,), rows, m, M, EXCLUDE)  # noqa: RUF005
        lesser = tl.exp(-tl.abs(logits - peaks))
        totals = tl.where(kept, tl.where(logits > peaks, totals * lesser + 1, totals + lesser), totals)
        peaks = tl.where(kept, tl.maximum(peaks, logits), peaks)
        sums += tl.where(positive, logits, 0.0)
        found += positive.to(tl.int32)
    peak, positives = finite_or_zero(tl.max(peaks, 1, keep_dims=True)), tl.sum(found, 1, keep_dims=True)
    tl.store(log_partition + rows, peak + tl.log(tl.sum(totals * tl.exp(peaks - peak), 1, keep_dims=True)), real)
    tl.store(positive_means + rows, tl.sum(sums, 1, keep_dims=True) / tl.maximum(positives, 1), real)
    tl.store(counts + rows, positives, real)


@triton.jit(do_not_specialize=["first_row", "count", "M"])
def _weigh_kernel(
    tensors: tl.tuple,
    first_row: tl.int32,
    log_partition: tl.tensor,
    counts: tl.tensor,
    grad_log_partition: tl.tensor,
    grad_positive: tl.tensor,
    weights: tl.tensor,
    tilts: tl.tensor,
    count: tl.int32,
    M: tl.int32,
    EXCLUDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, real = _own_rows(count, ROWS)
    shift, grad = tl.load(log_partition + rows), tl.load(grad_log_partition + rows)
    pull = tl.load(grad_positive + rows) / tl.maximum(tl.load(counts + rows), 1)
    tilt = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, M, COLUMNS):
        m = start + tl.arange(0, COLUMNS)[None, :]
        logits, factors, kept, positive = _logits(tensors + (first_row,), rows, m, M, EXCLUDE)  # noqa: RUF005
        slopes = grad * tl.exp(logits - shift) + tl.where(positive, pull, 0.0)
        store(weights + rows.to(tl.int64) * M + m, tl.where(kept, slopes * factors, 0.0), real & (m < M))
        tilt += tl.where(kept, slopes * logits, 0.0)
    tl.store(tilts + rows, tl.sum(tilt, 1, keep_dims=True), real)


def row_scales(x: Tensor, out: Tensor) -> None:
    _scale_kernel[(len(x),)](x, out, x.shape[1], block_for(x.shape[1], 4096))


def project_rows(grad: Tensor, x: Tensor, scales: Tensor, out: Tensor) -> None:
    _project_kernel[(len(x),)](grad, x, scales, out, x.shape[1], block_for(x.shape[1], 4096))


def reduce_block(block: Block, out: Rows) -> None:
    rows, M = block.products.shape
    _reduce_kernel[(cdiv(rows, _BLOCK["ROWS"]),)](block[:6], block.first_row, *out, rows, M, block.exclude, **_BLOCK)


def weigh_block(block: Block, *vectors_and_outputs: Tensor) -> None:
    rows, M = block.products.shape
    _weigh_kernel[(cdiv(rows, _BLOCK["ROWS"]),)](
        block[:6], block.first_row, *vectors_and_outputs, rows, M, block.exclude, **_BLOCK
    )

"""The row kernels of the dense contrast, which `contrastive.blocks` specifies. Each program owns one row."""

import triton
import triton.language as tl
from torch import Tensor

from lasar_kernels.contrastive.blocks import Block, Rows
from lasar_kernels.contrastive.exclude import Exclude
from lasar_kernels.contrastive.triton.normalise import radial_factor, scale_of
from lasar_kernels.triton_common import matmul as products
from lasar_kernels.triton_common.arithmetic import INF, finite_or_zero, load, store
from lasar_kernels.triton_common.device import block_for

_SELF, _POSITIVES = tl.constexpr(Exclude.SELF), tl.constexpr(Exclude.POSITIVES)
_COLUMNS = tl.constexpr(1024)


def matmul(a: Tensor, b: Tensor, out: Tensor, accumulate: bool) -> None:
    """Only the width D is fixed. It is the inner dimension of the logits' product, and the last of the gradients'."""
    of_gradients = b.stride(1) == 1
    products.matmul(a, b, out, accumulate, a_steady=not of_gradients, out_steady=of_gradients)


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
        projected = load(grads + row * D + d, d < D) - radial * load(x + row * D + d, d < D)
        tl.debug_barrier()  # `out` may be `grads`, and several warps read each element of a narrow row.
        store(out + row * D + d, projected, d < D)


@triton.jit
def _logits(block: tl.tuple, row: tl.tensor, m: tl.tensor, M: tl.tensor, EXCLUDE: tl.constexpr) -> tl.tuple:
    """At `row` and columns `m`: the logits, their factors on the products, and which are kept and which positive."""
    products, scales, column_scales, labels, column_labels, temperature, first_row = block
    factors = load(column_scales + m, m < M) * (tl.load(scales + row) / tl.load(temperature))
    column_label = tl.load(column_labels + m, m < M, 0)
    kept, positive = m < M, column_label == tl.load(labels + row)
    if EXCLUDE == _SELF:
        kept &= m != first_row + row
    elif EXCLUDE == _POSITIVES:
        kept &= ~positive & (column_label >= 0)
    return load(products + row.to(tl.int64) * M + m, m < M) * factors, factors, kept, positive & kept


@triton.jit(do_not_specialize=["first_row", "M"])
def _reduce_kernel(
    tensors: tl.tuple,
    first_row: tl.int32,
    log_partition: tl.tensor,
    positive_means: tl.tensor,
    counts: tl.tensor,
    M: tl.int32,
    EXCLUDE: tl.constexpr,
) -> None:
    """Each lane keeps an online softmax of its own, so that the loop needs no exchange between threads."""
    row = tl.program_id(0)
    peaks, totals = tl.full((_COLUMNS,), -INF, tl.float32), tl.zeros((_COLUMNS,), tl.float32)
    sums, found = tl.zeros((_COLUMNS,), tl.float32), tl.zeros((_COLUMNS,), tl.int32)
    for start in range(0, M, _COLUMNS):
        m = start + tl.arange(0, _COLUMNS)
        logits, _factors, kept, positive = _logits(tensors + (first_row,), row, m, M, EXCLUDE)  # noqa: RUF005
        lesser = tl.exp(-tl.abs(logits - peaks))
        totals = tl.where(kept, tl.where(logits > peaks, totals * lesser + 1, totals + lesser), totals)
        peaks = tl.where(kept, tl.maximum(peaks, logits), peaks)
        sums += tl.where(positive, logits, 0.0)
        found += positive.to(tl.int32)
    peak, positives = finite_or_zero(tl.max(peaks)), tl.sum(found)
    tl.store(log_partition + row, peak + tl.log(tl.sum(totals * tl.exp(peaks - peak))))
    tl.store(positive_means + row, tl.sum(sums) / tl.maximum(positives, 1))
    tl.store(counts + row, positives)


@triton.jit(do_not_specialize=["first_row", "M"])
def _weigh_kernel(
    tensors: tl.tuple,
    first_row: tl.int32,
    log_partition: tl.tensor,
    counts: tl.tensor,
    grad_log_partition: tl.tensor,
    grad_positive: tl.tensor,
    weights: tl.tensor,
    tilts: tl.tensor,
    M: tl.int32,
    EXCLUDE: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    shift, grad = tl.load(log_partition + row), tl.load(grad_log_partition + row)
    pull = tl.load(grad_positive + row) / tl.maximum(tl.load(counts + row), 1)
    tilt = tl.zeros((_COLUMNS,), tl.float32)
    for start in range(0, M, _COLUMNS):
        m = start + tl.arange(0, _COLUMNS)
        logits, factors, kept, positive = _logits(tensors + (first_row,), row, m, M, EXCLUDE)  # noqa: RUF005
        slopes = grad * tl.exp(logits - shift) + tl.where(positive, pull, 0.0)
        store(weights + row.to(tl.int64) * M + m, tl.where(kept, slopes * factors, 0.0), m < M)
        tilt += tl.where(kept, slopes * logits, 0.0)
    tl.store(tilts + row, tl.sum(tilt))


def row_scales(x: Tensor, out: Tensor) -> None:
    _scale_kernel[(len(x),)](x, out, x.shape[1], block_for(x.shape[1], 4096))


def project_rows(grad: Tensor, x: Tensor, scales: Tensor, out: Tensor) -> None:
    _project_kernel[(len(x),)](grad, x, scales, out, x.shape[1], block_for(x.shape[1], 4096))


def reduce_block(block: Block, out: Rows) -> None:
    rows, M = block.products.shape
    _reduce_kernel[(rows,)](block[:6], block.first_row, *out, M, block.exclude)


def weigh_block(block: Block, *vectors_and_outputs: Tensor) -> None:
    rows, M = block.products.shape
    _weigh_kernel[(rows,)](block[:6], block.first_row, *vectors_and_outputs, M, block.exclude)

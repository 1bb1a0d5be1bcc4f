"""The schedule of a dense contrast: a block of anchors at a time against all columns.

Dense products bound this work, so it is written once, here, over five kernels of a back end:

    matmul(a, b, out, accumulate)   out (+)= a·b, for strided a and b of any float dtypes; out is contiguous float32
    row_scales(x, out)              1 / max(‖x‖, 1e-12)
    reduce_block(block, out)        a `Block`'s log-sum-exp, mean positive logit and number of positives, in a `Rows`
    weigh_block(block, log_partition, counts, grad_log_partition, grad_positive, weights, tilts)
    project_rows(grad, x, scales, out)   grad − s²(grad · x)·x, without that term where s ≥ 1e12; grad is float32

With z the logits, `weigh_block` forms dz = grad_log_partition · exp(z − log_partition), plus grad_positive / count on
the positives, and 0 in an excluded column. It stores dz · s_anchor · s_column / temperature in `weights` and each
row's Σ dz·z in `tilts`. `weights` may be the block's products, and `project_rows`'s `out` may be its `grad`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lasar_kernels.contrastive.exclude import Exclude
from lasar_kernels.ops import empty, weight_dtype


class Block(NamedTuple):
    """Consecutive anchors against all M columns. A logit is product · scale · column scale / temperature."""

    products: Tensor  # [rows,M] float32
    scales: Tensor  # [rows] float32
    column_scales: Tensor  # [M] float32
    labels: Tensor  # [rows] int64; the kept columns with the same label are the anchor's positives
    column_labels: Tensor  # [M] int64
    temperature: Tensor  # 0-d float32
    first_row: int
    exclude: int

    @property
    def span(self) -> slice:
        return slice(self.first_row, self.first_row + self.products.shape[0])


class Rows(NamedTuple):
    log_partition: Tensor  # float32, −inf where no column is kept
    positive: Tensor  # float32, 0 without a positive
    counts: Tensor  # int64

    def at(self, span: slice) -> "Rows":
        return Rows(self.log_partition[span], self.positive[span], self.counts[span])


def block_rows(anchors: Tensor) -> Any:
    """Enough rows for an efficient product, in memory of the order of the columns' own."""
    return torch.sym_min(anchors.shape[0], torch.sym_max(anchors.shape[1], 1024) * (2 if anchors.is_cuda else 1))


@dataclass
class Schedule:
    kernels: Any
    anchors: Tensor
    columns: Tensor
    temperature: Tensor
    labels: Tensor
    column_labels: Tensor
    exclude: int
    scales: Tensor
    column_scales: Tensor

    def blocks(self, first: Tensor, *, saved: bool = False, keep_first: bool = False) -> Iterator[Block]:
        """`first` is the buffer of the first block's products: `saved` if it holds them, `keep_first` if it must."""
        count, step = self.anchors.shape[0], first.shape[0]
        starts = range(0, count, step)
        later = torch.empty_like(first) if saved and count > step else first
        for start in reversed(starts) if keep_first else starts:
            span = slice(start, start + step)
            products = later[: count - start] if start else first
            if start or not saved:
                self.kernels.matmul(self.anchors[span], self.columns.T, products, False)
            vectors = (self.scales[span], self.column_scales, self.labels[span], self.column_labels)
            yield Block(products, *vectors, self.temperature, start, self.exclude)


class GradientSums:
    """Collects each block's share of the gradients. Where the anchors are the columns, the columns take it all."""

    def __init__(
        self, schedule: Schedule, grad_anchors: Tensor, grad_columns: Tensor, tilts: Tensor, spare: Tensor | None = None
    ) -> None:
        """`spare` is the buffer of the blocks' products, if the weights may overwrite it."""
        self.schedule, self.grad_anchors, self.grad_columns, self.tilts = schedule, grad_anchors, grad_columns, tilts
        rows, dtype = block_rows(schedule.anchors), weight_dtype(schedule.anchors)
        if spare is None or spare.dtype != dtype:
            spare = empty(tilts, rows, schedule.columns.shape[0], dtype=dtype)
        self.weights, self.column_sums = spare, _float32_buffer(grad_columns)

    def add(self, block: Block, rows: Rows, grad_log_partition: Tensor, grad_positive: Tensor) -> None:
        kernels, columns, span = self.schedule.kernels, self.schedule.columns, block.span
        anchors = self.schedule.anchors[span]
        weights = self.weights[: anchors.shape[0]]
        grads = (grad_log_partition, grad_positive)
        kernels.weigh_block(block, rows.log_partition, rows.counts, *grads, weights, self.tilts[span])
        if self.grad_anchors.numel():
            sums = _float32_buffer(self.grad_anchors[span])
            kernels.matmul(weights, columns, sums, False)
            kernels.project_rows(sums, anchors, block.scales, self.grad_anchors[span])
        if self.grad_columns.numel():
            kernels.matmul(weights.T, anchors, self.column_sums, span.start > 0)
            if block.exclude == Exclude.SELF:
                kernels.matmul(weights, columns, self.column_sums[span], True)
            if span.stop == self.tilts.shape[0]:
                kernels.project_rows(self.column_sums, columns, block.column_scales, self.grad_columns)


def _float32_buffer(grad: Tensor) -> Tensor:
    """Where to sum a gradient: in place, if it is float32."""
    return grad if grad.dtype == torch.float32 else torch.empty_like(grad, dtype=torch.float32)

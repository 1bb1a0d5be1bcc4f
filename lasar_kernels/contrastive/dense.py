"""Contrast of every anchor with every column, a block of anchors at a time: the ops and their gradient.

The dense products bound this op, so its schedule is written once, here, over five kernels of a back end:

    matmul(a, b, out, accumulate)   out (+)= a·b, for strided a and b of any float dtypes; out is contiguous float32
    row_scales(x, out)              1 / max(‖x‖, 1e-12)
    reduce_block(block, out)        a `Block`'s log-sum-exp, mean positive logit and number of positives, in a `Rows`
    weigh_block(block, log_partition, counts, grad_log_partition, grad_positive, weights, tilts)
    project_rows(grad, x, scales, out)   grad − s²(grad · x)·x, without that term where s ≥ 1e12; grad is float32

With z the logits, `weigh_block` forms dz = grad_log_partition · exp(z − log_partition), plus grad_positive /
count on the positives, and 0 in an excluded column. It stores dz · s_anchor · s_column / temperature in `weights` and
each row's Σ dz·z in `tilts`.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lasar_kernels.backends import backend_for_call
from lasar_kernels.contrastive import reference
from lasar_kernels.ops import KernelOp, empty, full_precision, weight_dtype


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


class Rows(NamedTuple):
    log_partition: Tensor  # float32, −inf where no column is kept
    positive: Tensor  # float32, 0 without a positive
    counts: Tensor  # int64


class Contrast(NamedTuple):
    log_partition: Tensor  # [A], as in `Rows`
    positive: Tensor  # [A]
    counts: Tensor  # [A]
    scales: Tensor  # [A]
    column_scales: Tensor  # [M]
    products: Tensor  # of the first block: where there is only one, the backward pass repeats no product


class ContrastGrads(NamedTuple):
    anchors: Tensor  # [A,D]
    columns: Tensor  # [M,D]
    tilts: Tensor  # [A] float32


def _block_rows(anchors: Tensor) -> int:
    """Enough rows for an efficient product, in memory of the order of the columns' own."""
    return torch.sym_min(anchors.shape[0], torch.sym_max(anchors.shape[1], 1024))


def dense_forward(
    anchors: Tensor, columns: Tensor, temperature: Tensor, labels: Tensor, column_labels: Tensor, exclude: int
) -> Contrast:
    A, M = anchors.shape[0], columns.shape[0]
    return Contrast(
        empty(anchors, A, dtype=torch.float32),
        empty(anchors, A, dtype=torch.float32),
        empty(anchors, A, dtype=torch.int64),
        empty(anchors, A, dtype=torch.float32),
        empty(anchors, M, dtype=torch.float32),
        empty(anchors, _block_rows(anchors), M, dtype=torch.float32),
    )


def dense_backward(
    anchors: Tensor,
    columns: Tensor,
    temperature: Tensor,
    labels: Tensor,
    column_labels: Tensor,
    log_partition: Tensor,
    counts: Tensor,
    scales: Tensor,
    column_scales: Tensor,
    products: Tensor,
    grad_log_partition: Tensor,
    grad_positive: Tensor,
    exclude: int,
    want_anchors: bool,
    want_columns: bool,
) -> ContrastGrads:
    return ContrastGrads(
        empty(anchors, *anchors.shape, wanted=want_anchors),
        empty(columns, *columns.shape, wanted=want_columns),
        empty(anchors, anchors.shape[0], dtype=torch.float32),
    )


def _spans(anchors: Tensor) -> Iterator[slice]:
    step = _block_rows(anchors)
    for start in range(0, len(anchors), step):
        yield slice(start, min(start + step, len(anchors)))


def _run_forward(kernels: Any, *arguments: Any) -> None:
    anchors, columns, temperature, labels, column_labels, exclude, out = arguments
    kernels.row_scales(anchors, out.scales)
    kernels.row_scales(columns, out.column_scales)
    for span in reversed(list(_spans(anchors))):  # The first block comes last, and so stays in the buffer.
        products = out.products[: span.stop - span.start]
        kernels.matmul(anchors[span], columns.T, products, False)
        block = Block(
            products, out.scales[span], out.column_scales, labels[span], column_labels, temperature, span.start, exclude
        )
        kernels.reduce_block(block, Rows(out.log_partition[span], out.positive[span], out.counts[span]))


def _run_backward(kernels: Any, *arguments: Any) -> None:
    anchors, columns, temperature, labels, column_labels, log_partition, counts, scales, column_scales = arguments[:9]
    products, grad_log_partition, grad_positive, exclude, want_anchors, want_columns, out = arguments[9:]
    all_weights = torch.empty_like(products, dtype=weight_dtype(anchors))
    scratch = empty(products, *products.shape, wanted=len(products) < len(anchors))
    anchor_sums = empty(products, len(products), anchors.shape[1], wanted=want_anchors)
    column_sums = empty(products, *columns.shape, wanted=want_columns)
    for span in _spans(anchors):
        size = span.stop - span.start
        if span.start:
            products = scratch[:size]
            kernels.matmul(anchors[span], columns.T, products, False)
        block = Block(
            products, scales[span], column_scales, labels[span], column_labels, temperature, span.start, exclude
        )
        weights = all_weights[:size]
        grads = (grad_log_partition[span], grad_positive[span])
        kernels.weigh_block(block, log_partition[span], counts[span], *grads, weights, out.tilts[span])
        if want_anchors:
            kernels.matmul(weights, columns, anchor_sums[:size], False)
            kernels.project_rows(anchor_sums[:size], anchors[span], scales[span], out.anchors[span])
        if want_columns:
            kernels.matmul(weights.T, anchors[span], column_sums, span.start > 0)
    if want_columns:
        kernels.project_rows(column_sums, columns, column_scales, out.columns)


_forward = KernelOp(dense_forward, composite=_run_forward)
_backward = KernelOp(dense_backward, composite=_run_backward)


def _save(ctx: Any, out: Contrast, *arguments: Any) -> None:
    *tensors, ctx.exclude = arguments
    ctx.mark_non_differentiable(out.scales, out.column_scales, out.products)
    ctx.save_for_backward(*tensors, out.log_partition, out.counts, out.scales, out.column_scales, out.products)


def _gradients(ctx: Any, grad: Contrast) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    temperature, log_partition = saved[2], saved[5]
    grads = [torch.zeros_like(log_partition) if g is None else g for g in (grad.log_partition, grad.positive)]
    out = _backward(*saved, *grads, ctx.exclude, *ctx.needs_input_grad[:2], ctx.backend)
    return out.anchors, out.columns, -out.tilts.sum() / temperature if ctx.needs_input_grad[2] else None


_forward.register_autograd(_save, _gradients)


def dense_contrast(
    anchors: Tensor, columns: Tensor, labels: Tensor, column_labels: Tensor, temperature: Tensor, exclude: int
) -> Rows:
    backend = backend_for_call(anchors, columns)
    if backend == "reference":
        with full_precision(anchors):
            return Rows(*reference.dense_contrast(anchors, columns, labels, column_labels, temperature, exclude))
    return Rows(*_forward(anchors, columns, temperature, labels, column_labels, exclude, backend)[:3])

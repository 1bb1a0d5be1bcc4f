"""Contrast of every anchor with every column: the ops and their gradients.

`dense_contrast` gives each anchor's statistics, and repeats the products in its backward pass. `dense_loss`
needs only their sum, whose gradient is known up to a factor, so it takes that while each block is still at hand.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from lasar_kernels.backends import backend_for_call
from lasar_kernels.contrastive import reference
from lasar_kernels.contrastive.blocks import GradientSums, Rows, Schedule, block_rows
from lasar_kernels.contrastive.exclude import Exclude
from lasar_kernels.ops import KernelOp, empty, full_precision, wants_grad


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


class SummedLoss(NamedTuple):
    loss: Tensor  # 0-d float32, the sum of log_partition − positive over the anchors that have a positive
    counted: Tensor  # 0-d float32, their number
    anchors: Tensor  # the loss's `ContrastGrads`
    columns: Tensor
    tilts: Tensor


def dense_forward(
    anchors: Tensor, columns: Tensor, temperature: Tensor, labels: Tensor, column_labels: Tensor, exclude: int
) -> Contrast:
    A, M = anchors.shape[0], columns.shape[0]
    return Contrast(
        empty(temperature, A),
        empty(temperature, A),
        empty(labels, A),
        empty(temperature, A),
        empty(temperature, M),
        empty(temperature, block_rows(anchors), M),
    )


def dense_backward(
    anchors: Tensor,
    columns: Tensor,
    temperature: Tensor,
    labels: Tensor,
    column_labels: Tensor,
    exclude: int,
    log_partition: Tensor,
    positive: Tensor,
    counts: Tensor,
    scales: Tensor,
    column_scales: Tensor,
    products: Tensor,
    grad_log_partition: Tensor,
    grad_positive: Tensor,
    want_anchors: bool,
    want_columns: bool,
) -> ContrastGrads:
    return ContrastGrads(
        empty(anchors, *anchors.shape, wanted=want_anchors),
        empty(columns, *columns.shape, wanted=want_columns),
        empty(temperature, anchors.shape[0]),
    )


def dense_loss(
    anchors: Tensor,
    columns: Tensor,
    temperature: Tensor,
    labels: Tensor,
    column_labels: Tensor,
    exclude: int,
    want_anchors: bool,
    want_columns: bool,
) -> SummedLoss:
    return SummedLoss(
        empty(temperature),
        empty(temperature),
        empty(anchors, *anchors.shape, wanted=want_anchors),
        empty(columns, *columns.shape, wanted=want_columns),
        empty(temperature, anchors.shape[0]),
    )


def _start(kernels: Any, inputs: tuple[Any, ...], out: Contrast) -> tuple[Schedule, Rows]:
    kernels.row_scales(inputs[0], out.scales)
    kernels.row_scales(inputs[1], out.column_scales)
    return _schedule(kernels, inputs, out)


def _schedule(kernels: Any, inputs: tuple[Any, ...], out: Contrast) -> tuple[Schedule, Rows]:
    operands: tuple[Any, ...] = (*inputs, out.scales, out.column_scales)
    return Schedule(kernels, *operands), Rows(*out[:3])


def _run_forward(kernels: Any, *arguments: Any) -> None:
    schedule, rows = _start(kernels, arguments[:6], arguments[6])
    for block in schedule.blocks(arguments[6].products, keep_first=True):
        kernels.reduce_block(block, rows.at(block.span))


def _run_backward(kernels: Any, *arguments: Any) -> None:
    saved, (grad_log_partition, grad_positive) = Contrast(*arguments[6:12]), arguments[12:14]
    schedule, rows = _schedule(kernels, arguments[:6], saved)
    sums = GradientSums(schedule, *arguments[-1])
    for block in schedule.blocks(saved.products, saved=True):
        sums.add(block, rows.at(block.span), grad_log_partition[block.span], grad_positive[block.span])


def _run_loss(kernels: Any, *arguments: Any) -> None:
    out, buffers = arguments[-1], dense_forward(*arguments[:6])
    schedule, rows = _start(kernels, arguments[:6], buffers)
    sums = GradientSums(schedule, out.anchors, out.columns, out.tilts, spare=buffers.products)
    for block in schedule.blocks(buffers.products):
        part = rows.at(block.span)
        kernels.reduce_block(block, part)
        counted = (part.counts > 0).float()
        sums.add(block, part, counted, -counted)
    has_positive = rows.counts > 0
    torch.sum((rows.log_partition - rows.positive).where(has_positive, 0), 0, out=out.loss)
    torch.sum(has_positive, 0, dtype=torch.float32, out=out.counted)


_forward = KernelOp(dense_forward, composite=_run_forward)
_backward = KernelOp(dense_backward, composite=_run_backward)
_loss = KernelOp(dense_loss, composite=_run_loss)


def _save(ctx: Any, out: Contrast, *arguments: Any) -> None:
    *tensors, ctx.exclude = arguments
    ctx.mark_non_differentiable(out.scales, out.column_scales, out.products)
    ctx.save_for_backward(*tensors, *out)


def _gradients(ctx: Any, grad: Contrast) -> tuple[Tensor | None, ...]:
    tensors = ctx.saved_tensors
    inputs, saved = tensors[:5], Contrast(*tensors[5:])
    grads = [torch.zeros_like(saved.positive) if g is None else g for g in (grad.log_partition, grad.positive)]
    wanted = _sides(ctx.exclude, *ctx.needs_input_grad[:2])
    out = _backward(*inputs, ctx.exclude, *saved, *grads, *wanted, ctx.backend)
    grad_temperature = -out.tilts.sum() / inputs[2] if ctx.needs_input_grad[2] else None
    return out.anchors if wanted[0] else None, out.columns, grad_temperature


def _save_loss(ctx: Any, out: SummedLoss, *arguments: Any) -> None:
    ctx.wanted = arguments[6:]
    ctx.mark_non_differentiable(*out[1:])
    ctx.save_for_backward(arguments[2], *out[2:])


def _loss_gradients(ctx: Any, grad: SummedLoss) -> tuple[Tensor | None, ...]:
    if grad.loss is None:
        return ()
    temperature, *sides, tilts = ctx.saved_tensors
    grads = [side * grad.loss if wanted else None for side, wanted in zip(sides, ctx.wanted, strict=True)]
    return *grads, -grad.loss * tilts.sum() / temperature if ctx.needs_input_grad[2] else None


_forward.register_autograd(_save, _gradients)
_loss.register_autograd(_save_loss, _loss_gradients)


def _sides(exclude: int, want_anchors: bool, want_columns: bool) -> tuple[bool, bool]:
    return want_anchors and exclude != Exclude.SELF, want_columns


def dense_contrast(
    anchors: Tensor, columns: Tensor, labels: Tensor, column_labels: Tensor, temperature: Tensor, exclude: int
) -> Rows:
    backend = backend_for_call(anchors, columns)
    if backend == "reference":
        with full_precision(anchors):
            return Rows(*reference.dense_contrast(anchors, columns, labels, column_labels, temperature, exclude))
    return Rows(*_forward(anchors, columns, temperature, labels, column_labels, exclude, backend)[:3])


def dense_losses(
    anchors: Tensor, columns: Tensor, labels: Tensor, temperature: Tensor, exclude: int, *, summed: bool
) -> tuple[Tensor, Tensor]:
    """Each anchor's loss and whether it has a positive or, if `summed` allows it, their sums."""
    backend = backend_for_call(anchors, columns)
    # A float16 gradient could underflow before the loss scale reaches it.
    early = summed and wants_grad(anchors, columns) and torch.float16 not in (anchors.dtype, columns.dtype)
    if early and backend != "reference":
        wanted = _sides(exclude, anchors.requires_grad, columns.requires_grad)
        return _loss(anchors, columns, temperature, labels, labels, exclude, *wanted, backend)[:2]
    rows = dense_contrast(anchors, columns, labels, labels, temperature, exclude)
    counted = rows.counts > 0
    return (rows.log_partition - rows.positive).where(counted, 0), counted

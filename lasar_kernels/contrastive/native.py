"""The contrastive ops on the CPU: csrc/indexed_*.cpp, dense.cpp and matmul.cpp."""

from typing import Any

from torch import Tensor

from lasar_kernels.contrastive.blocks import Block, Rows
from lasar_kernels.extension import launch


def indexed_forward(*arguments: Any) -> None:
    *inputs, out = arguments
    launch("indexed_forward", *inputs, *out)


def indexed_backward(*arguments: Any) -> None:
    *inputs, _want_anchors, _want_bank, out = arguments
    launch("indexed_backward", *inputs, *out)


def matmul(a: Tensor, b: Tensor, out: Tensor, accumulate: bool) -> None:
    launch("matmul", a, b, out, accumulate)


def row_scales(x: Tensor, out: Tensor) -> None:
    launch("row_scales", x, out)


def reduce_block(block: Block, out: Rows) -> None:
    launch("reduce_block", *block, *out)


def weigh_block(block: Block, *rows: Tensor) -> None:
    launch("weigh_block", *block, *rows)


def project_rows(grad: Tensor, x: Tensor, scales: Tensor, out: Tensor) -> None:
    launch("project_rows", grad, x, scales, out)

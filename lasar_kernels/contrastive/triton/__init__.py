"""The contrastive ops on the GPU."""

from lasar_kernels.contrastive.triton.dense import matmul, project_rows, reduce_block, row_scales, weigh_block
from lasar_kernels.contrastive.triton.indexed import indexed_backward, indexed_forward

__all__ = ["indexed_backward", "indexed_forward", "matmul", "project_rows", "reduce_block", "row_scales", "weigh_block"]

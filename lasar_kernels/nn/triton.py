"""The product of a few rows with a weight, on the GPU."""

import triton
import triton.language as tl
from torch import Tensor

from lasar_kernels.nn.linear import Product
from lasar_kernels.triton_common.arithmetic import load, store
from lasar_kernels.triton_common.device import INTERPRETED, cdiv


@triton.jit
def _matvec_kernel(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, output: tl.tensor,
    OUTPUTS: tl.constexpr, G: tl.constexpr, D: tl.constexpr, BLOCK_O: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """output[r,o] = x[r, o // (OUTPUTS / G)] · weight[o] + bias[o]. A program owns BLOCK_O outputs of one row r.

    The loop is unrolled, so that all of a program's loads are in flight at once.
    """
    row = tl.program_id(1)
    outputs = tl.program_id(0) * BLOCK_O + tl.arange(0, BLOCK_O)
    inside = outputs < OUTPUTS
    weight += outputs.to(tl.int64)[:, None] * D
    x += (row * G + outputs // (OUTPUTS // G))[:, None] * D
    sums = tl.zeros([BLOCK_O, BLOCK_D], tl.float32)
    for start in tl.static_range(0, D, BLOCK_D):
        columns = start + tl.arange(0, BLOCK_D)[None, :]
        kept = inside[:, None] & (columns < D)
        sums += load(weight + columns, kept) * load(x + columns, kept)
    result = tl.sum(sums, 1)
    if bias is not None:
        result += load(bias + outputs, inside)
    store(output + row * OUTPUTS + outputs, result, inside)


def matvec(x: Tensor, weight: Tensor, bias: Tensor | None, out: Product) -> None:
    (R, G, D), outputs = x.shape, weight.shape[0]
    block = 32 if INTERPRETED else 4  # Few outputs a program, so that a width of a thousand fills the GPU.
    _matvec_kernel[cdiv(outputs, block), R](x, weight, bias, out.output, outputs, G, D, block, 256, num_warps=4)

"""Dense products: cuBLAS where it wins, and a tensor-core kernel for the float32 and mixed products it has none for."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lasar_kernels.triton_common.arithmetic import dot, dot_unrounded, load, store
from lasar_kernels.triton_common.device import INTERPRETED, alignment, cdiv, current_gpu, tf32_allowed

# Below this many multiply-adds, cuBLAS's float32 kernels win by their choice of small tiles.
_LARGE = 1 << 29
_HOPPER_TILES = {"BLOCK_M": 128, "BLOCK_N": 128, "BLOCK_K": 32, "num_warps": 8, "num_stages": 3}
_TILES = {"BLOCK_M": 64, "BLOCK_N": 64, "BLOCK_K": 32, "num_warps": 4, "num_stages": 3}


@triton.jit
def _tile(
    matrix: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
    TRANSPOSED: tl.constexpr,
    ALIGN: tl.constexpr,
) -> tl.tuple:
    """Pointers and mask. The stride and the contiguous extent are multiples of ALIGN, which this lets Triton see."""
    stride = stride // ALIGN * ALIGN
    if TRANSPOSED:
        pointers = matrix + rows[:, None] + columns[None, :].to(tl.int64) * stride
        height = height // ALIGN * ALIGN
    else:
        pointers = matrix + rows[:, None].to(tl.int64) * stride + columns[None, :]
        width = width // ALIGN * ALIGN
    return pointers, (rows < height)[:, None] & (columns < width)[None, :]


@triton.jit(do_not_specialize=range(3, 14))
def _matmul_kernel(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    M: tl.int32,
    N: tl.int32,
    K: tl.int32,
    splits: tl.int32,
    accumulate: tl.int32,
    a_batch: tl.int64,
    b_batch: tl.int64,
    out_batch: tl.int64,
    a_stride: tl.int64,
    b_stride: tl.int64,
    out_stride: tl.int64,
    A_TRANSPOSED: tl.constexpr,
    B_TRANSPOSED: tl.constexpr,
    ALIGN: tl.constexpr,
    ROUNDED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """A program owns one tile of the output, for one batch entry and one of `splits` parts of the inner dimension."""
    row_tiles, column_tiles = tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N)
    program = tl.program_id(0)
    columns = program % column_tiles * BLOCK_N + tl.arange(0, BLOCK_N)
    rows = program // column_tiles % row_tiles * BLOCK_M + tl.arange(0, BLOCK_M)
    part = program // (column_tiles * row_tiles)
    a += part // splits * (a_batch // ALIGN * ALIGN)
    b += part // splits * (b_batch // ALIGN * ALIGN)
    out += part * (out_batch // ALIGN * ALIGN)

    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range(part % splits, tl.cdiv(K, BLOCK_K), splits):
        inner = step * BLOCK_K + tl.arange(0, BLOCK_K)
        left = load(*_tile(a, rows, inner, M, K, a_stride, A_TRANSPOSED, ALIGN))
        right = load(*_tile(b, inner, columns, K, N, b_stride, B_TRANSPOSED, ALIGN))
        total = dot(left, right, total) if ROUNDED else dot_unrounded(left, right, total)
    pointers, inside = _tile(out, rows, columns, M, N, out_stride, False, ALIGN)
    if accumulate:
        total += load(pointers, inside)
    store(pointers, total, inside)


def matmul(a: Tensor, b: Tensor, out: Tensor, accumulate: bool = False, *, steady: bool = True) -> None:
    """out (+)= a·b, accumulated in float32, for matrices or batches of them.

    Each operand has a unit stride along its rows or its columns; `out` along its rows. `steady` says that the
    operands' contiguous extents are fixed widths, so that a kernel may be compiled for their alignment.
    """
    if a.ndim == 2:
        a, b, out = a[None], b[None], out[None]
    rounded = tf32_allowed()
    if a.dtype == b.dtype:
        small = out.numel() * a.shape[2] < _LARGE
        if not INTERPRETED and (a.dtype != torch.float32 or rounded or small or not steady):
            return _cublas(a, b, out, accumulate)
    elif torch.float16 in (a.dtype, b.dtype):
        rounded = True  # TF32 has float16's digits and float32's range.

    (batch, M, K), N = a.shape, b.shape[2]
    gpu = current_gpu()
    options = _HOPPER_TILES if gpu.is_hopper and steady else _TILES
    tiles = batch * cdiv(M, options["BLOCK_M"]) * cdiv(N, options["BLOCK_N"])
    splits = max(1, min(4 * gpu.multiprocessors // tiles, K // 512))
    target = out if splits == 1 else out.new_empty(batch * splits, M, N, dtype=torch.float32)
    a_transposed, b_transposed = (x.stride(2) != 1 for x in (a, b))
    strides = [x.stride(0) if len(x) > 1 else 0 for x in (a, b, target)]
    strides += [a.stride(1 + a_transposed), b.stride(1 + b_transposed), target.stride(1)]
    align = alignment(*strides, M if a_transposed else K, K if b_transposed else N, N) if steady else 1
    sizes = (M, N, K, splits, int(accumulate and splits == 1), *strides)
    _matmul_kernel[(tiles * splits,)](a, b, target, *sizes, a_transposed, b_transposed, align, rounded, **options)
    if splits > 1:
        total = target.view(batch, splits, M, N).sum(1)
        (out.add_ if accumulate else out.copy_)(total)


def _cublas(a: Tensor, b: Tensor, out: Tensor, accumulate: bool) -> None:
    wider = () if out.dtype == a.dtype else (out.dtype,)
    if len(a) == 1:  # Only the unbatched call splits a long inner dimension.
        a, b, out = a[0], b[0], out[0]
    multiply, multiply_add = (torch.mm, torch.addmm) if a.ndim == 2 else (torch.bmm, torch.baddbmm)
    if accumulate:
        multiply_add(out, a, b, *wider, out=out)
    else:
        multiply(a, b, *wider, out=out)

"""Dense products: cuBLAS where it wins, and a tensor-core kernel for the float32 and mixed products it has none for."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lasar_kernels.triton_common.arithmetic import dot, dot_split, load, split, store
from lasar_kernels.triton_common.device import INTERPRETED, alignment, cdiv, current_gpu, tf32_allowed

# Below this many multiply-adds, cuBLAS's float32 kernels win by their choice of small tiles.
_LARGE = 1 << 30
_PACKED = tl.constexpr(64)  # The packed operand's sides are padded to this.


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


@triton.jit(do_not_specialize=["K", "N", "batch_stride", "stride"])
def _pack_kernel(
    b: tl.tensor,
    planes: tl.tensor,
    K: tl.int32,
    N: tl.int32,
    batch_stride: tl.int64,
    stride: tl.int64,
    TRANSPOSED: tl.constexpr,
    ALIGN: tl.constexpr,
    PLANES: tl.constexpr,
) -> None:
    """b [batch,K,N] as its TF32 terms [batch,PLANES,N,K], padded with zeros. A program owns a square of it.

    Tensor cores read TF32 straight from shared memory only if its inner dimension is contiguous.
    """
    depth, width = tl.cdiv(K, _PACKED), tl.cdiv(N, _PACKED)
    program = tl.program_id(0)
    k, n = program % depth * _PACKED + tl.arange(0, _PACKED), program // depth % width * _PACKED + tl.arange(0, _PACKED)
    batch = (program // (depth * width)).to(tl.int64)
    high, low = split(
        load(*_tile(b + batch * (batch_stride // ALIGN * ALIGN), k, n, K, N, stride, TRANSPOSED, ALIGN)), tl.float32
    )
    cells = ((batch * PLANES * width) * _PACKED + n[None, :]) * (depth * _PACKED) + k[:, None]
    tl.store(planes + cells, high)
    if PLANES == 2:
        tl.store(planes + cells + width.to(tl.int64) * depth * (_PACKED * _PACKED), low)


@triton.jit(do_not_specialize=range(3, 11))
def _matmul_kernel(
    a: tl.tensor,
    planes: tl.tensor,
    out: tl.tensor,
    M: tl.int32,
    N: tl.int32,
    K: tl.int32,
    splits: tl.int32,
    a_batch: tl.int64,
    a_stride: tl.int64,
    out_batch: tl.int64,
    out_stride: tl.int64,
    A_TRANSPOSED: tl.constexpr,
    A_ALIGN: tl.constexpr,
    OUT_TRANSPOSED: tl.constexpr,
    OUT_ALIGN: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    PLANES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """A program owns one tile of the output, for one batch entry and one of `splits` parts of the inner dimension."""
    row_tiles, column_tiles = tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N)
    program = tl.program_id(0)
    columns = program % column_tiles * BLOCK_N + tl.arange(0, BLOCK_N)
    rows = program // column_tiles % row_tiles * BLOCK_M + tl.arange(0, BLOCK_M)
    part = (program // (column_tiles * row_tiles)).to(tl.int64)
    depth, width = tl.cdiv(K, _PACKED) * _PACKED, (tl.cdiv(N, _PACKED) * _PACKED).to(tl.int64)
    a += part // splits * (a_batch // A_ALIGN * A_ALIGN)
    out += part * (out_batch // OUT_ALIGN * OUT_ALIGN)
    planes += (part // splits * PLANES * width + tl.minimum(columns, width - 1)[None, :]) * depth

    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range((part % splits).to(tl.int32), tl.cdiv(K, BLOCK_K), splits):
        inner = step * BLOCK_K + tl.arange(0, BLOCK_K)
        left = load(*_tile(a, rows, inner, M, K, a_stride, A_TRANSPOSED, A_ALIGN))
        high = tl.load(planes + inner[:, None])
        if PLANES == 1:
            total = dot(left, high, total)
        else:
            total = dot_split(left, high, tl.load(planes + width * depth + inner[:, None]), total)
    pointers, inside = _tile(out, rows, columns, M, N, out_stride, OUT_TRANSPOSED, OUT_ALIGN)
    if ACCUMULATE:
        total += load(pointers, inside)
    store(pointers, total, inside)


def _layout(matrices: Tensor, steady: bool) -> tuple[int, int, bool, int]:
    """The batch stride, the other stride, whether the rows are the contiguous axis, and the alignment."""
    transposed = matrices.stride(2) != 1
    strides = matrices.stride(0) if len(matrices) > 1 else 0, matrices.stride(1 + transposed)
    return *strides, transposed, alignment(*strides, matrices.shape[2 - transposed]) if steady else 1


def matmul(
    a: Tensor, b: Tensor, out: Tensor, accumulate: bool = False, *, a_steady: bool = True, out_steady: bool = True
) -> None:
    """out (+)= a·b, accumulated in float32, for matrices or batches of them.

    Each has a unit stride along its rows or its columns. One is steady, as `b` must be, if its contiguous extent is a
    fixed width, so that a kernel may be compiled for its alignment.
    """
    if a.ndim == 2:
        a, b, out = a[None], b[None], out[None]
    rounded = tf32_allowed()
    if a.dtype == b.dtype:
        if not INTERPRETED and (a.dtype != torch.float32 or rounded or out.numel() * a.shape[2] < _LARGE):
            return _cublas(a, b, out, accumulate)
    elif torch.float16 in (a.dtype, b.dtype):
        rounded = True  # TF32 has float16's digits and float32's range.
    if a.stride(2) != 1 and a_steady and a.shape[1] < b.shape[2]:  # Pack the smaller operand.
        a, b, out = b.mT, a.mT, out.mT

    (batch, M, K), N = a.shape, b.shape[2]
    depth, width, count = cdiv(K, _PACKED.value), cdiv(N, _PACKED.value), 1 if rounded else 2
    planes = a.new_empty(batch * count * width * depth * _PACKED.value**2, dtype=torch.float32)
    _pack_kernel[(batch * width * depth,)](b, planes, K, N, *_layout(b, steady=True), count)

    gpu = current_gpu()
    a_layout = _layout(a, a_steady)
    aligned = a_layout[3] > 1 and (not accumulate or _layout(out, out_steady)[3] > 1)
    block_n = 128 if gpu.is_hopper and aligned else 64  # Unaligned loads take many registers.
    tiles = batch * cdiv(M, 64) * cdiv(N, block_n)
    splits = max(1, min(6 * gpu.multiprocessors // tiles, K // 512))
    target = out if splits == 1 else out.new_empty(batch * splits, M, N, dtype=torch.float32)
    out_layout = _layout(target, out_steady)
    sizes = (M, N, K, splits, *a_layout[:2], *out_layout[:2])
    options = (*a_layout[2:], *out_layout[2:], accumulate and splits == 1, count, 64, block_n, 32)
    _matmul_kernel[(tiles * splits,)](a, planes, target, *sizes, *options, num_warps=4 if gpu.is_hopper else 8)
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

"""Device functions for products and rounding, which give the same results under the interpreter."""

import triton
import triton.language as tl

from lasar_kernels.triton_common.device import INTERPRETED

_INTERPRETED = tl.constexpr(INTERPRETED)
_ACCURATE = tl.constexpr("tf32x3")
INF = tl.constexpr(float("inf"))


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """float32 to `dtype`, rounded to nearest."""
    if _INTERPRETED and dtype == tl.bfloat16:  # The interpreter's own cast truncates.
        bits = x.to(tl.uint32, bitcast=True)
        rounded = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        result = rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        result = x.to(dtype)
    return result


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    """Any float to float32."""
    if _INTERPRETED and x.dtype == tl.bfloat16:  # The interpreter's own cast is slow, and wrong for subnormals.
        result = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        result = x.to(tl.float32)
    return result


@triton.jit
def load(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Read as float32, with zeros where masked."""
    return widen(tl.load(pointers, mask, 0.0))


@triton.jit
def store(pointers: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointers, narrow(x, pointers.dtype.element_ty), mask)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr = _ACCURATE) -> tl.tensor:
    """total + a·b for operands of one dtype. PRECISION applies to float32."""
    if _INTERPRETED:  # Its bfloat16 product returns garbage.
        total = tl.dot(widen(a), widen(b), total)
    elif a.dtype == tl.float32:
        total = tl.dot(a, b, total, input_precision=PRECISION)
    else:
        total = tl.dot(a, b, total)
    return total


@triton.jit
def dot_unrounded(data: tl.tensor, factor: tl.tensor, total: tl.tensor) -> tl.tensor:
    """total + data·factor, where a float32 factor meets half data as two half terms rather than being rounded."""
    if factor.dtype == data.dtype:
        total = dot(data, factor, total)
    elif data.dtype == tl.float32:
        total = dot(data, widen(factor), total)
    else:
        high = narrow(widen(factor), data.dtype)
        total = dot(data, high, dot(data, narrow(widen(factor) - widen(high), data.dtype), total))
    return total


@triton.jit
def finite_or_zero(peak: tl.tensor) -> tl.tensor:
    """A running maximum that is safe to subtract: with nothing kept yet it is −inf, and −inf − −inf is NaN."""
    return tl.where(peak == -INF, 0.0, peak)


@triton.jit
def softmax_step(
    scores: tl.tensor, peak: tl.tensor, total: tl.tensor, axis: tl.constexpr
) -> tl.tuple:
    """One tile of an online softmax: its weights, the factor on what came before, and the new peak and total."""
    new_peak = tl.maximum(peak, tl.max(scores, axis))
    shift = finite_or_zero(new_peak)
    weights = tl.exp(scores - tl.expand_dims(shift, axis))
    fade = tl.exp(peak - shift)
    return weights, fade, new_peak, total * fade + tl.sum(weights, axis)

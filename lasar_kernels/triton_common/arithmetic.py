"""Device functions for products and rounding, which give the same results under the interpreter."""

import triton
import triton.language as tl

from lasar_kernels.triton_common.device import INTERPRETED

_INTERPRETED = tl.constexpr(INTERPRETED)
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
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """total + a·b in one tensor-core product, for operands of one dtype. float32 is cut to TF32."""
    if _INTERPRETED:  # It gets bfloat16 wrong, knows no TF32, and rounds after every term, as tensor cores do not.
        left, right = _tf32(widen(a)).to(tl.float64), _tf32(widen(b)).to(tl.float64)
        total = tl.dot(left, right, total.to(tl.float64), out_dtype=tl.float64).to(tl.float32)
    else:
        total = tl.dot(a, b, total, input_precision="tf32")
    return total


@triton.jit
def _tf32(x: tl.tensor) -> tl.tensor:
    return (x.to(tl.int32, bitcast=True) & -0x2000).to(tl.float32, bitcast=True)


@triton.jit
def split(x: tl.tensor, dtype: tl.constexpr) -> tl.tuple:
    """float32 as two terms, high and low, that tensor cores multiply in `dtype` with little loss."""
    high = _tf32(x) if dtype == tl.float32 else narrow(x, dtype)
    return high, narrow(x - widen(high), dtype)


@triton.jit
def dot_split(a: tl.tensor, high: tl.tensor, low: tl.tensor, total: tl.tensor) -> tl.tensor:
    """total + a·(high + low). A float32 `a` is split too: three TF32 products keep float32's accuracy."""
    if a.dtype == tl.float32:
        a_high, a_low = split(a, tl.float32)
        # Added apart: a tensor core's accumulator truncates, and that bias would grow with the number of steps.
        total += dot(a_high, high, dot(a_high, low, dot(a_low, high, tl.zeros_like(total))))
    else:
        total = dot(a, high, dot(a, low, total))
    return total


@triton.jit
def dot_unrounded(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """total + a·b for any dtypes, with neither operand rounded."""
    if a.dtype == b.dtype and a.dtype != tl.float32:
        total = dot(a, b, total)
    elif a.dtype == tl.float32 and b.dtype != tl.float32:
        high, low = split(a, b.dtype)
        total = dot(high, b, dot(low, b, total))
    else:
        high, low = split(widen(b), a.dtype)
        total = dot_split(a, high, low, total)
    return total


@triton.jit
def finite_or_zero(peak: tl.tensor) -> tl.tensor:
    """A running maximum that is safe to subtract: with nothing kept yet it is −inf, and −inf − −inf is NaN."""
    return tl.where(peak == -INF, 0.0, peak)


@triton.jit
def softmax_step(scores: tl.tensor, peak: tl.tensor, total: tl.tensor, axis: tl.constexpr) -> tl.tuple:
    """One tile of an online softmax: its weights, the factor on what came before, and the new peak and total."""
    new_peak = tl.maximum(peak, tl.max(scores, axis))
    shift = finite_or_zero(new_peak)
    weights = tl.exp(scores - tl.expand_dims(shift, axis))
    fade = tl.exp(peak - shift)
    return weights, fade, new_peak, total * fade + tl.sum(weights, axis)

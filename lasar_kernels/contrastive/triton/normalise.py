"""`F.normalize`'s rule, as device functions."""

import triton
import triton.language as tl


@triton.jit
def scale_of(square: tl.tensor) -> tl.tensor:
    """1 / max(norm, 1e-12), from the squared norm."""
    return tl.where(square <= 1e-24, 1e12, 1 / tl.sqrt_rn(square))


@triton.jit
def radial_factor(scale: tl.tensor) -> tl.tensor:
    """The factor on a gradient's part along its own row. A clamped norm is a constant, and has none."""
    return tl.where(scale >= 1e12, 0.0, scale * scale)

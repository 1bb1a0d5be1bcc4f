"""Episodic pooling on the GPU. Each pass reads the tokens once, and a scan over per-frame results links the frames."""

from lasar_kernels.pooling.triton.backward import pool_backward
from lasar_kernels.pooling.triton.forward import pool_forward

__all__ = ["pool_backward", "pool_forward"]

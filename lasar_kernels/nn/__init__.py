"""Modules built on the kernels."""

from lasar_kernels.nn.atlas import Atlas
from lasar_kernels.nn.attention_pool import AttentionPool
from lasar_kernels.nn.info_nce import InfoNCE
from lasar_kernels.nn.vector_quantizer import VectorQuantizer

__all__ = ["Atlas", "AttentionPool", "InfoNCE", "VectorQuantizer"]

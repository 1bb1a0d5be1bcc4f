"""Fused kernels for streaming attention pooling, atlas attention with exact lookup, and hard-negative InfoNCE."""

from lasar_kernels import nn
from lasar_kernels.atlas.attention import atlas_attention
from lasar_kernels.atlas.lookup import nearest_code
from lasar_kernels.atlas.vq import VQLoss, vq_loss
from lasar_kernels.backends import backend_for, use_backend
from lasar_kernels.contrastive.losses import grouped_info_nce, hard_negative_info_nce, info_nce
from lasar_kernels.contrastive.sampling import sample_hard_negatives
from lasar_kernels.patching.swap import patch
from lasar_kernels.pooling.pool import episodic_pool
from lasar_kernels.pooling.state import PoolState

__all__ = [
    "PoolState",
    "VQLoss",
    "atlas_attention",
    "backend_for",
    "episodic_pool",
    "grouped_info_nce",
    "hard_negative_info_nce",
    "info_nce",
    "nearest_code",
    "nn",
    "patch",
    "sample_hard_negatives",
    "use_backend",
    "vq_loss",
]

"""Episodic pooling in plain PyTorch."""

import math

import torch
from torch import Tensor

from lasar_kernels.ops import accumulation_dtype
from lasar_kernels.pooling.state import PoolState


def episodic_pool(
    tokens: Tensor, queries: Tensor, mask: Tensor | None, state: PoolState, decay: float
) -> tuple[Tensor, PoolState]:
    x = tokens.to(accumulation_dtype(tokens, queries))
    if mask is not None:
        x = x.where(mask[..., None], 0)
    scores = queries.to(x.dtype) @ x.mT  # [B,T,H,N]
    if mask is not None:
        scores = scores.where(mask[:, :, None], -torch.inf)
    weights, frame_log_weights = _softmax(scores)
    frame_means = weights @ x  # [B,T,H,D]

    mean, log_weight = state.mean, state.log_weight
    pooled = []
    for frame_mean, frame_log_weight in zip(frame_means.unbind(1), frame_log_weights.unbind(1), strict=True):
        shares, log_weight = _softmax(torch.stack([log_weight + math.log(decay), frame_log_weight], -1))
        mean = shares[..., :1] * mean + shares[..., 1:] * frame_mean
        pooled.append(mean.to(tokens.dtype))
    return torch.stack(pooled, 1) if pooled else frame_means.to(tokens.dtype), PoolState(mean, log_weight)


def _softmax(scores: Tensor) -> tuple[Tensor, Tensor]:
    """Softmax and log-sum-exp. Where every score is −inf: zeros and −inf, with zero gradients."""
    nothing = (scores == -torch.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(nothing, 0)
    return scores.softmax(-1).masked_fill(nothing, 0), scores.logsumexp(-1).masked_fill(nothing[..., 0], -torch.inf)

"""The atlas ops in plain PyTorch, on rows [R,D]."""

import torch
from torch import Tensor

from lasar_kernels.ops import accumulation_dtype, widest_dtype

USAGE_FLOOR = 1e-37  # Under the logarithm, so that an unused code has a finite gradient.


def attention(query: Tensor, keys: Tensor, values: Tensor, heads: int, scale: float) -> Tensor:
    dtype = accumulation_dtype(query, keys, values)
    q, k, v = (rows.to(dtype).unflatten(1, (heads, -1)).transpose(0, 1) for rows in (query, keys, values))
    return ((scale * q @ k.mT).softmax(-1) @ v).transpose(0, 1).flatten(1).to(query.dtype)


def nearest_code(x: Tensor, codes: Tensor) -> Tensor:
    if codes.shape[0] == 0:
        return x.new_empty(0, dtype=torch.int64)
    x, codes = (rows.detach().to(widest_dtype(x.device)) for rows in (x, codes))
    # Differences, not products: only they keep near ties apart when the data is far from the origin.
    distances = torch.cdist(x, codes, compute_mode="donot_use_mm_for_euclid_dist")
    return distances.masked_fill(distances.isnan(), torch.inf).argmin(-1)


def vq_terms(x: Tensor, codes: Tensor, mask: Tensor | None, temperature: float) -> tuple[Tensor, ...]:
    """The codebook and commitment losses, the usage, its entropy and the indices."""
    dtype = accumulation_dtype(x, codes)
    kept = x.new_ones(x.shape[0], 1, dtype=torch.bool) if mask is None else mask[:, None]
    x, codes = x.to(dtype).where(kept, 0), codes.to(dtype)
    indices = nearest_code(x, codes)
    nearest = codes[indices]
    count = kept.sum().clamp_min(1)
    differences = x.detach() - nearest, x - nearest.detach()
    errors = [difference.where(kept, 0).square().sum() / (count * max(x.shape[1], 1)) for difference in differences]

    centre = codes.detach().mean(0)
    x, codes = x - centre, codes - centre
    assignments = ((2 * x @ codes.T - codes.square().sum(-1)) / temperature).softmax(-1).where(kept, 0)
    usage = assignments.sum(0, dtype=widest_dtype(x.device)) / count
    entropy = -(usage * usage.clamp_min(USAGE_FLOOR).log()).sum()
    return *errors, usage.to(dtype), entropy.to(dtype), indices.where(kept[:, 0], -1)

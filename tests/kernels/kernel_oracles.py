"""The definitions of the ops, written for clarity and sharing no code or method with the reference back end."""

import math

import torch
import torch.nn.functional as F


def pool(tokens, queries, mask=None, mean=None, log_weight=None, decay=1.0):
    """One softmax for each frame over the whole episode, with the state as one more token."""
    B, T, N, _ = tokens.shape
    H = len(queries)
    kept = (tokens.new_ones(B, T, N, dtype=torch.bool) if mask is None else mask).flatten(1)
    flat = tokens.flatten(1, 2).where(kept[..., None], 0)
    frames = torch.arange(T, device=tokens.device, dtype=tokens.dtype)
    age = frames[:, None] - frames.repeat_interleave(N)
    scores = torch.einsum("bsd,hd->bhs", flat, queries)[:, None] + age[:, None] * math.log(decay)
    scores = scores.where((age >= 0)[:, None] & kept[:, None, None], -math.inf)
    if mean is None:
        mean, log_weight = tokens.new_zeros(B, H, 1), tokens.new_full((B, H), -math.inf)
    past = log_weight[:, None] + (frames[:, None] + 1) * math.log(decay)
    scores = torch.cat([past[..., None], scores], -1)
    top = scores.detach().amax(-1, keepdim=True)
    weights = (scores - top.nan_to_num(neginf=0)).exp()
    total = weights.sum(-1, keepdim=True).clamp_min(0.5)  # At least 1, unless nothing is kept.
    pooled = (weights[..., :1] * mean[:, None] + torch.einsum("bths,bsd->bthd", weights[..., 1:], flat)) / total
    return {"pooled": pooled, "mean": pooled[:, -1], "log_weight": (top + total.log())[:, -1, :, 0]}


def attention(query, keys, values, heads=1, scale=None, return_nearest=False):
    scale = (query.shape[-1] / heads) ** -0.5 if scale is None else scale
    per_head = zip(query.chunk(heads, -1), keys.chunk(heads, -1), values.chunk(heads, -1), strict=True)
    output = torch.cat([torch.softmax(scale * (q @ k.T), -1) @ v for q, k, v in per_head], -1)
    return {"output": output, **(nearest(query, keys) if return_nearest else {})}


def squared_distances(x, codes):
    """[...,K] in float64, from the differences themselves."""
    rows, codes = x.detach().double().flatten(0, -2) if x.ndim > 1 else x.detach().double()[None], codes.detach()
    blocks = rows.split(max(2**24 // codes.numel(), 1))
    distances = torch.cat([(block[:, None] - codes.double()).square().sum(-1) for block in blocks])
    return distances.view(*x.shape[:-1], len(codes))


def nearest(x, codes):
    return {"indices": squared_distances(x, codes).argmin(-1)}


def vq(x, codes, mask=None, temperature=None):
    mask = x.new_ones(x.shape[:-1], dtype=torch.bool) if mask is None else mask
    rows = x[mask]
    indices = torch.full_like(mask, -1, dtype=torch.int64)
    indices[mask] = nearest(rows, codes)["indices"]
    chosen = codes[indices[mask]]
    u, e = rows - codes[0].detach(), codes - codes[0].detach()
    distances = u.square().sum(-1, keepdim=True) - 2 * u @ e.T + e.square().sum(-1)
    usage = torch.softmax(-distances / (temperature or x.shape[-1] ** 0.5), -1).sum(0) / max(len(rows), 1)
    return {
        "indices": indices,
        "codebook": (rows.detach() - chosen).square().sum() / max(rows.numel(), 1),
        "commitment": (rows - chosen.detach()).square().sum() / max(rows.numel(), 1),
        "usage": usage,
        "entropy": torch.special.entr(usage[usage > 0]).sum(),
    }


def _cosines(rows, columns):
    return F.normalize(rows, dim=-1) @ F.normalize(columns, dim=-1).mT


def _reduced(losses, counted, reduction):
    return {"loss": {"none": losses, "sum": losses.sum(), "mean": losses.sum() / max(counted, 1)}[reduction]}


def hard_negative(anchors, bank, positives, negatives, temperature=0.07, reduction="mean", in_batch=False):
    """A cross-entropy for each anchor over its list of candidates."""
    logits = _cosines(anchors, bank) / temperature
    positives, losses = positives.tolist(), []
    for row, positive, own in zip(logits, positives, negatives.tolist(), strict=True):
        shared = [other for other in positives if in_batch and other != positive]
        candidates = [positive, *(index for index in own + shared if index >= 0)]
        losses.append(-row[candidates].log_softmax(0)[0] if positive >= 0 else row[:0].sum())
    return _reduced(torch.stack(losses), sum(positive >= 0 for positive in positives), reduction)


def grouped(features, groups, temperature=0.07, reduction="mean"):
    A = len(features)
    others = ~torch.eye(A, dtype=torch.bool, device=features.device)
    log_probabilities = (_cosines(features, features) / temperature)[others].view(A, A - 1).log_softmax(-1)
    positive = (groups[:, None] == groups)[others].view(A, A - 1)
    losses = -(log_probabilities * positive).sum(-1) / positive.sum(-1).clamp_min(1)
    return _reduced(losses, int(positive.any(-1).sum()), reduction)


def info_nce(query, positive_key, negative_keys=None, temperature=0.1, reduction="mean", negative_mode="unpaired"):
    logits = _cosines(query, positive_key)
    targets = torch.arange(len(query), device=query.device)
    if negative_keys is not None:
        paired = negative_mode == "paired"
        negative = _cosines(query[:, None], negative_keys)[:, 0] if paired else _cosines(query, negative_keys)
        logits, targets = torch.cat([logits.diagonal()[:, None], negative], 1), targets * 0
    return _reduced(F.cross_entropy(logits / temperature, targets, reduction="none"), len(query), reduction)

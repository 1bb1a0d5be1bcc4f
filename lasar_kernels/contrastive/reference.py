"""The two kinds of contrast in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lasar_kernels.contrastive.exclude import Exclude
from lasar_kernels.ops import accumulation_dtype


def indexed_losses(
    anchors: Tensor, bank: Tensor, candidates: Tensor, temperature: Tensor, others: Tensor | None
) -> Tensor:
    dtype = accumulation_dtype(anchors, bank)
    counted = candidates[:, :1] >= 0
    present = (candidates >= 0) & counted
    padded = F.pad(bank.to(dtype), (0, 0, 0, 1))  # −1 reads a row of zeros.
    rows = F.normalize(padded[candidates.where(present, -1)], dim=-1)
    logits = (rows * F.normalize(anchors.to(dtype).where(counted, 0), dim=-1)[:, None]).sum(-1) / temperature
    logits = logits.where(present | ~counted, -torch.inf)
    if others is not None:
        logits = torch.cat([logits, others[:, None].where(counted, 0)], 1)
    return -logits.log_softmax(-1)[:, 0].where(counted[:, 0], 0)


def dense_contrast(
    anchors: Tensor, columns: Tensor, labels: Tensor, column_labels: Tensor, temperature: Tensor, exclude: int
) -> tuple[Tensor, Tensor, Tensor]:
    dtype = accumulation_dtype(anchors, columns)
    logits = F.normalize(anchors.to(dtype), dim=-1) @ F.normalize(columns.to(dtype), dim=-1).T / temperature
    positive = labels[:, None] == column_labels
    kept = torch.ones_like(positive)
    if exclude == Exclude.SELF:
        kept = ~torch.eye(anchors.shape[0], dtype=torch.bool, device=anchors.device)
    elif exclude == Exclude.POSITIVES:
        kept = ~positive & (column_labels >= 0)
    positive = positive & kept
    counts = positive.sum(-1)
    some = kept.any(-1)
    log_partition = logits.where(kept | ~some[:, None], -torch.inf).logsumexp(-1).where(some, -torch.inf)
    return log_partition, logits.where(positive, 0).sum(-1) / counts.clamp_min(1), counts

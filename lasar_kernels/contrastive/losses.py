"""The public InfoNCE losses. All use cosine similarity and return float32 (float64 for float64 inputs)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lasar_kernels.checks import as_temperature, check_tensor, check_values
from lasar_kernels.contrastive.dense import dense_contrast, dense_losses
from lasar_kernels.contrastive.exclude import Exclude
from lasar_kernels.contrastive.indexed import indexed_losses
from lasar_kernels.ops import accumulation_dtype


def hard_negative_info_nce(
    anchors: Tensor,
    bank: Tensor,
    positives: Tensor,
    negatives: Tensor,
    *,
    temperature: float | Tensor = 0.07,
    reduction: str = "mean",
    in_batch: bool = False,
) -> Tensor:
    """InfoNCE in which each anchor has its own positive and negatives among the rows of a bank.

    Args:
        anchors: [A,D]. May be `bank` itself.
        bank: [M,D]. Its rows are read in place, never gathered.
        positives: integer [A] into the bank. An anchor with −1 has loss 0 and is left out of the mean.
        negatives: integer [A,n] into the bank, padded with −1.
        temperature: a number or a tensor of one element, which may be learned.
        reduction: "mean", "sum" or "none".
        in_batch: also count the other anchors' positives as negatives, except the anchor's own positive row.
    """
    check_tensor("anchors", anchors, ("A", "D"))
    A, D = anchors.shape
    check_tensor("bank", bank, ("M", D), beside=anchors)
    check_tensor("positives", positives, (A,), kind="integer", beside=anchors)
    check_tensor("negatives", negatives, (A, "n"), kind="integer", beside=anchors)
    temperature = _temperature_tensor(temperature, anchors, bank)
    candidates = torch.cat([positives.long()[:, None], negatives.long()], 1)
    in_range = candidates.clamp(-1, bank.shape[0] - 1) == candidates
    check_values(in_range, "positives and negatives must be indices into bank, or -1: one is out of range")

    positives = candidates[:, 0]
    counted = positives >= 0
    others = None
    if in_batch and bank.shape[0] > 0:
        # Anchors without a positive, and their stand-in rows, are zeroed so that nothing in them reaches a product.
        rows = anchors.where(counted[:, None], 0)
        columns = F.embedding(positives.clamp(0, bank.shape[0] - 1), bank).where(counted[:, None], 0)
        others = dense_contrast(rows, columns, positives, positives, temperature, Exclude.POSITIVES).log_partition
    return _reduce(indexed_losses(anchors, bank, candidates, temperature, others), reduction, counted)


def grouped_info_nce(
    features: Tensor, groups: Tensor, *, temperature: float | Tensor = 0.07, reduction: str = "mean"
) -> Tensor:
    """The supervised contrastive loss of `features` [A,D] with integer `groups` [A], in O(A·D) memory.

    A row's loss is minus the mean log-probability of the other rows of its group, among all other rows. A row that
    is alone in its group has loss 0 and is left out of the mean.
    """
    check_tensor("features", features, ("A", "D"))
    check_tensor("groups", groups, (features.shape[0],), kind="integer", beside=features)
    temperature, summed = _temperature_tensor(temperature, features), reduction != "none"
    losses, counted = dense_losses(features, features, groups.long(), temperature, Exclude.SELF, summed=summed)
    return _reduce(losses, reduction, counted)


def info_nce(
    query: Tensor,
    positive_key: Tensor,
    negative_keys: Tensor | None = None,
    temperature: float | Tensor = 0.1,
    reduction: str = "mean",
    negative_mode: str = "unpaired",
) -> Tensor:
    """info-nce-pytorch's function, argument for argument.

    Row i of `query` [A,D] matches row i of `positive_key` [A,D]. Its negatives are the other positive keys or, if
    given, `negative_keys`: [M,D] for all queries ("unpaired") or [A,M,D], M for each ("paired").
    """
    check_tensor("query", query, ("A", "D"))
    A, D = query.shape
    check_tensor("positive_key", positive_key, (A, D), beside=query)
    temperature = _temperature_tensor(temperature, query, positive_key)
    own = torch.arange(A, device=query.device)

    if negative_keys is None:
        summed = reduction != "none"
        losses, counted = dense_losses(query, positive_key, own, temperature, Exclude.NOTHING, summed=summed)
        return _reduce(losses, reduction, counted)
    if negative_mode == "unpaired":
        check_tensor("negative_keys", negative_keys, ("M", D), beside=query)
        nobody = own.new_full((negative_keys.shape[0],), -1)
        others = dense_contrast(query, negative_keys, own, nobody, temperature, Exclude.NOTHING).log_partition
        losses = indexed_losses(query, positive_key, own[:, None], temperature, others)
    elif negative_mode == "paired":
        check_tensor("negative_keys", negative_keys, (A, "M", D), beside=query)
        bank = torch.cat([positive_key[:, None], negative_keys], 1)
        candidates = torch.arange(A * bank.shape[1], device=query.device).view(bank.shape[:2])
        losses = indexed_losses(query, bank.flatten(0, 1), candidates, temperature)
    else:
        raise ValueError(f"negative_mode must be 'unpaired' or 'paired', got {negative_mode!r}")
    return _reduce(losses, reduction)


def _temperature_tensor(temperature: float | Tensor, *inputs: Tensor) -> Tensor:
    dtype, device = accumulation_dtype(*inputs), inputs[0].device
    if not isinstance(temperature, Tensor):
        return torch.full((), as_temperature(temperature), dtype=dtype, device=device)
    if temperature.shape == (1,):  # FSDP cannot shard a 0-d parameter.
        temperature = temperature[0]
    check_tensor("temperature", temperature, ())
    temperature = temperature.to(dtype)
    # Before it moves: on the host a mistake is an exception, and on a GPU it ends the process's use of CUDA.
    check_values((temperature > 0) & (temperature < torch.inf), "temperature must be positive and finite")
    return temperature.to(device)


def _reduce(losses: Tensor, reduction: str, counted: Tensor | None = None) -> Tensor:
    if reduction == "mean":
        return losses.sum() / (max(losses.shape[0], 1) if counted is None else counted.sum().clamp_min(1))
    if reduction == "sum":
        return losses.sum()
    if reduction == "none":
        return losses
    raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")

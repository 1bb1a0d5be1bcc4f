"""The InfoNCE losses."""

import torch
import torch.nn.functional as F
from torch import Tensor

import lasar_kernels
from benchmarks.problems.convolution import by_convolution
from benchmarks.problems.problem import Factory, Form, Outputs, Problem, Work

TEMPERATURE = 0.07


def _inverse_norms(rows: Tensor) -> Tensor:
    return 1 / torch.linalg.vector_norm(rows, dim=-1).float().clamp_min(1e-12)


def _unit(rows: Tensor, scale: float = 1.0) -> Tensor:
    return rows * (scale * _inverse_norms(rows)).to(rows.dtype)[:, None]


def _first_is_positive(logits: Tensor) -> Outputs:
    return {"loss": -logits.float().log_softmax(-1)[:, 0].mean()}


def _from_dots(dots: Tensor, anchors: Tensor, bank: Tensor, candidates: Tensor) -> Outputs:
    """Normalising the few dot products is cheaper than normalising the rows."""
    return _first_is_positive(
        dots * (_inverse_norms(anchors) / TEMPERATURE)[:, None] * _inverse_norms(bank)[candidates]
    )


def dense(anchors: Tensor, bank: Tensor, candidates: Tensor) -> Outputs:
    return _from_dots(F.linear(anchors, bank).gather(1, candidates), anchors, bank, candidates)


def gather_bmm(anchors: Tensor, bank: Tensor, candidates: Tensor) -> Outputs:
    return _from_dots((anchors[:, None] @ F.embedding(candidates, bank).mT)[:, 0], anchors, bank, candidates)


def gather_sum(anchors: Tensor, bank: Tensor, candidates: Tensor) -> Outputs:
    """Compiled, this reads the bank's rows in place."""
    return _from_dots((bank[candidates].float() * anchors[:, None]).sum(-1), anchors, bank, candidates)


def hard_negative_info_nce(make: Factory, A: int, M: int, D: int, n: int) -> Problem:
    anchors, bank, candidates = make.normal(A, D), make.normal(M, D), make.integers(M, A, 1 + n)
    positives, negatives = candidates[:, 0].contiguous(), candidates[:, 1:].contiguous()

    def ours(anchors: Tensor, bank: Tensor, _: Tensor) -> Outputs:
        loss = lasar_kernels.hard_negative_info_nce(anchors, bank, positives, negatives, temperature=TEMPERATURE)
        return {"loss": loss}

    def library() -> Form:
        from info_nce import info_nce

        return lambda anchors, bank, _: {
            "loss": info_nce(anchors, bank[positives], bank[negatives], TEMPERATURE, negative_mode="paired")
        }

    read = (A + candidates.unique().numel()) * D * make.dtype.itemsize
    product = 2 * A * (1 + n) * D
    return Problem(
        (anchors, bank, candidates),
        ours,
        [dense, gather_bmm],
        [gather_sum, dense],
        Work(read, product),
        Work(read + anchors.nbytes + bank.nbytes, 2 * product),
        convolved=[by_convolution(dense)],
        peers={"info-nce-pytorch": library},
    )


def _similarities(features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Rows of length 1/√temperature, their logits, and where the diagonal is."""
    unit = _unit(features, TEMPERATURE**-0.5)
    own = torch.arange(features.shape[0], device=features.device)
    return unit, F.linear(unit, unit).float(), own[:, None] == own


def _mean_over_paired(losses: Tensor, counts: Tensor) -> Outputs:
    return {"loss": losses.where(counts > 0, 0).sum() / (counts > 0).sum().clamp_min(1)}


def positive_mask(features: Tensor, groups: Tensor) -> Outputs:
    _, logits, diagonal = _similarities(features)
    positive = (groups[:, None] == groups) & ~diagonal
    counts = positive.sum(-1)
    pulled = logits.where(positive, 0).sum(-1) / counts.clamp_min(1)
    return _mean_over_paired(logits.masked_fill(diagonal, -1e30).logsumexp(-1) - pulled, counts)


def group_sums(features: Tensor, groups: Tensor) -> Outputs:
    """The positives' logits add up to one product with their group's sum. Labels must be below A."""
    unit, logits, _ = _similarities(features)
    unit = unit.float()
    others = torch.zeros_like(unit).index_add(0, groups, unit).index_select(0, groups) - unit
    counts = torch.zeros_like(groups).index_add(0, groups, torch.ones_like(groups))[groups] - 1
    pulled = (unit * others).sum(-1) / counts.clamp_min(1)
    return _mean_over_paired(logits.fill_diagonal_(-1e30).logsumexp(-1) - pulled, counts)


def grouped_info_nce(make: Factory, A: int, D: int) -> Problem:
    features, groups = make.normal(A, D), make.integers(max(A // 8, 1), A)

    def library() -> Form:
        from pytorch_metric_learning.losses import SupConLoss

        loss = SupConLoss(TEMPERATURE)
        return lambda features, groups: {"loss": loss(features, groups)}

    # The logits and their gradient are symmetric, which halves the products.
    return Problem(
        (features, groups),
        lambda features, groups: {"loss": lasar_kernels.grouped_info_nce(features, groups, temperature=TEMPERATURE)},
        [positive_mask, group_sums],
        [positive_mask],
        Work(features.nbytes, A * A * D),
        Work(2 * features.nbytes, 2 * A * A * D),
        convolved=[by_convolution(group_sums)],
        peers={"pytorch-metric-learning": library},
    )


def cross_entropy(query: Tensor, keys: Tensor) -> Outputs:
    logits = F.linear(_unit(query, 1 / TEMPERATURE), _unit(keys))
    return {"loss": F.cross_entropy(logits, torch.arange(query.shape[0], device=query.device))}


def info_nce(make: Factory, A: int, D: int) -> Problem:
    query, keys = make.normal(A, D), make.normal(A, D)

    def library() -> Form:
        from info_nce import info_nce

        return lambda query, keys: {"loss": info_nce(query, keys, temperature=TEMPERATURE)}

    return Problem(
        (query, keys),
        lambda query, keys: {"loss": lasar_kernels.info_nce(query, keys, temperature=TEMPERATURE)},
        [cross_entropy],
        [cross_entropy],
        Work(2 * query.nbytes, 2 * A * A * D),
        Work(4 * query.nbytes, 4 * A * A * D),
        convolved=[by_convolution(cross_entropy)],
        peers={"info-nce-pytorch": library},
    )

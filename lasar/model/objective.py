"""The paper's five loss terms and their total."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lasar.model.inputs import Question
from lasar.model.network import Lasar, Outputs
from lasar.model.ranks import Ranks
from lasar_kernels import VQLoss, grouped_info_nce, hard_negative_info_nce, sample_hard_negatives

NEGATIVE_CLASSES = ("spatial", "semantic", "distractor")


class Losses(NamedTuple):
    """All 0-d tensors. `terms` are unweighted means; `figures` are for the log and carry no gradient."""

    total: Tensor
    terms: dict[str, Tensor]  # action, and those of qa, crl, semantic and episodic that are switched on
    figures: dict[str, Tensor]


class Objective(nn.Module):
    """L = 1/T Σ_t (L_action + λ_qa L_qa + λ_c L_crl + λ_s L_sem) + λ_r L_epi, with T the frames of the batch.

    A step adds nothing for a target or a question that it lacks. In training mode the objective keeps a queue of recent
    activated maps, since one batch seldom holds ST-CRL's positives and hard negatives; it is in the `state_dict`.
    A term whose weight is 0 is not computed. In a distributed run's training mode, the batch is that of all processes.
    """

    queue: Tensor
    queue_labels: Tensor
    queued: Tensor
    atlas_counts: Tensor | None = None  # how many tokens of the last batch chose each code

    def __init__(self, model: Lasar) -> None:
        super().__init__()
        self.config = model.config.loss
        self.register_buffer("queue", torch.zeros(self.config.queue_size, model.reasoner.width))
        self.register_buffer("queue_labels", torch.zeros(self.config.queue_size, 4, dtype=torch.long))
        self.register_buffer("queued", torch.tensor(0))
        self.to(model.device)

    def forward(self, outputs: Outputs, generator: torch.Generator | None = None) -> Losses:
        """`generator`, on the model's device, draws ST-CRL's samples. Give every process's the same seed."""
        config, fit, ranks = self.config, outputs.atlas_fit, Ranks(self.queue.device, together=self.training)
        own_frames = sum(outputs.episode_lengths)
        counts = own_frames, len(outputs.action_targets), len(outputs.questions), len(outputs.answer_targets)
        frames, decisions, questions, answer_tokens = ranks.totals(counts)

        def mean(own_sum: Tensor, count: int) -> Tensor:
            return ranks.sum(own_sum) / max(count, 1)

        logits, targets = outputs.action_logits, outputs.action_targets
        terms = {"action": mean(F.cross_entropy(logits, targets, reduction="sum"), decisions)}
        weights: dict[str, float | Tensor] = {"action": decisions / frames}
        figures = {"action_accuracy": mean((logits.argmax(1) == targets).sum(), decisions)}
        if config.qa_weight:
            logits, targets, lengths = outputs.answer_logits, outputs.answer_targets, outputs.answer_lengths
            token_share = (1 / lengths).repeat_interleave(lengths, output_size=len(targets))
            terms["qa"] = mean((F.cross_entropy(logits, targets, reduction="none") * token_share).sum(), questions)
            weights["qa"] = config.qa_weight * questions / frames
            figures["answer_token_accuracy"] = mean((logits.argmax(1) == targets).sum(), answer_tokens)
        if config.crl_weight:
            terms["crl"], anchors, fills = self._st_crl(outputs, ranks, generator)
            weights["crl"] = config.crl_weight * anchors / frames
            figures |= fills
        chosen = None
        if fit is not None:
            if config.semantic_weight:
                terms["semantic"] = self._semantic(fit, ranks, own_frames / frames)
                weights["semantic"] = config.semantic_weight
            # From hard assignments: the soft usage in L_sem can look even while every token picks the same code.
            chosen = ranks.sum(fit.indices.flatten().bincount(minlength=len(fit.usage)))
            figures["atlas_perplexity"] = _entropy(chosen / chosen.sum()).exp()
            # Codes can be in even use while every read of them gives one map. Then this is 0; at most it is 1.
            direction = mean(F.normalize(outputs.cognitive_maps.detach().float()).sum(0), frames)
            figures["map_spread"] = (1 - direction.square().sum()).clamp(min=0).sqrt()
        if config.episodic_weight:
            terms["episodic"], weights["episodic"] = self._episodic(outputs, ranks), config.episodic_weight

        self.atlas_counts = chosen
        return Losses(torch.stack([weights[name] * term for name, term in terms.items()]).sum(), terms, figures)

    def _semantic(self, fit: VQLoss, ranks: Ranks, share: float) -> Tensor:
        """`share` is this process's, of all the frames. Entropy is that of the usage of all, not the mean of each's."""
        codebook, entropy = fit.codebook, fit.entropy
        if ranks.count > 1:
            codebook, entropy = ranks.sum(share * codebook), _entropy(ranks.sum(share * fit.usage))
        return codebook - self.config.entropy_weight * entropy

    def _episodic(self, outputs: Outputs, ranks: Ranks) -> Tensor:
        embeddings = outputs.frame_embeddings
        if len(outputs.episode_lengths) * ranks.count < 2:
            return 0 * embeddings.float().sum()  # nothing to tell apart, but DDP expects a gradient for the head
        lengths = ranks.cat(torch.tensor(outputs.episode_lengths, device=embeddings.device))
        embeddings = ranks.cat(embeddings)
        episodes = torch.repeat_interleave(lengths, output_size=len(embeddings))
        return grouped_info_nce(embeddings, episodes, temperature=self.config.temperature)

    def _st_crl(
        self, outputs: Outputs, ranks: Ranks, generator: torch.Generator | None
    ) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """The mean loss over anchors that have a positive, their number, and how full each class of sample was."""
        labelled = [index for index, question in enumerate(outputs.questions) if question.key is not None]
        anchors = ranks.cat(outputs.activated_maps[labelled].float())
        queued = int(self.queued)
        bank = torch.cat([anchors, self.queue[:queued]])
        labels = ranks.cat(_labels([outputs.questions[index] for index in labelled]).to(bank.device))
        labels = torch.cat([labels, self.queue_labels[:queued]])

        rows = torch.arange(len(anchors), device=bank.device)
        counts = self.config.negatives
        positives, negatives = sample_hard_negatives(*labels.T, anchors=rows, counts=counts, generator=generator)
        loss = hard_negative_info_nce(anchors, bank, positives, negatives, temperature=self.config.temperature)

        if self.training:
            kept = min(len(bank), len(self.queue))
            # One overflow must not poison every loss until it has left the queue.
            self.queue[:kept] = bank[:kept].detach().nan_to_num(0.0, 0.0, 0.0)
            self.queue_labels[:kept] = labels[:kept]
            self.queued.fill_(kept)
        drawn = {"positive": positives, **dict(zip(NEGATIVE_CLASSES, negatives.split(list(counts), 1), strict=True))}
        return loss, (positives >= 0).sum(), {f"crl_{name}_fill": _share(rows >= 0) for name, rows in drawn.items()}


def _labels(questions: Sequence[Question]) -> Tensor:
    """[questions, 4] integers for key, answer, template and region, the same in every process and every run."""
    texts = [str(text) for item in questions for text in (item.key, item.answer, item.template, item.region)]
    hashes = [int.from_bytes(hashlib.blake2b(text.encode(), digest_size=7).digest()) for text in texts]
    return torch.tensor(hashes, dtype=torch.long).view(-1, 4)


def _entropy(shares: Tensor) -> Tensor:
    return -(shares * shares.clamp(min=1e-30).log()).sum()


def _share(hits: Tensor) -> Tensor:
    return hits.sum() / max(hits.numel(), 1)

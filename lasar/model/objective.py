"""The paper's five loss terms and their total."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lasar.model.inputs import Question
from lasar.model.network import Lasar, Outputs
from lasar_kernels import grouped_info_nce, hard_negative_info_nce, sample_hard_negatives

NEGATIVE_CLASSES = ("spatial", "semantic", "distractor")


class Losses(NamedTuple):
    """All 0-d tensors. `terms` are unweighted means; `figures` are for the log and carry no gradient."""

    total: Tensor
    terms: dict[str, Tensor]  # action, qa, crl, semantic, episodic
    figures: dict[str, Tensor]


class Objective(nn.Module):
    """L = 1/T Σ_t (L_action + λ_qa L_qa + λ_c L_crl + λ_s L_sem) + λ_r L_epi, with T the frames of the batch.

    A step adds nothing for a target or a question that it lacks. In training mode the objective keeps a queue of recent
    activated maps, since one batch seldom holds ST-CRL's positives and hard negatives; it is in the `state_dict`.
    """

    queue: Tensor
    queue_labels: Tensor
    queued: Tensor

    def __init__(self, model: Lasar) -> None:
        super().__init__()
        self.config = model.config.loss
        self.register_buffer("queue", torch.zeros(self.config.queue_size, model.reasoner.width))
        self.register_buffer("queue_labels", torch.zeros(self.config.queue_size, 4, dtype=torch.long))
        self.register_buffer("queued", torch.tensor(0))
        self.to(model.device)

    def forward(self, outputs: Outputs, generator: torch.Generator | None = None) -> Losses:
        """`generator`, on the model's device, draws ST-CRL's samples."""
        config, fit = self.config, outputs.atlas_fit
        frames, decisions, questions = len(outputs.cognitive_maps), len(outputs.action_targets), len(outputs.questions)

        lengths = outputs.answer_lengths
        token_share = (1 / lengths).repeat_interleave(lengths, output_size=len(outputs.answer_targets))
        token_losses = F.cross_entropy(outputs.answer_logits, outputs.answer_targets, reduction="none")
        crl, anchors, figures = self._st_crl(outputs, generator)
        terms = {
            "action": F.cross_entropy(outputs.action_logits, outputs.action_targets, reduction="sum")
            / max(decisions, 1),
            "qa": (token_losses * token_share).sum() / max(questions, 1),
            "crl": crl,
            "semantic": fit.codebook - config.entropy_weight * fit.entropy,
            "episodic": self._episodic(outputs),
        }
        weights: dict[str, float | Tensor] = {
            "action": decisions / frames,
            "qa": config.qa_weight * questions / frames,
            "crl": config.crl_weight * anchors / frames,
            "semantic": config.semantic_weight,
            "episodic": config.episodic_weight,
        }
        total = torch.stack([weights[name] * term for name, term in terms.items()]).sum()

        # From hard assignments: the soft usage in L_sem can look even while every token picks the same code.
        shares = fit.indices.flatten().bincount() / fit.indices.numel()
        figures["atlas_perplexity"] = (-torch.xlogy(shares, shares).sum()).exp()
        figures["action_accuracy"] = _share(outputs.action_logits.argmax(1) == outputs.action_targets)
        figures["answer_token_accuracy"] = _share(outputs.answer_logits.argmax(1) == outputs.answer_targets)
        return Losses(total, terms, figures)

    def _episodic(self, outputs: Outputs) -> Tensor:
        embeddings = outputs.frame_embeddings
        if len(outputs.episode_lengths) < 2:
            return 0 * embeddings.float().sum()  # nothing to tell apart, but DDP expects a gradient for the head
        episodes = torch.repeat_interleave(torch.tensor(outputs.episode_lengths)).to(embeddings.device)
        return grouped_info_nce(embeddings, episodes, temperature=self.config.temperature)

    def _st_crl(self, outputs: Outputs, generator: torch.Generator | None) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """The mean loss over anchors that have a positive, their number, and how full each class of sample was."""
        labelled = [index for index, question in enumerate(outputs.questions) if question.key is not None]
        anchors = outputs.activated_maps[labelled].float()
        queued = int(self.queued)
        bank = torch.cat([anchors, self.queue[:queued]])
        labels = _labels([outputs.questions[index] for index in labelled]).to(bank.device)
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


def _share(hits: Tensor) -> Tensor:
    return hits.sum() / max(hits.numel(), 1)

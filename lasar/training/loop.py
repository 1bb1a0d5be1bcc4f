"""The training step, which `lasar train` and the demo share."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor, nn

from lasar.model import Episode, Lasar, Objective
from lasar.model.ranks import Ranks
from lasar.training.optimizer import Optimizer

USAGE_STEPS = 50  # the span of the running mean of atlas usage


class Scored(nn.Module):
    """The model and its objective as one module, so that DDP and FSDP see which parameters the loss uses."""

    def __init__(self, model: Lasar) -> None:
        super().__init__()
        self.model, self.objective = model, Objective(model)

    def forward(
        self, episodes: Sequence[Episode], generator: torch.Generator | None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The total loss, and its terms and figures for the log."""
        if not (self.objective.config.qa_weight or self.objective.config.crl_weight):
            episodes = [replace(episode, questions=()) for episode in episodes]
        total, terms, figures = self.objective(self.model(episodes), generator)
        if (evidence := self.model.evidence) is not None and Ranks(self.model.device).count > 1:
            # Only questions use it, and FSDP needs a gradient from every process, whether or not it had one.
            total = total + 0 * sum(parameter.sum() for parameter in evidence.parameters())
        return total, {f"{name}_loss": term.detach() for name, term in terms.items()} | figures


class Trainer:
    """Trains everything but the frozen encoders on the whole objective, in a run of `steps`.

    "muon" gives the hidden matrices to Muon and the rest to AdamW. `spread` puts the model under DDP or FSDP.
    """

    def __init__(
        self,
        model: Lasar,
        *,
        steps: int,
        learning_rate: float,
        optimizer: Literal["muon", "adamw"] = "muon",
        weight_decay: float = 0.0,
        spread: Callable[[Scored], nn.Module] = lambda scored: scored,
    ) -> None:
        scored = Scored(model)
        self.model, self.objective, self._scored = model, scored.objective, spread(scored)
        hidden = nn.ModuleList([model.fusion, model.projector, model.reasoner.lm.base_model])
        matrices = [layer.weight for layer in hidden.modules() if isinstance(layer, nn.Linear) and optimizer == "muon"]
        self.optimizer = Optimizer(model, matrices, steps=steps, learning_rate=learning_rate, weight_decay=weight_decay)
        self.atlas_usage = torch.zeros(model.config.atlas_codes, device=model.device)  # tokens a code, lately

    def step(self, *batches: Sequence[Episode], generator: torch.Generator | None = None) -> dict[str, float]:
        """One update, and its losses and figures. If a loss is not finite, nothing is updated and they are empty.

        Several `batches` go through the model one at a time, and each counts in proportion to its frames.
        """
        if not self.model.training:  # as a stream leaves it
            self.model.train()
        frames = Ranks(self.model.device).totals([sum(map(len, episodes)) for episodes in batches])
        *shares, last_share = (count / sum(frames) for count in frames)
        earlier = []
        with getattr(self._scored, "no_sync", nullcontext)():  # DDP then exchanges gradients once an update
            for episodes, share in zip(batches, shares, strict=False):
                total, values = self._scored(episodes, generator)
                self.optimizer.accumulate(share * total)
                earlier.append(share * torch.stack(list(values.values())))
        total, values = self._scored(batches[-1], generator)
        if not self.optimizer.step(last_share * total):
            return {}
        if (counts := self.objective.atlas_counts) is not None:
            self.atlas_usage.lerp_(counts.float(), 1 / USAGE_STEPS)
        means = sum(earlier, last_share * torch.stack(list(values.values())))
        return dict(zip(values, means.tolist(), strict=True))

    def state(self) -> dict[str, Tensor]:
        """Every tensor that a step changes. They are not copies, so filling them restores a run."""
        return {
            **changing_tensors(self.model),
            **dict(self.objective.named_buffers("objective")),
            **{f"optimizer.{name}": tensor for name, tensor in self.optimizer.state().items()},
            "atlas_usage": self.atlas_usage,
        }


def changing_tensors(model: Lasar) -> dict[str, Tensor]:
    """The weights that train, and the atlas's record of its idle codes."""
    weights: dict[str, Tensor] = {name: value for name, value in model.named_parameters("model") if value.requires_grad}
    return weights | {name: value for name, value in model.named_buffers("model") if name.endswith("atlas.idle")}

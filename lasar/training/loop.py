"""The training loop."""

from collections.abc import Sequence

import torch
from torch import nn

from lasar.model import Episode, Lasar, Objective
from lasar.training.optimizer import Optimizer

USAGE_STEPS = 50  # the span of the running mean of atlas usage


class Trainer:
    """Trains everything but the frozen encoders on the whole objective, in a run of `steps`."""

    def __init__(self, model: Lasar, *, steps: int, learning_rate: float) -> None:
        self.model, self.objective = model, Objective(model)
        hidden = nn.ModuleList([model.fusion, model.projector, model.reasoner.lm.base_model])
        matrices = [layer.weight for layer in hidden.modules() if isinstance(layer, nn.Linear)]
        self.optimizer = Optimizer(model, matrices, steps=steps, learning_rate=learning_rate)
        self.atlas_usage = torch.zeros(model.config.atlas_codes, device=model.device)  # tokens a code, lately

    def step(self, episodes: Sequence[Episode]) -> dict[str, float]:
        """One update, and its losses and figures. If the loss is not finite, nothing is updated and they are empty."""
        if not self.model.training:  # as a stream leaves it
            self.model.train()
        outputs = self.model(episodes)
        losses = self.objective(outputs)
        if not self.optimizer.step(losses.total):
            return {}
        counts = outputs.atlas_fit.indices.flatten().bincount(minlength=len(self.atlas_usage))
        self.atlas_usage.lerp_(counts.float(), 1 / USAGE_STEPS)
        values = {f"{name}_loss": term for name, term in losses.terms.items()} | losses.figures
        return dict(zip(values, torch.stack(list(values.values())).tolist(), strict=True))

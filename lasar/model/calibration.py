"""Undoing NF4's rounding where a trained agent would feel it.

An agent's activations crowd into a few directions. Along those, each layer's rounding error is measured and added back
through further ranks of its LoRA adapter, so the result is an ordinary quantized checkpoint.
"""

from collections.abc import Iterable
from dataclasses import replace
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lasar.model.inputs import Episode
from lasar.model.network import Lasar

RANK = 16  # directions a layer; up to four times as many gained little
PROBES = 8 * RANK


@torch.no_grad()
def calibrate(model: Lasar, exact: Lasar, episodes: Iterable[Episode]) -> None:
    """Bring the quantized `model` closer to `exact`, the same checkpoint unquantized. `exact` may stay on the CPU."""
    lm = exact.reasoner.lm
    layers = {name: layer for name, layer in lm.named_modules() if isinstance(layer, nn.Linear)}
    layers = {name: layer for name, layer in layers.items() if layer is not lm.get_output_embeddings()}
    corrections = {}
    for name, sketch in _sketch_inputs(model, layers, episodes).items():
        directions = torch.linalg.svd(sketch, full_matrices=False).U[:, :RANK].T.to(model.reasoner.dtype)
        rounded = model.reasoner.lm.get_submodule(name)(directions)
        corrections[name] = directions, (layers[name](directions.to(exact.device)).to(model.device) - rounded).T
    model.reasoner.add_to_adapters(corrections, RANK)
    reasoner = model.config.reasoner
    model.config = replace(model.config, reasoner=replace(reasoner, lora_rank=reasoner.lora_rank + RANK))


def _sketch_inputs(model: Lasar, names: Iterable[str], episodes: Iterable[Episode]) -> dict[str, Tensor]:
    """The second moment of each layer's inputs, times random probes. A 7B model's own would take over 40 GB."""
    sketches: dict[str, Tensor] = {}

    @cache
    def probes(width: int) -> Tensor:
        return torch.randn(width, PROBES, generator=torch.Generator().manual_seed(0)).to(model.device)

    @torch.autocast(model.device.type, enabled=False)
    def record(name: str, layer: nn.Module, inputs: tuple[Tensor]) -> None:
        rows = F.normalize(inputs[0].flatten(0, -2).float())  # or a few tokens' huge activations would drown the rest
        sketches[name] = sketches.get(name, 0) + rows.T @ (rows @ probes(rows.shape[1]))

    hooks = [model.reasoner.lm.get_submodule(name).register_forward_pre_hook(partial(record, name)) for name in names]
    for episode in episodes:
        model([episode])
    for hook in hooks:
        hook.remove()
    return sketches

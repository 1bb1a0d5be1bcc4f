"""The reasoner's attention, registered with Transformers. Each call brings the `Attention` that its tokens need."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface

from lasar.model import flash

IMPLEMENTATION = "lasar_tree"

# (layer, query [B,Q,H,d], key and value [B,Q,H_kv,d], scale) -> [B,Q,H,d]
Attention = Callable[[int, Tensor, Tensor, Tensor, float], Tensor]

# cuDNN is left out: it builds a plan for each new shape, and no two batches or questions share one.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class MaskedAttention:
    """Attention under one mask `visible` [B,Q,K], which is prepared once for all the layers."""

    def __init__(self, visible: Tensor) -> None:
        self.visible = visible
        self.bias: Tensor | None = None

    @cached_property
    def causal(self) -> flash.Causal | None:
        return flash.as_causal(self.visible)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """`query` [B,Q,H,d] over `key` and `value` [B,K,H_kv,d]."""
        if flash.can_take(query, key, value) and self.causal is not None:
            return self.causal(query, key, value, scale)
        # CUDA's fused kernels take a mask or grouped queries, not both. Heads that share keys become further queries.
        shared_heads = key.shape[2]
        group = query.shape[2] // shared_heads
        if self.bias is None:
            self.bias = torch.where(self.visible, 0.0, -torch.inf).to(value.dtype).repeat(1, group, 1)[:, None]
        query = query.unflatten(2, (shared_heads, group)).permute(0, 2, 3, 1, 4).flatten(2, 3)
        with sdpa_kernel(_BACKENDS):
            output = F.scaled_dot_product_attention(
                query, key.transpose(1, 2), value.transpose(1, 2), self.bias, scale=scale
            )
        return output.unflatten(2, (group, -1)).permute(0, 3, 1, 2, 4).flatten(2, 3)


def _forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    scaling: float,
    lasar_attention: Attention,
    **options: Any,
) -> tuple[Tensor, None]:
    for option in ("sliding_window", "softcap", "s_aux"):
        if options.get(option) is not None:
            raise ValueError(f"the reasoner must use plain causal attention, but this model's has {option}")
    query, key, value = (part.transpose(1, 2).to(value.dtype) for part in (query, key, value))
    return lasar_attention(module.layer_idx, query, key, value, scaling), None  # type: ignore[arg-type]


AttentionInterface.register(IMPLEMENTATION, _forward)

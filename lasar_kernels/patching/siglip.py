"""Transformers' SigLIP heads, with the key and value projections moved off the tokens."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from transformers.models.siglip import modeling_siglip
from transformers.models.siglip2 import modeling_siglip2

from lasar_kernels.nn.linear import project_heads
from lasar_kernels.nn.projections import fold_keys, is_foldable
from lasar_kernels.patching.swap import is_plain
from lasar_kernels.pooling.pool import episodic_pool


def _can_fold(head: Any) -> bool:
    """Also asked at each call, as adapters and hooks may come after the patch."""
    return (
        is_plain(head.attention, nn.MultiheadAttention) and is_foldable(head.attention) and not head.attention.dropout
    )


def _pool(head: Any, tokens: Tensor, mask: Tensor | None) -> Tensor:
    attention = head.attention
    query_weight, key_weight, value_weight = attention.in_proj_weight.chunk(3)
    query_bias, _, value_bias = (None,) * 3 if attention.in_proj_bias is None else attention.in_proj_bias.chunk(3)
    queries = fold_keys(F.linear(head.probe[0], query_weight, query_bias), key_weight, attention.num_heads)
    pooled = episodic_pool(tokens[:, None], queries[:, 0], mask=None if mask is None else mask.bool()[:, None])[0]
    values = project_heads(pooled[:, 0], value_weight, value_bias)
    output = F.linear(values, attention.out_proj.weight, attention.out_proj.bias)
    return output + head.mlp(head.layernorm(output))


class SiglipMultiheadAttentionPoolingHead(modeling_siglip.SiglipMultiheadAttentionPoolingHead):
    can_fold = _can_fold

    def forward(self, hidden_state: Tensor) -> Tensor:
        return _pool(self, hidden_state, None) if self.can_fold() else super().forward(hidden_state)


class Siglip2MultiheadAttentionPoolingHead(modeling_siglip2.Siglip2MultiheadAttentionPoolingHead):
    can_fold = _can_fold

    def forward(self, hidden_state: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        if self.can_fold() and (attention_mask is None or attention_mask.ndim == 2):
            return _pool(self, hidden_state, attention_mask)
        return super().forward(hidden_state, attention_mask)

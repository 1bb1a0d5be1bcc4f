"""The weights of multi-head attention, and the algebra that moves them off the tokens."""

import torch
from torch import Tensor, nn

from lasar_kernels.checks import as_count, as_heads, check_type
from lasar_kernels.nn.cache import refresh_captured
from lasar_kernels.ops import autocast_dtype


class Projections(nn.Module):
    """`nn.MultiheadAttention`'s parameters, but for the key bias, which a softmax cancels."""

    def __init__(self, dim: int, heads: int) -> None:
        super().__init__()
        dim = as_count("dim", dim)
        self.heads = as_heads(heads, dim)
        self.query_weight = nn.Parameter(torch.empty(dim, dim))
        self.key_weight = nn.Parameter(torch.empty(dim, dim))
        self.value_weight = nn.Parameter(torch.empty(dim, dim))
        self.output_weight = nn.Parameter(torch.empty(dim, dim))
        self.query_bias = nn.Parameter(torch.empty(dim))
        self.value_bias = nn.Parameter(torch.empty(dim))
        self.output_bias = nn.Parameter(torch.empty(dim))
        self.reset_parameters()
        self.register_load_state_dict_post_hook(refresh_captured)

    def reset_parameters(self) -> None:
        for weight in (self.query_weight, self.key_weight, self.value_weight, self.output_weight):
            nn.init.xavier_uniform_(weight)
        for bias in (self.query_bias, self.value_bias, self.output_bias):
            nn.init.zeros_(bias)

    def load_multihead_attention(self, attention: nn.MultiheadAttention) -> None:
        """Copy the weights of `attention`, whose dropout is ignored."""
        check_type("attention", attention, nn.MultiheadAttention)
        dim = self.query_bias.shape[0]
        if (attention.embed_dim, attention.num_heads) != (dim, self.heads) or not is_foldable(attention):
            raise ValueError(
                f"attention must have width {dim}, {self.heads} heads, and no kdim, vdim, add_bias_kv or add_zero_attn"
            )
        zeros = attention.in_proj_weight.new_zeros(3, dim)
        query, key, value = attention.in_proj_weight.chunk(3)
        biases = zeros if attention.in_proj_bias is None else attention.in_proj_bias.view(3, dim)
        output = attention.out_proj
        weights = {"query_weight": query, "key_weight": key, "value_weight": value, "output_weight": output.weight}
        output_bias = zeros[0] if output.bias is None else output.bias
        self.load_state_dict({**weights, "query_bias": biases[0], "value_bias": biases[2], "output_bias": output_bias})

    @torch.no_grad()
    def to_multihead_attention(self) -> nn.MultiheadAttention:
        """A batch-first `nn.MultiheadAttention` with a copy of these weights."""
        bias = self.query_bias
        attention = nn.MultiheadAttention(len(bias), self.heads, batch_first=True, device=bias.device, dtype=bias.dtype)
        attention.in_proj_weight.copy_(torch.cat([self.query_weight, self.key_weight, self.value_weight]))
        attention.in_proj_bias.copy_(torch.cat([bias, torch.zeros_like(bias), self.value_bias]))
        attention.out_proj.load_state_dict({"weight": self.output_weight, "bias": self.output_bias})
        return attention.train(self.training)


def check_projectable(name: str, x: Tensor, weight: Tensor) -> None:
    if x.dtype != weight.dtype and not autocast_dtype(x):
        raise TypeError(f"{name} must have the module's dtype {weight.dtype} outside autocast, got {x.dtype}")


def is_foldable(attention: nn.MultiheadAttention) -> bool:
    """Whether keys and values are plain projections of tokens as wide as the query."""
    return attention.in_proj_weight is not None and attention.bias_k is None and not attention.add_zero_attn


def fold_keys(queries: Tensor, key_weight: Tensor, heads: int) -> Tensor:
    """Projected `queries` [L,D] as [heads,L,D] that score raw tokens: q · (W x) = (Wᵀ q) · x, with the usual scale."""
    per_head = queries.unflatten(1, (heads, -1)).transpose(0, 1)
    return (per_head * per_head.shape[-1] ** -0.5) @ key_weight.unflatten(0, (heads, -1))

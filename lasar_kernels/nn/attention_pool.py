"""`AttentionPool`."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lasar_kernels.checks import as_decay, check_tensor, check_type
from lasar_kernels.nn.cache import cached_per_weight_version, refresh_captured
from lasar_kernels.nn.linear import project, project_heads
from lasar_kernels.nn.projections import Projections, check_projectable, fold_keys
from lasar_kernels.ops import full_precision
from lasar_kernels.pooling.pool import episodic_pool
from lasar_kernels.pooling.state import PoolState


@cached_per_weight_version
def _folded_queries(query: Tensor, query_weight: Tensor, query_bias: Tensor, key: Tensor, heads: int) -> list[Tensor]:
    with full_precision(query):
        return [fold_keys(F.linear(query[None], query_weight, query_bias), key, heads)[:, 0]]


class AttentionPool(nn.Module):
    """Multi-head attention of a learned query over all the tokens so far, at O(heads · dim) a token.

    Frame t gets what `nn.MultiheadAttention` gives for `query` over the tokens of frames 0..t. `decay` multiplies the
    weight of the past at each frame.
    """

    def __init__(self, dim: int, heads: int = 8, *, decay: float = 1.0) -> None:
        super().__init__()
        self.projections = Projections(dim, heads)
        self.dim, self.heads, self.decay = int(dim), int(heads), as_decay(decay)
        self.query = nn.Parameter(torch.empty(dim))
        self.reset_parameters()
        self.register_load_state_dict_post_hook(refresh_captured)

    def reset_parameters(self) -> None:
        nn.init.normal_(self.query)

    @classmethod
    def from_multihead_attention(
        cls, attention: nn.MultiheadAttention, query: Tensor, *, decay: float = 1.0
    ) -> "AttentionPool":
        """A pool with copies of `attention`'s weights and of its one `query` ([D] or [1,1,D])."""
        check_type("attention", attention, nn.MultiheadAttention)
        check_type("query", query, Tensor)
        check_tensor("query", query.flatten(), (attention.embed_dim,))
        pool = cls(attention.embed_dim, attention.num_heads, decay=decay).to(attention.out_proj.weight)
        pool.projections.load_multihead_attention(attention)
        with torch.no_grad():
            pool.query.copy_(query.flatten())
        return pool.train(attention.training)

    def forward(
        self, tokens: Tensor, *, mask: Tensor | None = None, state: PoolState | None = None
    ) -> tuple[Tensor, PoolState]:
        """Pool `tokens` [B,T,N,D] to [B,T,D]. `mask` and `state` are `episodic_pool`'s."""
        query, p = self.query, self.projections
        check_tensor("tokens", tokens, ("B", "T", "N", self.dim), beside=query)
        check_projectable("tokens", tokens, query)
        weights: list[Tensor] = [query, p.query_weight, p.query_bias, p.key_weight]
        (queries,) = _folded_queries(weights, self.heads, query.dtype)
        pooled, state = episodic_pool(tokens, queries, mask=mask, state=state, decay=self.decay)
        return project(project_heads(pooled, p.value_weight, p.value_bias), p.output_weight, p.output_bias), state

    def extra_repr(self) -> str:
        return f"dim={self.dim}, heads={self.heads}, decay={self.decay}"

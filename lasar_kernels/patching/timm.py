"""timm's `AttentionPoolLatent`, with the key and value projections moved off the tokens."""

import torch.nn.functional as F
from timm.layers import attention_pool
from torch import Tensor, nn

from lasar_kernels.nn.linear import project_heads
from lasar_kernels.nn.projections import fold_keys
from lasar_kernels.patching.swap import is_plain
from lasar_kernels.pooling.pool import episodic_pool


class AttentionPoolLatent(attention_pool.AttentionPoolLatent):
    def can_fold(self) -> bool:
        """Also asked at each call, as adapters and hooks may come after the patch."""
        return is_plain(self.kv, nn.Linear) and type(self.q_norm) is type(self.k_norm) is nn.Identity

    def forward(self, x: Tensor, attn_mask: Tensor | None = None) -> Tensor:
        if not self.can_fold() or not (attn_mask is None or attn_mask.is_floating_point()):
            return super().forward(x) if attn_mask is None else super().forward(x, attn_mask)
        if self.pos_embed is not None:
            x = x + self.pos_embed.to(x.dtype)
        (B, N, D), H, L = x.shape, self.num_heads, self.latent_len
        key_weight, value_weight = self.kv.weight.chunk(2)
        value_bias = None if self.kv.bias is None else self.kv.bias[D:]
        queries = fold_keys(self.q(self.latent)[0], key_weight, H).flatten(0, 1)
        if attn_mask is None:
            pooled = episodic_pool(x[:, None], queries)[0]
        else:  # NaFlex adds its mask to the scores. The kernel only selects, but the algebra still holds.
            bias = attn_mask.expand(B, H, L, N).reshape(B, 1, H * L, N)
            pooled = F.scaled_dot_product_attention(queries.expand(B, 1, -1, -1), x[:, None], x[:, None], bias, scale=1)

        x = self.proj_drop(
            self.proj(project_heads(pooled.reshape(B, H, L, D).transpose(1, 2), value_weight, value_bias))
        )
        if self.mlp is not None:
            x = x + self.mlp(self.norm(x))
        if self.pool == "token":
            return x[:, 0]
        return x.mean(1) if self.pool == "avg" else x

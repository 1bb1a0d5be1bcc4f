"""`Atlas`."""

from torch import Tensor

from lasar_kernels.atlas.attention import atlas_attention
from lasar_kernels.atlas.lookup import nearest_code
from lasar_kernels.atlas.vq import VQLoss, vq_loss
from lasar_kernels.checks import as_heads, check_tensor
from lasar_kernels.nn.cache import cached_per_weight_version
from lasar_kernels.nn.codebook import Codebook
from lasar_kernels.nn.linear import project
from lasar_kernels.nn.projections import Projections, check_projectable
from lasar_kernels.ops import wants_grad


@cached_per_weight_version
def _keys_and_values(codes: Tensor, key: Tensor, value: Tensor, value_bias: Tensor, heads: int) -> list[Tensor]:
    return [project(codes, key, None), project(codes, value, value_bias)]


@cached_per_weight_version
def _copy_of_codes(codes: Tensor, heads: int) -> list[Tensor]:
    """A kernel is given a copy of a watched weight. This one is made once, not at each lookup."""
    return [codes.clone()]


class Atlas(Codebook):
    """A learned codebook that queries read by multi-head attention.

    With `project=True` this is `nn.MultiheadAttention(query, codes, codes)`; at inference the keys and values are
    projected once per version of the weights. With `project=False` the query attends to the raw codes.
    `vq_loss` trains the codes, which start from its data and restart as `Codebook` describes.
    """

    def __init__(
        self, dim: int, num_codes: int = 512, heads: int = 8, project: bool = True, *, patience: int = 25
    ) -> None:
        super().__init__(dim, num_codes, patience)
        self.heads = as_heads(heads, self.dim)
        self.projections = Projections(dim, heads) if project else None

    def forward(self, query: Tensor, *, return_nearest: bool = False) -> Tensor | tuple[Tensor, Tensor]:
        """Read the atlas for `query` [...,D]. `return_nearest` adds `nearest_code(query, self.codes)`."""
        codes, p = self._current_codes(), self.projections
        check_tensor("query", query, ("...", self.dim), beside=codes)
        if p is None:
            if return_nearest:
                return atlas_attention(query, codes, codes, heads=self.heads, return_nearest=True)
            return atlas_attention(query, codes, codes, heads=self.heads)

        query_weight = p.query_weight
        check_projectable("query", query, query_weight)
        projected = project(query, query_weight, p.query_bias)
        weights = [codes, p.key_weight, p.value_weight, p.value_bias]
        keys, values = _keys_and_values(weights, self.heads, projected.dtype)
        output = project(atlas_attention(projected, keys, values, heads=self.heads), p.output_weight, p.output_bias)
        if not return_nearest:
            return output
        if not wants_grad(*weights):
            (codes,) = _copy_of_codes([codes], self.heads, codes.dtype)
        return output, nearest_code(query, codes)

    def vq_loss(self, x: Tensor, mask: Tensor | None = None, *, temperature: float | None = None) -> VQLoss:
        """`lasar_kernels.vq_loss` of `x` [...,D] against the codes. In training mode it first restarts dead codes."""
        loss = vq_loss(x, self._codes_for(x, mask), mask=mask, temperature=temperature)
        self._record_usage(loss.indices)
        return loss

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, heads={self.heads}"

"""`VectorQuantizer`."""

import torch.nn.functional as F
from torch import Tensor

from lasar_kernels.atlas.lookup import nearest_code
from lasar_kernels.nn.codebook import Codebook
from lasar_kernels.ops import accumulation_dtype


class VectorQuantizer(Codebook):
    """A VQ bottleneck with an exact lookup, whose codes the optimizer learns from the returned loss.

    It equals vector-quantize-pytorch's `VectorQuantize(dim, num_codes, learnable_codebook=True, ema_update=False,
    rotation_trick=False)`, and its codes start from data and restart as `Codebook` describes.
    """

    def __init__(self, dim: int, num_codes: int, *, commitment_weight: float = 1.0, patience: int = 25) -> None:
        super().__init__(dim, num_codes, patience)
        self.commitment_weight = commitment_weight

    def forward(self, x: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """Quantize `x` [...,D].

        Returns:
            The nearest codes [...,D], through which the gradient passes straight to `x`; their indices [...]; and
            `commitment_weight` times the mean squared error, which is 0 in eval mode. A row that `mask` (bool [...])
            drops gets zeros and −1.
        """
        codes = self._codes_for(x, mask)
        indices = nearest_code(x, codes)
        dtype = accumulation_dtype(x, codes)  # Also of the sum of a code's gradients, which half precision would stall.
        nearest = F.embedding(indices, codes.to(dtype) if self.training else codes)
        if mask is not None:
            x, nearest = x.where(mask[..., None], 0), nearest.where(mask[..., None], 0)
            indices = indices.where(mask, -1)
        self._record_usage(indices)

        quantized = nearest.detach().to(x.dtype)
        if x.requires_grad:
            quantized = quantized + (x - x.detach())
        if not self.training:
            return quantized, indices, x.new_zeros((), dtype=dtype)
        count = max(indices.numel(), 1) if mask is None else mask.sum().clamp_min(1)
        error = F.mse_loss(nearest, x.to(dtype), reduction="sum") / (count * self.dim)
        return quantized, indices, self.commitment_weight * error

"""`InfoNCE`."""

from torch import Tensor, nn

from lasar_kernels.contrastive.losses import info_nce


class InfoNCE(nn.Module):
    """`info_nce` with info-nce-pytorch's constructor and call. A 0-d `nn.Parameter` as `temperature` is learned."""

    def __init__(
        self, temperature: float | Tensor = 0.1, reduction: str = "mean", negative_mode: str = "unpaired"
    ) -> None:
        super().__init__()
        self.temperature = temperature
        self.reduction = reduction
        self.negative_mode = negative_mode

    def forward(self, query: Tensor, positive_key: Tensor, negative_keys: Tensor | None = None) -> Tensor:
        return info_nce(query, positive_key, negative_keys, self.temperature, self.reduction, self.negative_mode)

"""The `tiny` preset's encoders: small convolutional networks, taught briefly and then frozen."""

from collections.abc import Sequence
from itertools import pairwise

from torch import nn


class TinyEncoder(nn.Sequential):
    """Pixels [B,3,H,W] to a feature map [B,width,h,w]. Each of `widths` is a stage that halves the resolution."""

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        self.width = widths[-1]
        for before, after in pairwise([3, *widths]):
            self.extend([nn.Conv2d(before, after, 3, stride=2, padding=1), nn.GroupNorm(1, after), nn.GELU()])

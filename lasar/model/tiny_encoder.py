"""The `tiny` preset's encoders: small convolutional networks, taught briefly and then frozen."""

from collections.abc import Sequence
from itertools import pairwise

from torch import nn


class TinyEncoder(nn.Sequential):
    """Pixels [B,3,H,W] to a feature map [B,width,h,w], through one convolution for each of `widths`.

    `strides` are (rows, columns), by default (2, 2). A stride of 1 or 2 slides a window of 3; others cut patches.
    """

    def __init__(self, widths: Sequence[int], strides: Sequence[Sequence[int]] | None = None) -> None:
        super().__init__()
        self.width = widths[-1]
        for (before, after), (down, across) in zip(
            pairwise([3, *widths]), strides or [(2, 2)] * len(widths), strict=True
        ):
            kernel, padding = (max(down, 3), max(across, 3)), (int(down < 3), int(across < 3))
            convolution = nn.Conv2d(before, after, kernel, (down, across), padding, bias=False)
            self.extend([convolution, nn.BatchNorm2d(after), nn.ReLU(inplace=True)])
        self.pop(-1)  # centred features suit the layers that read them

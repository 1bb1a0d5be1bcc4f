"""The modules' kernels on the CPU: csrc/matvec.cpp."""

from torch import Tensor

from lasar_kernels.extension import launch
from lasar_kernels.nn.linear import Product


def matvec(x: Tensor, weight: Tensor, bias: Tensor | None, out: Product) -> None:
    launch("matvec", x, weight, bias, x.shape[1], *out)

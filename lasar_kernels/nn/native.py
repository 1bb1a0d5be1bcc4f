"""The modules' kernels on the CPU: csrc/matvec.cpp, and matmul.cpp for many rows."""

from collections.abc import Iterator

from torch import Tensor

from lasar_kernels.extension import launch
from lasar_kernels.nn.linear import Product, ProductGrads

_MANY_ROWS = 128


def matvec(x: Tensor, weight: Tensor, bias: Tensor | None, out: Product) -> None:
    if x.shape[0] <= _MANY_ROWS:
        launch("matvec", x, weight, bias, x.shape[1], *out)
        return
    if bias is not None:
        out.output.copy_(bias)
    for rows, span in _groups(x, weight):
        launch("matmul", rows, weight[span].T, out.output[:, span], bias is not None)


def matvec_backward(
    x: Tensor, weight: Tensor, grad: Tensor, want_x: bool, want_weight: bool, out: ProductGrads
) -> None:
    for group, (rows, span) in enumerate(_groups(x, weight)):
        if want_x:
            launch("matmul", grad[:, span], weight[span], out.x[group], False)
        if want_weight:
            launch("matmul", grad[:, span].T, rows, out.weight[span], False)


def _groups(x: Tensor, weight: Tensor) -> Iterator[tuple[Tensor, slice]]:
    """Each group's rows and its span of the outputs."""
    size = len(weight) // x.shape[1]
    for group, rows in enumerate(x.unbind(1)):
        yield rows, slice(group * size, (group + 1) * size)

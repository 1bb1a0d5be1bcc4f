"""Matrix products as 1×1 convolutions.

On the CPU, PyTorch sends fp32 products to BLAS and convolutions to oneDNN, which on some processors is over twice as
fast. Tuned PyTorch gets that gain too. On a GPU it would only swap in TF32.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from benchmarks.problems.problem import Form, Outputs


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, groups: int = 1) -> Tensor:
    image = x.reshape(1, 1, -1, x.shape[-1]).permute(0, 3, 1, 2)  # Channels last, so nothing is copied.
    return F.conv2d(image, weight[:, :, None, None], bias, groups=groups).permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)


class _Convolutions(TorchFunctionMode):
    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear:
            return linear(*args)
        if func is torch.addmm:
            bias, x, weight = args
            return linear(x, weight.T * kwargs["alpha"], bias * kwargs["beta"])
        return func(*args, **(kwargs or {}))


def by_convolution(form: Form) -> Form:
    """`form`, with a convolution for each `F.linear` and scaled `torch.addmm`."""

    def convolved(*inputs: Tensor) -> Outputs:
        with _Convolutions():
            return form(*inputs)

    convolved.__name__ = f"{form.__name__} by convolution"
    return convolved

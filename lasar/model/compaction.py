"""Closing the gaps that quantizing leaves in GPU memory."""

import gc
from collections.abc import Iterator

import torch
from torch import Tensor, nn


def compact(model: nn.Module, device: torch.device) -> None:
    """Send the tensors that `model` has on `device` to the host and back, so that they lie side by side.

    PyTorch gives a block back to the driver only when all of it is free, and quantized weights are left scattered
    over blocks that were sized for the whole model, or for the weights that they replaced.
    """
    tensors = [tensor for tensor in _tensors(model) if tensor.device == device]
    for tensor in tensors:
        tensor.data = tensor.data.cpu()
    gc.collect()
    torch.cuda.empty_cache()
    for tensor in tensors:
        tensor.data = tensor.data.to(device)


def _tensors(model: nn.Module) -> Iterator[Tensor]:
    yield from model.buffers()
    for parameter in model.parameters():
        if parameter.dtype != torch.int8:  # bitsandbytes holds a second reference to these, so they would double
            yield parameter
        if (state := getattr(parameter, "quant_state", None)) is not None:
            yield state.absmax  # NF4's scales; the rest of the state is too small to hold a large block

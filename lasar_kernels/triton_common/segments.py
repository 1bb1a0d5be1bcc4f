"""Scatter turned into gather, so that sums need no atomics and repeat bit for bit."""

import torch
from torch import Tensor


def group_by(keys: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`order[bounds[k]:bounds[k + 1]]` lists, ascending, the flat positions of `keys` that hold k < `count`."""
    dtype = torch.int16 if count < 1 << 15 else torch.int32  # A radix sort's passes follow the width of its keys.
    sorted_keys, order = keys.flatten().to(dtype).sort(stable=True)
    return order, torch.searchsorted(sorted_keys, torch.arange(count + 1, dtype=dtype, device=keys.device))

"""What a stream of frames leaves behind."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lasar_kernels.checks import check_tensor
from lasar_kernels.ops import widest_dtype


@dataclass(frozen=True, eq=False)
class PoolState:
    """The pooled past of each episode in a batch: a pytree of constant size that is never changed in place.

    It is float64 because float32 sums stop registering a frame as the past grows.
    """

    mean: Tensor  # [B,H,D], the weighted mean of the tokens so far
    log_weight: Tensor  # [B,H], the log of their total weight; −inf before the first

    @classmethod
    def empty(cls, batch: int, heads: int, dim: int, *, device: torch.device | str | None = None) -> "PoolState":
        """The state before any frame, for loops that need tensors from the first step on, such as CUDA graphs."""
        dtype = widest_dtype(torch.empty(0, device=device).device)
        mean = torch.zeros(batch, heads, dim, dtype=dtype, device=device)
        return cls(mean, mean.new_full((batch, heads), -torch.inf))

    def detach(self) -> "PoolState":
        return PoolState(self.mean.detach(), self.log_weight.detach())

    def to(self, device: torch.device | str) -> "PoolState":
        if isinstance(device, torch.dtype):
            raise TypeError(f"a PoolState keeps its own dtype: give only a device, got {device}")
        dtype = widest_dtype(torch.device(device))
        return PoolState(self.mean.to(device, dtype), self.log_weight.to(device, dtype))

    def reset(self, done: Tensor) -> "PoolState":
        """Forget the episodes where `done` (bool [B]) is true."""
        check_tensor("done", done, (self.mean.shape[0],), kind="bool", beside=self.mean)
        return PoolState(
            self.mean.masked_fill(done[:, None, None], 0), self.log_weight.masked_fill(done[:, None], -torch.inf)
        )

    def __getitem__(self, index: Any) -> "PoolState":
        """Select episodes. A single index gives a batch of one."""
        if (isinstance(index, tuple) and len(index) > 1) or index is None or getattr(index, "ndim", 0) > 1:
            raise IndexError("index must select over the batch alone, in one dimension")
        mean, log_weight = self.mean[index], self.log_weight[index]
        return PoolState(mean, log_weight) if mean.ndim == 3 else PoolState(mean[None], log_weight[None])

    def __len__(self) -> int:
        return self.mean.shape[0]


torch.export.register_dataclass(PoolState, serialized_type_name="lasar_kernels.PoolState")
torch.serialization.add_safe_globals([PoolState])

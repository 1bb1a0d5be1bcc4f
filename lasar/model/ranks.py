"""Sums and concatenations over the processes of a distributed run, for losses that span all their batches."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor


class Ranks:
    """Every process gets the same result, so all compute one and the same loss, and must make the same calls.

    A gradient reaches only the process's own share. It is multiplied by `count`, which DDP's and FSDP's mean undoes.
    Unless `together`, or with one process, each method returns what it was given.
    """

    def __init__(self, device: torch.device, together: bool = True) -> None:
        self.device = device
        self.count = dist.get_world_size() if together and dist.is_initialized() else 1

    def totals(self, numbers: Sequence[int]) -> Sequence[int]:
        return numbers if self.count == 1 else self.sum(torch.tensor(numbers, device=self.device)).tolist()

    def sum(self, own: Tensor) -> Tensor:
        if self.count == 1:
            return own
        dist.all_reduce(total := own.detach().clone())
        return total + self._gradient_of(own)

    def cat(self, own: Tensor) -> Tensor:
        """All the processes' rows, in the order of their ranks. Each may have any number, or none."""
        if self.count == 1:
            return own
        rank = dist.get_rank()
        sizes = self.totals([len(own) * (other == rank) for other in range(self.count)])
        before, after = (own.new_zeros(sum(some), *own.shape[1:]) for some in (sizes[:rank], sizes[rank + 1 :]))
        return self.sum(torch.cat([before, own, after]))

    def _gradient_of(self, own: Tensor) -> Tensor:
        """Zero in value."""
        return self.count * (own - own.detach())

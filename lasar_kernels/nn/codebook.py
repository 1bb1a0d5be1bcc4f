"""Codes that start from data and restart when they fall out of use."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lasar_kernels.atlas.lookup import as_rows
from lasar_kernels.checks import as_count, check_tensor
from lasar_kernels.nn.cache import note_training, refresh_captured
from lasar_kernels.ops import accumulation_dtype

_NEVER_USED = 2**62


class Codebook(nn.Module):
    """The base of `Atlas` and `VectorQuantizer`.

    A code is dead before its first use, and once no row has chosen it for `patience` training calls; a call with fewer
    rows than codes counts in proportion. Each training call first moves dead codes onto distinct random rows of its
    batch. Ranks share their usage and their rows, so all of them must make the call. Nothing waits for a GPU.
    """

    idle: Tensor  # int64 [K], the rows since a code was last chosen, at most K a call

    def __init__(self, dim: int, num_codes: int, patience: int) -> None:
        super().__init__()
        self.dim, self.num_codes = as_count("dim", dim), as_count("num_codes", num_codes)
        self.patience = as_count("patience", patience)
        self.codes = nn.Parameter(torch.empty(num_codes, dim))
        self.register_buffer("idle", torch.empty(num_codes, dtype=torch.int64))
        self.reset_parameters()
        self.register_load_state_dict_post_hook(refresh_captured)

    def reset_parameters(self) -> None:
        nn.init.normal_(self.codes)
        self.idle.fill_(_NEVER_USED)

    @torch.no_grad()
    def set_codes(self, codes: Tensor) -> None:
        """Start from `codes` [K,D], from k-means say, instead of from the first batch."""
        check_tensor("codes", codes, (self.num_codes, self.dim))
        self.codes.copy_(codes)
        self.idle.zero_()
        refresh_captured()

    def __setattr__(self, name: str, value: Any) -> None:
        # During a forward pass FSDP swaps in a gathered copy of the codes, on which a restart would be lost.
        if name == "codes" and hasattr(value, "device_mesh"):
            self.__dict__["_sharded_codes"] = value
        super().__setattr__(name, value)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        # Codes that are loaded alone count as set, or the first batch would replace them.
        if (codes := state_dict.get(f"{prefix}codes")) is not None:
            state_dict.setdefault(f"{prefix}idle", torch.zeros_like(self.idle, device=codes.device))
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def _is_learning(self) -> bool:
        return self.training and self.codes.requires_grad

    def _current_codes(self) -> Tensor:
        """While learning, a copy, so that a restart cannot change what a pending backward pass has saved."""
        if not (torch.is_grad_enabled() and self._is_learning()):
            return self.codes
        note_training(self.codes)
        return self.codes.clone()

    def _codes_for(self, x: Tensor, mask: Tensor | None) -> Tensor:
        """The codes to quantize `x` with. Pass the indices that result to `_record_usage`."""
        check_tensor("x", x, ("...", self.dim), beside=self.codes)
        if mask is not None:
            check_tensor("mask", mask, tuple(x.shape[:-1]), kind="bool", beside=x)
        if self._is_learning():
            self._restart(as_rows(x.detach()), None if mask is None else mask.reshape(-1))
        return self._current_codes()

    def _record_usage(self, indices: Tensor) -> None:
        if not self._is_learning() or _is_recomputing():
            return
        slots = indices.flatten() + 1  # Masked rows fall into slot 0.
        counts = slots.new_zeros(self.num_codes + 1).index_add_(0, slots, torch.ones_like(slots))[1:].clone()
        _sum_over_ranks(counts)
        self.idle.add_(counts.sum().clamp_max(self.num_codes)).masked_fill_(counts > 0, 0)

    @torch.no_grad()
    def _restart(self, rows: Tensor, mask: Tensor | None) -> None:
        dead = self.idle >= min(self.patience * self.num_codes, _NEVER_USED)
        # Drawn before the shortcut, so that the random stream does not depend on which codes are dead.
        priority = torch.rand(rows.shape[0], device=rows.device)
        if _is_recomputing() or (dead.is_cpu and not torch.compiler.is_compiling() and not dead.any()):
            return
        offers = rows.new_zeros(self.num_codes, self.dim + 1, dtype=accumulation_dtype(self.codes))
        if rows.shape[0] > 0:
            # The ranks take turns over the dead codes. The last column says that a row was offered.
            rank, ranks = (dist.get_rank(), dist.get_world_size()) if _is_distributed() else (0, 1)
            turn = dead.cumsum(0) - 1
            priority = priority if mask is None else priority.where(mask, -1)
            padded = torch.cat([priority, priority.new_full((self.num_codes,), -1)])
            priority, chosen = (best[(turn // ranks).clamp_min(0)] for best in padded.topk(self.num_codes))
            samples = rows[chosen.clamp_max(rows.shape[0] - 1)].to(self.codes.dtype)
            offered = dead & (turn % ranks == rank) & (priority >= 0) & samples.isfinite().all(-1)
            offers.copy_(torch.cat([samples, torch.ones_like(samples[:, :1])], 1).where(offered[:, None], 0))
        _sum_over_ranks(offers)
        samples, restarted = offers[:, :-1], offers[:, -1:] > 0
        self.idle.masked_fill_(restarted[:, 0], 0)
        note_training(self.codes)
        _overwrite(self.codes, samples, restarted)
        if "_sharded_codes" in self.__dict__:
            _overwrite(self.__dict__["_sharded_codes"], samples, restarted)

    def extra_repr(self) -> str:
        return f"dim={self.dim}, num_codes={self.num_codes}"


def _overwrite(codes: Any, samples: Tensor, restarted: Tensor) -> None:
    if hasattr(codes, "device_mesh"):
        from torch.distributed.tensor import distribute_tensor

        samples, restarted = (
            distribute_tensor(whole.contiguous(), codes.device_mesh, codes.placements, src_data_rank=None)
            for whole in (samples, restarted.expand_as(samples))
        )
    codes.copy_(samples.where(restarted, codes))


def _is_recomputing() -> bool:
    """Activation checkpointing repeats a call during the backward pass, and must find the codes that it used."""
    return not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def _sum_over_ranks(tensor: Tensor) -> None:
    if _is_distributed():
        dist.all_reduce(tensor)

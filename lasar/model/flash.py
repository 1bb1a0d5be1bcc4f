"""The flash-attn package, wherever it is installed and a call is one that it can take. All other calls use SDPA.

It takes no mask: attention is either full, or causal with the last query on the last key.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

MAX_HEAD_WIDTH = 256


class Causal(NamedTuple):
    """A mask that is causal over the first `lengths` [B] of its keys, once they are put in `order` [B,K]."""

    order: Tensor
    lengths: Tensor

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """`query` [B,Q,H,d] over `key` and `value` [B,K,H_kv,d]."""
        key, value = (part.take_along_dim(self.order[..., None, None], 1) for part in (key, value))
        if query.shape[1] == key.shape[1]:
            return _package().flash_attn_func(query, key, value, softmax_scale=scale, causal=True, deterministic=True)
        return _package().flash_attn_with_kvcache(
            query, key, value, cache_seqlens=self.lengths, softmax_scale=scale, causal=True
        )


def as_causal(visible: Tensor) -> Causal | None:
    """The mask `visible` [B,Q,K] in flash-attn's terms, or None if it has a window, padding or several branches."""
    readers = visible.sum(1)
    causal = Causal(readers.argsort(dim=1, descending=True, stable=True), (readers > 0).sum(1, dtype=torch.int32))
    # A graph cannot wait for the comparison below. Only a stream's step is captured, and its mask is always causal.
    if visible.is_cuda and torch.cuda.is_current_stream_capturing():
        return causal
    queries, keys = (torch.arange(size, device=visible.device) for size in visible.shape[1:])
    triangle = keys <= queries[:, None] + (causal.lengths - len(queries))[:, None, None]
    return causal if torch.equal(visible.take_along_dim(causal.order[:, None], 2), triangle) else None


def can_take(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Whether flash-attn is here, and has a kernel for `query` [B,Q,H,d] over `key` and `value` [B,K,H_kv,d]."""
    return (
        _runs_on(query.device)
        and query.dtype in (torch.float16, torch.bfloat16)
        and query.dtype == key.dtype == value.dtype
        and query.shape[3] == value.shape[3] <= MAX_HEAD_WIDTH
        and len(query) == len(key) > 0
        # Its kernel for a cache, which more keys than queries need, has no backward pass.
        and (query.shape[1] == key.shape[1] or not any(part.requires_grad for part in (query, key, value)))
    )


def for_full_attention(device: torch.device) -> AbstractContextManager[Any]:
    """Within this, unmasked calls of SDPA go to flash-attn. It serves other people's encoders without patching any."""
    return _FullAttention() if _runs_on(device) else nullcontext()


class _FullAttention(TorchFunctionMode):
    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is F.scaled_dot_product_attention and len(args) == 3 and args[0].ndim == 4:
            options = {name: value for name, value in kwargs.items() if isinstance(value, Tensor) or value}
            parts = [part.transpose(1, 2) for part in args]
            if options.keys() <= {"scale"} and can_take(*parts):
                return _package().flash_attn_func(*parts, softmax_scale=kwargs.get("scale")).transpose(1, 2)
        return function(*args, **kwargs)


def _runs_on(device: torch.device) -> bool:
    return device.type == "cuda" and _package() is not None and torch.cuda.get_device_capability(device) >= (8, 0)


@cache
def _package() -> Any:
    try:
        import flash_attn.flash_attn_interface as package
    except ImportError:  # also from a build for another PyTorch
        return None
    return package

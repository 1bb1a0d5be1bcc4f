"""Tensors derived from weights, kept at inference until one of those weights changes.

A tensor's version counter misses fused optimizers, writes through `.data` and inference tensors. So a watched weight's
storage is also marked copy-on-write. With no second owner the mark copies nothing, and PyTorch clears it whenever
anything asks to write there: it is a dirty bit.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.optim.optimizer import register_optimizer_step_post_hook

from lasar_kernels.backends import is_transformed
from lasar_kernels.ops import define_op, full_precision, is_marked, is_plain_tensor, wants_grad

Derive = Callable[..., list[Tensor]]


@dataclass(eq=False)
class _Entry:
    derive: Derive
    stamps: list[Any] = field(default_factory=list)
    tables: list[Tensor] = field(default_factory=list)


@dataclass(eq=False)
class _Watch:
    """What is known of one storage. Its entries die with it, so `.to()`, copies and pickles carry none."""

    writes: object = field(default_factory=object)  # Replaced whenever the dirty bit is found set.
    entries: dict[tuple[Any, ...], _Entry] = field(default_factory=dict)
    trained_by_graph: bool = False


_watches: weakref.WeakKeyDictionary[UntypedStorage, _Watch] = weakref.WeakKeyDictionary()
_captured: weakref.WeakKeyDictionary[_Entry, list[weakref.ref[Tensor]]] = weakref.WeakKeyDictionary()
_derivations: dict[str, Derive] = {}
_refreshing = threading.Lock()
_TRACING_MODES = (torch._C._TorchDispatchModeKey.FAKE, torch._C._TorchDispatchModeKey.PROXY)


def cached_per_weight_version(derive: Derive) -> Callable[[list[Tensor], int, torch.dtype], list[Tensor]]:
    """Turn `derive(*weights, heads)` into a function of `(weights, heads, dtype)`, cached where no gradient is due."""
    name = derive.__name__
    _derivations[name] = derive

    def tables(weights: list[Tensor], heads: int, dtype: torch.dtype) -> list[Tensor]:
        if wants_grad(*weights):
            note_training(*weights)
            return derive(*weights, heads)
        if is_transformed():  # A stored table has no tangent, and one made here would outlive its transform.
            return _compute(name, heads, dtype, weights)
        return (_copy_of_tables if torch.compiler.is_compiling() else _tables)(weights, name, heads, dtype)

    return tables


def note_training(*weights: Tensor) -> None:
    """Weights that are trained inside a CUDA graph change unseen at each replay, so they never count as unchanged."""
    if not torch.compiler.is_compiling() and _capturing(weights[0]):
        for weight in filter(_is_plain, weights):
            _watch(weight.untyped_storage()).trained_by_graph = True


def refresh_captured(*_: Any) -> None:
    """Bring the tables that CUDA graphs read up to date. A replay runs no Python, so hooks call this."""
    for entry, references in list(_captured.items()):
        weights = [weight for reference in references if (weight := reference()) is not None]
        if len(weights) == len(references) and weights[0].device == entry.tables[0].device:
            with _refreshing:
                _refresh(entry, weights)


def _tables(weights: list[Tensor], name: str, heads: int, dtype: torch.dtype) -> list[Tensor]:
    first = weights[0]
    if _is_traced() or not all(map(_is_plain, weights)):
        return _compute(name, heads, dtype, weights)
    watch, key = _watch(first.untyped_storage()), (name, heads, dtype, first.storage_offset())
    entry = watch.entries.get(key)
    if _capturing(first):
        if entry is None or not _is_current(entry, weights):
            return _compute(name, heads, dtype, weights)
        _captured[entry] = [weakref.ref(weight) for weight in weights]
        return entry.tables
    with _refreshing:
        entry = entry or watch.entries.setdefault(key, _Entry(functools.partial(_compute, name, heads, dtype)))
        return _refresh(entry, weights)


def _compute(name: str, heads: int, dtype: torch.dtype, weights: list[Tensor]) -> list[Tensor]:
    with full_precision(weights[0]):
        return [table.to(dtype).contiguous() for table in _derivations[name](*weights, heads)]


def _refresh(entry: _Entry, weights: list[Tensor]) -> list[Tensor]:
    if _is_current(entry, weights):
        return entry.tables
    _follow_optimizers()
    with torch.inference_mode(False), torch.no_grad():  # A later backward pass may need to save the tables.
        tables = entry.derive(weights)
        if entry not in _captured:
            entry.tables = tables
        elif any(own() is not None and own() is not new for own, new in zip(_captured[entry], weights, strict=True)):
            return tables  # Another module that shares the first weight, which must leave the graph's tables alone.
        else:
            torch._foreach_copy_(entry.tables, tables)
        for weight in weights:
            _arm(weight)
        entry.stamps = [_stamp(weight) or weight.clone() for weight in weights]
    return entry.tables


def _is_current(entry: _Entry, weights: Sequence[Tensor]) -> bool:
    return bool(entry.stamps) and all(map(_is_unchanged, weights, entry.stamps))


def _is_unchanged(weight: Tensor, stamp: Any) -> bool:
    if isinstance(stamp, Tensor):
        return weight.device == stamp.device and torch.equal(weight, stamp)
    return _stamp(weight) == stamp


def _arm(weight: Tensor) -> None:
    """Set the mark, unless the memory can be written from outside: NumPy's, a mapped file's or another process's."""
    storage = weight.untyped_storage()
    if not is_marked(weight) and storage.resizable() and not (weight.is_cpu and storage.is_shared()):
        _watch(storage).writes = object()
        vars(storage)["resize_"] = functools.partial(_resize_unmarked, weakref.ref(storage))
        torch._lazy_clone(weight)


def _resize_unmarked(reference: Callable[[], Any], size: int) -> UntypedStorage:
    """FSDP and offloaders free a weight by resizing its storage, which PyTorch 2.14 gets wrong on a marked one."""
    storage = reference()
    storage.data_ptr()  # Asking for a writable pointer clears the mark.
    return UntypedStorage.resize_(storage, size)


def _stamp(weight: Tensor) -> tuple[Any, ...] | None:
    """Equal for as long as `weight` is unchanged. None without the mark, when only its values can tell."""
    if not is_marked(weight):
        return None
    version = None if weight.is_inference() else weight._version
    watch = _watch(weight.untyped_storage())
    writes = object() if watch.trained_by_graph else watch.writes
    return writes, version, weight.storage_offset(), weight.shape, weight.stride()


def _watch(storage: UntypedStorage) -> _Watch:
    return _watches.get(storage) or _watches.setdefault(storage, _Watch())


def _is_plain(weight: Tensor) -> bool:
    return is_plain_tensor(weight) and not weight.is_meta


def _is_traced() -> bool:
    """A tracer would take a stored table for a constant, and a table made under one may hold no values."""
    if torch._C._len_torch_dispatch_stack() and any(map(torch._C._get_dispatch_mode, _TRACING_MODES)):
        return True
    return torch._C._is_tracing()


def _capturing(weight: Tensor) -> bool:
    return weight.is_cuda and torch.cuda.is_current_stream_capturing()


@functools.cache
def _follow_optimizers() -> None:
    register_optimizer_step_post_hook(_after_step)


def _after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """CUDA's fused optimizers write through read-only pointers, so their steps are recorded here."""
    for group in optimizer.param_groups:
        for weight in group["params"]:
            if _is_plain(weight) and is_marked(weight):
                weight.data_ptr()  # Asking for a writable pointer clears the mark.
    refresh_captured()


# The cache for compiled code, which may overwrite what an op returns.
_copy_of_tables = define_op(
    "cached_tables",
    "(Tensor[] weights, str name, int heads, ScalarType dtype) -> Tensor[]",
    lambda *arguments: [table.clone() for table in _tables(*arguments)],
    lambda weights, name, heads, dtype: _compute(name, heads, dtype, weights),
    torch.Tag.cudagraph_unsafe,
)

"""Registration of kernels with `torch.library`, once for all back ends.

An op is declared by a function that allocates its outputs, as a named tuple. That one function is the op's schema,
its shape rule under `torch.compile` and, in its docstring, the specification of the back ends. The function of the
same name in the `native` or `triton` module beside it takes the same arguments and then the tuple, which it fills.
Tensors reach it contiguous and not empty, with autocast off and their device current. An output that the caller does
not want has no elements.
"""

import functools
import importlib
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

_LIBRARY = torch.library.Library("lasar_kernels", "DEF")
_SCHEMA_TYPES = {Tensor: "Tensor", Tensor | None: "Tensor?", float: "float", int: "int", bool: "bool"}
_UNCHANGED = nullcontext()


class KernelOp:
    """A registered op, called as `op(*arguments, backend)`.

    Arguments named in `strided` keep their strides, if the last is 1. `composite(kernels, *arguments, outputs)`
    replaces the back end's function for an op that is built from smaller kernels.
    """

    def __init__(
        self,
        allocate: Callable[..., Any],
        *,
        strided: tuple[str, ...] = (),
        composite: Callable[..., None] | None = None,
    ) -> None:
        signature = inspect.signature(allocate)
        self.name = allocate.__name__
        self.outputs = signature.return_annotation
        self._allocate = allocate
        self._composite = composite
        self._package = allocate.__module__.rpartition(".")[0]
        self._strided = [name in strided for name in signature.parameters]

        arguments = ", ".join(f"{_SCHEMA_TYPES[p.annotation]} {p.name}" for p in signature.parameters.values())
        returns = ", ".join("Tensor" for _ in self.outputs._fields)
        _LIBRARY.define(f"{self.name}({arguments}, str backend) -> ({returns})", tags=torch.Tag.pt2_compliant_tag)
        _LIBRARY.impl(self.name, self._run, "CompositeExplicitAutograd")
        self.overload = getattr(torch.ops.lasar_kernels, self.name).default
        torch.library.register_fake(self.overload, lambda *args: _plain(allocate(*args[:-1])), lib=_LIBRARY)

    def __call__(self, *arguments: Any) -> Any:
        results = self.overload(*arguments)
        return self.outputs(results) if isinstance(results, Tensor) else self.outputs(*results)

    def register_autograd(self, save: Callable[..., None], backward: Callable[..., tuple[Tensor | None, ...]]) -> None:
        """`save(ctx, outputs, *arguments)` prepares `backward(ctx, grads)`, which finds `ctx.backend` set.

        `grads` is the named tuple of output gradients, None where an output is unused. `backward` returns the
        gradients of the leading arguments.
        """

        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
            ctx.set_materialize_grads(False)
            ctx.backend = inputs[-1]
            save(ctx, self.outputs(*output), *inputs[:-1])

        def first_order_backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
            if torch.is_grad_enabled():
                raise RuntimeError(f"{self.name} has no second derivative: call it under use_backend('reference')")
            leading = backward(ctx, self.outputs(*grads))
            wanted = ctx.needs_input_grad
            return tuple(leading[i] if needed and i < len(leading) else None for i, needed in enumerate(wanted))

        torch.library.register_autograd(self.overload, first_order_backward, setup_context=setup_context, lib=_LIBRARY)

    def _run(self, *arguments: Any) -> Any:
        kernels = _kernels(self._package, arguments[-1])
        prepared = [
            value.contiguous() if isinstance(value, Tensor) and not (strided and value.stride(-1) == 1) else value
            for value, strided in zip(arguments, self._strided, strict=False)
        ]
        outputs = self._allocate(*prepared)
        first = prepared[0]
        with full_precision(first), torch.cuda.device(first.device) if first.is_cuda else _UNCHANGED:
            if self._composite:
                self._composite(kernels, *prepared, outputs)
            else:
                getattr(kernels, self.name)(*prepared, outputs)
        return _plain(outputs)


@functools.cache
def _kernels(package: str, backend: str) -> ModuleType:
    return importlib.import_module(f"{package}.{backend}")


def _plain(outputs: tuple[Tensor, ...]) -> Tensor | tuple[Tensor, ...]:
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def empty(like: Tensor, *shape: int, dtype: torch.dtype | None = None, wanted: bool = True) -> Tensor:
    """An output buffer on `like`'s device, without elements if it is not wanted."""
    return like.new_empty(shape if wanted else (0,), dtype=dtype)


def wants_grad(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def full_precision(tensor: Tensor) -> AbstractContextManager[Any]:
    """Turn autocast off for `tensor`'s device: the ops choose their own precision."""
    kind = tensor.device.type
    if kind != "meta" and torch.is_autocast_enabled(kind):
        return torch.autocast(kind, enabled=False)
    return nullcontext()


def accumulation_dtype(*tensors: Tensor) -> torch.dtype:
    return torch.float64 if any(tensor.dtype == torch.float64 for tensor in tensors) else torch.float32


def widest_dtype(device: torch.device) -> torch.dtype:
    """float64, except on MPS, which has none."""
    return torch.float32 if device.type == "mps" else torch.float64


def weight_dtype(data: Tensor) -> torch.dtype:
    """The dtype of softmax weights and their gradients, which are too small for float16's range."""
    return torch.bfloat16 if data.dtype == torch.bfloat16 else torch.float32

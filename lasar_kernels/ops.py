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
_LONGEST_AXIS = 2**31 - 1  # Kernels count along an axis in 32 bits, though their offsets have 64.
PLAIN_TENSORS = (Tensor, torch.nn.Parameter)
is_marked = torch._C._is_cow_tensor  # type: ignore[attr-defined]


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
        self._differentiable: Callable[..., Any] | None = None
        parameters = list(signature.parameters.values())
        self._tensors = [
            (i, p.name in strided) for i, p in enumerate(parameters) if p.annotation in (Tensor, Tensor | None)
        ]

        arguments = ", ".join(f"{_SCHEMA_TYPES[p.annotation]} {p.name}" for p in parameters)
        returns = ", ".join("Tensor" for _ in self.outputs._fields)
        schema = f"({arguments}, str backend) -> ({returns})"
        self.overload = define_op(self.name, schema, self._run_plain, lambda *args: _plain(allocate(*args[:-1])))

    def __call__(self, *arguments: Any) -> Any:
        # The dispatcher costs more than a small kernel, so calls that nothing traces or intercepts go around it.
        if torch.compiler.is_compiling() or _is_observed():
            return self._named(self.overload(*arguments))
        needs_grad = False
        for i, _ in self._tensors:
            if (tensor := arguments[i]) is not None:
                if not is_plain_tensor(tensor):
                    return self._named(self.overload(*arguments))
                needs_grad = needs_grad or tensor.requires_grad
        if needs_grad and self._differentiable and torch.is_grad_enabled():
            return self._named(self._differentiable(*arguments))
        return self._run(*arguments)

    def register_autograd(self, save: Callable[..., None], backward: Callable[..., tuple[Tensor | None, ...]]) -> None:
        """`save(ctx, outputs, *arguments)` prepares `backward(ctx, grads)`, which finds `ctx.backend` set.

        `grads` is the named tuple of output gradients, None where an output is unused. `backward` returns the
        gradients of the leading arguments.
        """

        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor | tuple[Tensor, ...]) -> None:
            ctx.set_materialize_grads(False)
            ctx.backend = inputs[-1]
            save(ctx, self._named(output), *inputs[:-1])

        def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
            output = tuple(self._run(*inputs))
            setup_context(ctx, inputs, output)
            return output

        def first_order_backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
            if torch.is_grad_enabled():
                raise RuntimeError(f"{self.name} has no second derivative: call it under use_backend('reference')")
            # Autograd's symbolic zeros, as from `sgn`, have no memory to read.
            leading = backward(ctx, self.outputs(*[g if g is None or not g._is_zerotensor() else None for g in grads]))
            wanted = ctx.needs_input_grad
            return tuple([leading[i] if needed and i < len(leading) else None for i, needed in enumerate(wanted)])

        torch.library.register_autograd(self.overload, first_order_backward, setup_context=setup_context, lib=_LIBRARY)
        methods = {"forward": staticmethod(forward), "backward": staticmethod(first_order_backward)}
        function: Any = type(self.name, (torch.autograd.Function,), methods)
        self._differentiable = function.apply

    def _named(self, results: Tensor | tuple[Tensor, ...]) -> Any:
        return self.outputs(results) if isinstance(results, Tensor) else self.outputs(*results)

    def _run_plain(self, *arguments: Any) -> Tensor | tuple[Tensor, ...]:
        return _plain(self._run(*arguments))

    def _run(self, *arguments: Any) -> Any:
        *prepared, backend = arguments
        for i, strided in self._tensors:
            if (tensor := prepared[i]) is None:
                continue
            if not tensor.untyped_storage().nbytes() or tensor.numel() > _LONGEST_AXIS:
                _check_readable(tensor)
            # The inference cache would take a kernel's pointer for a write, and a kernel would miss a lazy negation.
            if is_marked(tensor) or tensor.is_neg():
                prepared[i] = tensor.clone(memory_format=torch.contiguous_format)
            elif not (strided and tensor.stride(-1) == 1):
                prepared[i] = tensor.contiguous()
        first = prepared[0]
        if autocast_dtype(first) or (first.is_cuda and first.get_device() != torch.cuda.current_device()):
            with full_precision(first), torch.cuda.device_of(first):
                return self._run(*prepared, backend)
        kernels, outputs = _kernels(self._package, backend), self._allocate(*prepared)
        if self._composite:
            self._composite(kernels, *prepared, outputs)
        else:
            getattr(kernels, self.name)(*prepared, outputs)
        return outputs


def define_op(name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any], *tags: torch.Tag) -> Any:
    """Register `lasar_kernels::name`. `torch.library.custom_op` would import the compiler at the first call."""
    _LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    overload = getattr(torch.ops.lasar_kernels, name).default
    torch.library.register_fake(overload, fake, lib=_LIBRARY)
    return overload


def is_plain_tensor(tensor: Tensor) -> bool:
    """Not a subclass, such as a sharded or fake tensor, nor a wrapper, such as a batch of gradients."""
    return type(tensor) in PLAIN_TENSORS and torch._C._has_storage(tensor)


def _check_readable(tensor: Tensor) -> None:
    shape = list(tensor.shape)
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        raise ValueError(f"an input of shape {shape} has had its storage freed, as by FSDP or an offloader")
    if max(shape, default=0) > _LONGEST_AXIS:
        raise ValueError(f"the kernels take fewer than 2**31 rows, or elements along an axis, got shape {shape}")


def _is_observed() -> bool:
    return bool(torch._C._len_torch_dispatch_stack() or torch.autograd._profiler_enabled() or torch._C._is_tracing())


@functools.cache
def _kernels(package: str, backend: str) -> ModuleType:
    return importlib.import_module(f"{package}.{backend}")


def _plain(outputs: tuple[Tensor, ...]) -> Tensor | tuple[Tensor, ...]:
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def empty(like: Tensor, *shape: int, dtype: torch.dtype | None = None, wanted: bool = True) -> Tensor:
    """An output buffer on `like`'s device, without elements if it is not wanted."""
    if not wanted:
        return like.new_empty(0, dtype=dtype)
    return like.new_empty(*shape, dtype=dtype) if shape else like.new_empty((), dtype=dtype)


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor.to(dtype)` takes a microsecond to find that there is nothing to do."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def wants_grad(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """What autocast lowers products to on `tensor`'s device, if it is on."""
    kind = "cpu" if tensor.is_cpu else "cuda" if tensor.is_cuda else tensor.device.type
    return torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else None


def full_precision(tensor: Tensor) -> AbstractContextManager[Any]:
    """Turn autocast off for `tensor`'s device: the ops choose their own precision."""
    return torch.autocast(tensor.device.type, enabled=False) if autocast_dtype(tensor) else nullcontext()


def accumulation_dtype(*tensors: Tensor) -> torch.dtype:
    return torch.float64 if any(tensor.dtype == torch.float64 for tensor in tensors) else torch.float32


def widest_dtype(device: torch.device) -> torch.dtype:
    """float64, except on MPS, which has none."""
    return torch.float32 if device.type == "mps" else torch.float64


def weight_dtype(data: Tensor) -> torch.dtype:
    """The dtype of softmax weights and their gradients, which are too small for float16's range."""
    return torch.bfloat16 if data.dtype == torch.bfloat16 else torch.float32

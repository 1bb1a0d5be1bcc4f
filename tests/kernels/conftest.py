"""Fixtures that run a test on each back end. Select with `-k reference`, `-k native` or `-k triton`."""

from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import pytest
import torch

import lasar_kernels as lk

pytest.register_assert_rewrite("kernel_accuracy")


class Backend(NamedTuple):
    name: str
    device: str

    @property
    def interpreted(self):
        return self.name == "triton" and self.device == "cpu"


def _native_variants():
    try:
        from lasar_kernels.extension import instruction_sets

        return [f"native-{name}" for name in instruction_sets()]
    except ImportError:
        return ["native-missing"]  # Its fixture repeats the import, so that its tests fail.


@contextmanager
def _mended_interpreter():
    """Two changes to Triton's interpreter.

    It patches its language at every call of a device function, which takes half of its time. Once for each module in a
    launch has the same effect. And it broadcasts a scalar comparison as the operands' type, which Triton 3.9 then
    refuses as a mask.
    """
    import triton.language as tl
    from triton.runtime import interpreter

    splat = interpreter.InterpreterBuilder.create_splat
    patch_language, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        if function.__module__ not in patched:
            patched[function.__module__] = patch_language(function)
        return patched[function.__module__]

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    def splat_as_it_is(builder, shaped, scalar):
        if scalar.data.dtype == bool:
            scalar = interpreter.TensorHandle(scalar.data, tl.int1)
        return splat(builder, shaped, scalar)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(interpreter.InterpreterBuilder, "create_splat", splat_as_it_is)
        monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
        monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
        yield


def _enter(variant):
    name, _, instruction_set = variant.partition("-")
    backend = Backend(name, "cuda" if name == "triton" and torch.cuda.is_available() else "cpu")
    with ExitStack() as stack:
        if backend.interpreted:
            stack.enter_context(_mended_interpreter())
        if instruction_set:
            from lasar_kernels.extension import use_instruction_set

            stack.enter_context(use_instruction_set(instruction_set))
        stack.enter_context(lk.use_backend(name))
        yield backend


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def poison():
    """Deterministic mode fills each fresh buffer with NaN, so an element that no kernel writes shows."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(params=["reference", *_native_variants(), "triton"])
def backend(request, poison):
    """Every back end, and the native one at every instruction set of this CPU."""
    yield from _enter(request.param)


@pytest.fixture(params=["native", "triton"])
def fast_backend(request):
    """The back ends behind registered ops, with PyTorch's usual algorithms and buffers."""
    yield from _enter(request.param)


@pytest.fixture(params=["native", "triton"] if torch.cuda.is_available() else ["native"])
def device(request):
    """Each real device with its default back end, for code above the ops and for sizes too large to interpret."""
    return "cuda" if request.param == "triton" else "cpu"


@pytest.fixture(params=["triton"])
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    yield "cuda"
    torch.cuda.empty_cache()

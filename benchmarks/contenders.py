"""Turns a problem's forms into calls that can be timed, and checks that they agree."""

import functools
import zlib
from collections.abc import Callable, Collection
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.problems.problem import Form, Outputs, Problem

KINDS = ("ours", "eager", "compiled", "peer")
FP32_TOLERANCE = 5e-3  # It catches a different formula, not rounding: tests/kernels holds the kernels to float64.

Call = Callable[[], Outputs]


class Contender(NamedTuple):
    name: str
    kind: str
    build: Callable[[], Call]


def contenders(problem: Problem, kinds: Collection[str], *, most_compiled: int, dynamic: bool) -> list[Contender]:
    """Ours comes first. When inputs require gradients, a call includes the backward pass."""
    eager, compiled, peers = problem.eager, problem.compiled[:most_compiled], problem.peers
    if problem.inputs[0].is_cpu:
        eager = eager + problem.convolved
    if _emulates_bfloat16(problem.inputs[0]):
        eager, compiled, peers = [_widened(form) for form in eager], [_widened(form) for form in compiled], {}
    compile_form = functools.partial(torch.compile, dynamic=dynamic, fullgraph=True)

    builders: list[tuple[str, str, Callable[[], Form]]] = [("ours", "ours", lambda: problem.ours)]
    builders += [(form.__name__, "eager", functools.partial(lambda form: form, form)) for form in eager]
    builders += [(f"compiled {form.__name__}", "compiled", functools.partial(compile_form, form)) for form in compiled]
    builders += [(name, "peer", build) for name, build in peers.items()]
    upstream: Outputs = {}
    return [
        Contender(name, kind, functools.partial(_bind, build, problem.inputs, upstream))
        for name, kind, build in builders
        if kind in {"ours", *kinds}
    ]


def _emulates_bfloat16(tensor: Tensor) -> bool:
    """There PyTorch's bf16 products are far slower than converting to fp32 and back."""
    return tensor.is_cpu and tensor.dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported()


def _widened(form: Form) -> Form:
    def widened(*inputs: Tensor) -> Outputs:
        outputs = form(*(x.float() if x.is_floating_point() else x for x in inputs))
        return {name: y.bfloat16() if y.is_floating_point() and y.ndim else y for name, y in outputs.items()}

    widened.__name__ = f"{form.__name__} in fp32"
    return widened


def _bind(build: Callable[[], Form], inputs: tuple[Tensor, ...], upstream: Outputs) -> Call:
    form = build()
    leaves = {f"gradient {position}": x for position, x in enumerate(inputs) if x.requires_grad}
    if not leaves:
        return functools.partial(form, *inputs)
    given: Outputs = {}

    def forward_and_backward() -> Outputs:
        outputs = form(*inputs)
        if not given:
            given.update({name: _upstream(upstream, name, y) for name, y in outputs.items() if y.requires_grad})
        gradients = torch.autograd.grad([outputs[name] for name in given], list(leaves.values()), list(given.values()))
        return {name: y.detach() for name, y in outputs.items()} | dict(zip(leaves, gradients, strict=True))

    return forward_and_backward


def _upstream(shared: Outputs, name: str, output: Tensor) -> Tensor:
    """The same gradient for every contender's output of this name."""
    if output.numel() == 1:
        return torch.ones_like(output)
    if name not in shared:
        generator = torch.Generator(output.device).manual_seed(zlib.crc32(name.encode()))
        shared[name] = torch.randn(output.shape, generator=generator, device=output.device, dtype=output.dtype)
    return shared[name].to(output.dtype)


def disagreement(problem: Problem, ours: Outputs, theirs: Outputs, tolerance: float) -> str | None:
    """The first output or gradient on which two contenders differ, if any."""
    names = [name for name in ours if name in theirs]
    if ours.keys() != theirs.keys():  # Other outputs have other gradients.
        names = [name for name in names if not name.startswith("gradient")]
    if not names:
        return "no output in common"
    other_codes = "indices" in names and bool((ours["indices"] != theirs["indices"]).any())
    for name in names:
        mine, other = ours[name], theirs[name]
        if mine.shape != other.shape:
            return f"{name} has shape {tuple(other.shape)}, not {tuple(mine.shape)}"
        allowed = tolerance
        if name == "indices" and problem.distances:
            # A random code is only a few percent further than the nearest.
            mine, other, allowed = problem.distances(mine), problem.distances(other), tolerance / 10
        elif other_codes and name.startswith(("gradient", "quantized")):
            mine, other = _norm(mine), _norm(other)  # A row that picks another code differs altogether.
        error, size = _norm(mine.float() - other.float()).item(), _norm(mine).item()
        if not error <= allowed * size + 1e-6:
            return f"{name} differs by {error:.2g} in a norm of {size:.2g}"
    return None


def _norm(tensor: Tensor) -> Tensor:
    return tensor.float().square().sum().sqrt()

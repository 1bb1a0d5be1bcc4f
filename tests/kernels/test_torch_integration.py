"""The ops under `torch.library`'s checks, `torch.compile` and autograd's less common uses."""

import kernel_cases as cases
import pytest
import torch
from kernel_accuracy import assert_near, check, each, evaluate, is_float
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import lasar_kernels as lk

every_kernel = each("make", cases.EVERY_KERNEL)
differentiable = each("make", {name: make for name, make in cases.EVERY_KERNEL.items() if name != "lookup"})


@pytest.fixture(autouse=True)
def _forget_compiled_code():
    torch.compiler.reset()


class Recorder(TorchDispatchMode):
    """The last arguments of each of this package's ops."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "lasar_kernels":
            self.calls[op] = args
        return op(*args, **kwargs or {})


def leaf(value, requires_grad):
    return value.detach().requires_grad_(requires_grad) if is_float(value) else value


@each("make", {**cases.EVERY_KERNEL, "grouped_mean": cases.EVERY_OP["grouped_mean"]})
def test_opcheck_on_the_calls_that_a_function_makes(device, make):
    with Recorder() as recorder:
        evaluate(make().to(device))
    assert recorder.calls
    for op, args in recorder.calls.items():
        torch.library.opcheck(op, [leaf(arg, "backward" not in op.name()) for arg in args])


def test_opcheck_on_the_ops_of_modules_and_the_sampler(device):
    weights = [torch.randn(4, 4, device=device)]
    backend = lk.backend_for(weights[0])
    torch.library.opcheck(
        torch.ops.lasar_kernels.matvec, (torch.randn(1, 2, 4, device=device), *weights, None, backend)
    )
    torch.library.opcheck(torch.ops.lasar_kernels.cached_tables, (weights, "_copy_of_codes", 1, torch.float32))
    with Recorder() as recorder:
        lk.sample_hard_negatives(*torch.randint(3, (4, 20), device=device))
    torch.library.opcheck(*recorder.calls.popitem())


def one_loss(case):
    """Compiled code has one backward pass."""
    losses = (sum(case.losses, ()),) if case.losses else ()
    return cases.Case(case.function, case.oracle, case.inputs, case.data, losses)


@each("make", cases.EVERY_OP)
def test_one_dynamic_graph_serves_every_size(device, make):
    """The first size is unlike every other dimension, which the compiler would otherwise take for the same one."""
    compiled = torch.compile(make().function, fullgraph=True, dynamic=True, backend="aot_eager")
    check(one_loss(make(13)).to(device), function=compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        for size in (4, 1100):
            case = one_loss(make(size)).to(device)
            expected = evaluate(case)
            for name, actual in evaluate(case, function=compiled).items():
                assert_near(actual, expected[name])


def test_inductor_gives_the_same_values(device):
    """All families in one graph, as compiling is slow."""
    calls = [cases.EVERY_OP[name]().to(device) for name in ("pool", "read_and_lookup", "vq", "in_batch")]
    leaves = [call.inputs[name].requires_grad_() for call in calls for name in call.data]

    def total():
        return sum(value.square().sum() for call in calls for value in call().values() if value.is_floating_point())

    actual, expected = torch.compile(total, fullgraph=True)(), total()
    assert_near(actual, expected)
    for grads in zip(torch.autograd.grad(actual, leaves), torch.autograd.grad(expected, leaves), strict=True):
        assert_near(*grads)


@pytest.mark.parametrize("name", ["pool", "vq", "grouped"])
def test_the_reference_compiles_into_one_graph(name):
    case = one_loss(cases.EVERY_OP[name]())
    with lk.use_backend("reference"):
        check(case, function=torch.compile(case.function, fullgraph=True, backend="eager"))


def test_compiled_code_follows_use_backend():
    graphs = []
    compiled = torch.compile(lk.nearest_code, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    inputs = cases.lookup().inputs
    compiled(**inputs)
    with lk.use_backend("reference"):
        compiled(**inputs)
    assert ["ops.lasar_kernels" in graph.code for graph in graphs] == [True, False]


@differentiable
def test_the_backward_pass_uses_the_forwards_back_end(fast_backend, make):
    case = make().to(fast_backend.device)
    case.inputs[case.data[0]].requires_grad_()
    loss = sum(case()[name].sum() for name in case.losses[-1])
    with lk.use_backend("reference"), Recorder() as recorder:
        loss.backward()
    assert {args[-1] for args in recorder.calls.values()} == {fast_backend.name}


@differentiable
def test_activation_checkpointing(device, make):
    case = make().to(device)
    check(case, function=lambda **inputs: checkpoint(case.function, **inputs, use_reentrant=False))


@differentiable
def test_a_second_derivative_is_an_error_and_never_a_silent_zero(device, make):
    case = make().to(device)
    first = case.inputs[case.data[0]].requires_grad_()

    def second_derivative():
        (grad,) = torch.autograd.grad(case()[case.losses[-1][0]].square().sum(), first, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), first)[0]

    with pytest.raises(RuntimeError, match="second derivative"):
        second_derivative()
    with lk.use_backend("reference"):
        assert second_derivative().isfinite().all()


@differentiable
def test_function_transforms_and_forward_mode(make):
    case = make()
    name, output = case.data[0], case.losses[-1][0]
    x, direction = case.inputs[name], torch.randn_like(case.inputs[name])

    def loss(value):
        return case.but(**{name: value})()[output].square().sum()

    (expected,) = torch.autograd.grad(loss(x.requires_grad_()), x)
    assert_near(torch.func.vmap(torch.func.grad(loss))(x.detach()[None])[0], expected)
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(loss(forward_ad.make_dual(x.detach(), direction))).tangent
    assert_near(tangent, (expected * direction).sum(), torch.float16)  # The sum cancels.


@differentiable
def test_a_batch_of_upstream_gradients(device, make):
    """As `torch.autograd.functional.jacobian(vectorize=True)` sends them."""
    case = make().to(device)
    x = case.inputs[case.data[0]].requires_grad_()
    output = case()[case.losses[-1][0]]
    upstream = torch.randn(2, *output.shape, device=device)
    expected = [torch.autograd.grad(output, x, grad, retain_graph=True)[0] for grad in upstream]
    assert_near(torch.autograd.grad(output, x, upstream, is_grads_batched=True)[0], torch.stack(expected))


def test_a_symbolic_zero_as_the_upstream_gradient():
    case = cases.attention()
    query = case.inputs["query"].requires_grad_()
    assert not torch.autograd.grad(case()["output"].sgn().sum(), query, materialize_grads=True)[0].any()


def largest_allocation(case, device, frozen=()):
    """In float32 elements, over a forward and a backward pass."""
    case = case.to(device)
    leaves = [case.inputs[name].requires_grad_() for name in case.data if name not in frozen]
    evaluate(case)  # Libraries make their workspaces.
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        torch.autograd.grad(case()[case.losses[0][0]].sum(), leaves)
    return max(event.nbytes() for event in profile.profiler.kineto_results.events() if event.name() == "[memory]") // 4


def test_pooling_makes_nothing_quadratic_in_time_or_larger_than_the_tokens(device):
    T, N = 1000, 40
    assert largest_allocation(cases.pool(1, T, N, H=8), device) <= T * N * cases.WIDTH < T * T


@pytest.mark.parametrize("in_batch", [False, True])
def test_hard_negatives_gather_nothing_and_a_frozen_bank_costs_nothing(device, in_batch):
    A, M, D, n = 64, 3000, cases.WIDE, 32
    case = cases.hard_negative(A, M, D, n, in_batch=in_batch)
    assert largest_allocation(case, device, frozen=["bank"]) <= 2 * A * D < min(A * n * D, A * M, M * D)


def test_grouped_memory_grows_linearly(device):
    assert largest_allocation(cases.grouped(4096), device) <= 2 * largest_allocation(cases.grouped(2048), device)

"""What modules derive from their weights is computed once for each version of them, and is never stale."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from kernel_accuracy import assert_near, each
from kernel_cases import CODES, WIDTH
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import lasar_kernels as lk
from lasar_kernels.nn import cache


@pytest.fixture(params=["atlas", "pool"])
def module(request, device):
    made = lk.nn.Atlas(WIDTH, CODES, 3) if request.param == "atlas" else lk.nn.AttentionPool(WIDTH, 3)
    return made.to(device).eval()


def tokens_for(module):
    tokens = torch.randn(1, 1, 5, WIDTH, generator=torch.Generator().manual_seed(1))
    return tokens.to(next(module.parameters()))


def read(module):
    options = {"return_nearest": True} if isinstance(getattr(module, "_orig_mod", module), lk.nn.Atlas) else {}
    return module(tokens_for(module), **options)[0]


def fresh(module):
    """What a copy gives in float64 while it needs gradients, and so caches nothing."""
    with torch.inference_mode(False), torch.enable_grad():
        return read(copy.deepcopy(module).double().requires_grad_())


def flops(module):
    with FlopCounterMode(display=False) as counter:
        read(module)
    return counter.get_total_flops()


def step(optimizer, **options):
    def change(parameter):
        parameter.grad = torch.randn_like(parameter)
        optimizer([parameter], lr=0.1, **options).step()

    return change


def offload_and_refill(parameter):
    values, size = parameter * 2 + 0.1, parameter.untyped_storage().nbytes()
    parameter.untyped_storage().resize_(0)
    parameter.untyped_storage().resize_(size)
    parameter.data.copy_(values)


CHANGES = {
    "offloaded": offload_and_refill,
    "in_place": lambda parameter: parameter.add_(torch.randn_like(parameter)),
    "through_data": lambda parameter: parameter.data.add_(torch.randn_like(parameter)),
    "one_row_through_data": lambda parameter: parameter.data[3].add_(1),
    "new_data": lambda parameter: setattr(parameter, "data", torch.randn_like(parameter) / 3),
    "another_view": lambda parameter: (
        setattr(parameter, "data", parameter.data.t()) if parameter.shape[0] == WIDTH else 0
    ),
    "swapped": lambda parameter: torch.utils.swap_tensors(parameter, torch.nn.Parameter(parameter * 2 + 0.1)),
    "foreach_adam": step(torch.optim.AdamW, foreach=True),
    "fused_adam": step(torch.optim.AdamW, fused=True),
    "fused_sgd": step(torch.optim.SGD, fused=True),
}


@each("change", CHANGES)
@torch.no_grad()
def test_a_change_to_any_parameter_shows(module, change):
    for parameter in module.parameters():
        read(module)
        change(parameter)
        assert_near(read(module), fresh(module))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_projections_are_computed_once_and_no_weight_moves(module, mode):
    addresses = [parameter.data_ptr() for parameter in module.parameters()]
    with mode():
        first, second, third = (flops(module) for _ in range(3))
    assert first > second == third
    assert [parameter.data_ptr() for parameter in module.parameters()] == addresses


@pytest.mark.parametrize("dim", [WIDTH, 264])
@torch.no_grad()
def test_the_kernels_own_reads_of_the_weights_are_no_change(device, dim, monkeypatch):
    """With no dispatch mode watching, and at a width whose projections take the kernel."""
    pool, atlas = lk.nn.AttentionPool(dim).to(device), lk.nn.Atlas(dim, CODES).to(device).eval()
    tokens = torch.randn(1, 1, 5, dim, device=device)
    atlas(pool(tokens)[0], return_nearest=True)
    monkeypatch.setattr(cache, "_derivations", {})
    atlas.vq_loss(tokens), lk.nearest_code(tokens, atlas.codes)
    atlas(pool(tokens)[0], return_nearest=True)
    atlas.codes.data.mul_(2)
    with pytest.raises(KeyError):
        atlas(tokens)


@pytest.mark.parametrize("assign", [False, True])
@torch.no_grad()
def test_load_state_dict(module, assign):
    read(module)
    module.load_state_dict({name: value.flip(0) * 2 for name, value in module.state_dict().items()}, assign=assign)
    assert_near(read(module), fresh(module))


@torch.no_grad()
def test_conversions_and_autocast(module, device):
    read(module)
    with torch.autocast(device, torch.bfloat16):
        assert read(module).dtype == torch.bfloat16
    assert_near(read(module), fresh(module))
    assert_near(read(module.double()), fresh(module), torch.float64)
    assert_near(read(module.bfloat16().float().cpu()), fresh(module))


def test_weights_made_in_inference_mode(module):
    with torch.inference_mode():
        module = copy.deepcopy(module)
        read(module)
        for parameter in module.parameters():
            parameter.mul_(2)
        assert_near(read(module), fresh(module))


@pytest.mark.parametrize("exported", ["before", "after"])
@torch.no_grad()
def test_writes_through_numpy(exported):
    atlas = lk.nn.Atlas(WIDTH, CODES, 3)
    if exported == "after":
        read(atlas)
    array = atlas.codes.detach().numpy()
    read(atlas)
    array *= 2
    assert_near(read(atlas), fresh(atlas))


@torch.no_grad()
def test_weights_in_shared_memory_or_a_mapped_file(tmp_path):
    shared, mapped = lk.nn.Atlas(WIDTH, CODES, 3), lk.nn.Atlas(WIDTH, CODES, 3)
    read(shared)
    torch.save(mapped.state_dict(), tmp_path / "atlas.pt")
    mapped.load_state_dict(torch.load(tmp_path / "atlas.pt", mmap=True), assign=True)
    for atlas in (shared.share_memory(), mapped):
        read(atlas)
        atlas.codes.data.mul_(2)
        assert flops(atlas) > flops(atlas)
        assert_near(read(atlas), fresh(atlas))


@torch.no_grad()
def test_modules_that_share_a_weight_both_see_it_change():
    first, second = (lk.nn.Atlas(WIDTH, CODES, 3) for _ in range(2))
    second.projections = first.projections
    read(first), read(second)
    first.projections.key_weight.data.mul_(2)
    assert_near(read(first), fresh(first))
    assert_near(read(second), fresh(second))


@torch.no_grad()
def test_threads_get_their_own_modules_tables():
    modules = [lk.nn.Atlas(WIDTH, CODES, 3) for _ in range(4)]
    for module in modules:
        module.codes = modules[0].codes
    expected = [fresh(module) for module in modules]
    with ThreadPoolExecutor(4) as threads:
        outputs = list(threads.map(torch.no_grad()(read), modules * 200))
    for output, wanted in zip(outputs, expected * 200, strict=True):
        assert_near(output, wanted)


@torch.no_grad()
def test_tangents_of_the_weights_get_past_the_cache(module):
    weights = module.state_dict()
    tangents = {name: torch.randn_like(weight) for name, weight in module.named_parameters()}

    def tangent(module):
        with forward_ad.dual_level():
            duals = {name: forward_ad.make_dual(weights[name], tangents[name]) for name in tangents}
            return forward_ad.unpack_dual(torch.func.functional_call(module, duals, tokens_for(module))[0]).tangent

    read(module)
    actual = tangent(module)
    with torch.enable_grad():
        weights = dict(module.named_parameters())
        assert_near(actual, tangent(module))


def test_transforms_and_fake_tensors_leave_nothing_in_the_cache(module):
    tokens = tokens_for(module.requires_grad_(False))
    with FakeTensorMode(allow_non_fake_inputs=True):
        module(tokens)
    torch.func.grad(lambda tokens: module(tokens)[0].sum())(tokens)
    assert_near(read(module), fresh(module))


@torch.no_grad()
def test_a_trace_reads_the_weights_and_not_the_tables(module):
    tokens = tokens_for(module)
    module(tokens)
    traced = make_fx(lambda tokens: module(tokens)[0])(tokens)
    for parameter in module.parameters():
        parameter.mul_(2)
    assert_near(traced(tokens), module(tokens)[0])


def test_gradients_flow_after_inference(module):
    with torch.inference_mode():
        read(module)
    assert all(grad.any() for grad in torch.autograd.grad(read(module).square().sum(), list(module.parameters())))
    tokens = tokens_for(module).requires_grad_()
    module.requires_grad_(False)(tokens)[0].square().sum().backward()
    assert tokens.grad.any()


@torch.no_grad()
def test_compiled_modules_see_changes(module):
    torch.compiler.reset()
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    read(compiled)
    for parameter in module.parameters():
        CHANGES["through_data"](parameter)
    assert_near(read(compiled), fresh(module))


@torch.no_grad()
def test_the_cache_is_not_saved_and_keeps_no_weight_alive():
    atlas = lk.nn.Atlas(WIDTH, CODES, 3)
    size = len(pickle.dumps(atlas))
    read(atlas)
    assert len(pickle.dumps(atlas)) == size
    storage = weakref.ref(atlas.codes.untyped_storage())
    del atlas
    gc.collect()
    assert storage() is None


@torch.no_grad()
def test_a_training_step_captured_in_a_graph_leaves_nothing_stale(gpu):
    atlas, graph = lk.nn.Atlas(WIDTH, CODES, 3).to(gpu), torch.cuda.CUDAGraph()
    tokens, parameters = tokens_for(atlas), list(atlas.parameters())

    @torch.enable_grad()
    def gradients():
        return torch.autograd.grad(atlas(tokens).square().mean(), parameters)

    gradients()
    with torch.cuda.graph(graph):
        torch._foreach_sub_(parameters, gradients())
    read(atlas)
    graph.replay()
    assert_near(read(atlas), fresh(atlas))


@each("change", {"optimizer": CHANGES["fused_adam"], "load_state_dict": None, "eager_call": CHANGES["through_data"]})
@torch.no_grad()
def test_a_captured_graph_follows_the_weights(gpu, change):
    for module in (lk.nn.Atlas(WIDTH, CODES, 3).to(gpu), lk.nn.AttentionPool(WIDTH, 3).to(gpu)):
        tokens, graph = tokens_for(module), torch.cuda.CUDAGraph()
        module(tokens)
        with torch.cuda.graph(graph):
            output = module(tokens)[0]
        if change is None:
            module.load_state_dict({name: value.flip(0) * 2 for name, value in module.state_dict().items()})
        else:
            for parameter in module.parameters():
                change(parameter)
        if change is CHANGES["through_data"]:
            module(tokens)
        graph.replay()
        assert_near(output, fresh(module).view(output.shape))


@torch.no_grad()
def test_a_module_that_shares_the_codes_leaves_a_captured_graph_alone(gpu):
    captured, other = (lk.nn.Atlas(WIDTH, CODES, 3).to(gpu) for _ in range(2))
    other.codes = captured.codes
    tokens, graph = tokens_for(captured), torch.cuda.CUDAGraph()
    captured(tokens)
    with torch.cuda.graph(graph):
        output = captured(tokens)
    assert_near(read(other), fresh(other))
    graph.replay()
    assert_near(output, fresh(captured))

"""`AttentionPool` and `Atlas` against `nn.MultiheadAttention`."""

import copy

import kernel_oracles as oracles
import pytest
import torch
from kernel_accuracy import assert_near, check, each, every_dtype_sanitizing, relative_error, upstream
from kernel_cases import CODES, WIDE, WIDTH, Case

import lasar_kernels as lk
from lasar_kernels.nn.linear import project, project_heads


def multihead_attention(device, **options):
    attention = torch.nn.MultiheadAttention(WIDTH, 3, batch_first=True, device=device, **options)
    for parameter in attention.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    return attention


def assert_same_gradients(projections, attention):
    p, bias = projections, attention.in_proj_bias.grad
    weights = torch.cat([p.query_weight.grad, p.key_weight.grad, p.value_weight.grad])
    assert_near(weights, attention.in_proj_weight.grad)
    assert_near(p.query_bias.grad, bias[:WIDTH])
    assert_near(p.value_bias.grad, bias[-WIDTH:])
    assert_near(p.output_weight.grad, attention.out_proj.weight.grad)
    assert_near(p.output_bias.grad, attention.out_proj.bias.grad)


def twins(*tensors):
    """Each tensor as a leaf, and as a float64 leaf."""
    return [(tensor.detach().requires_grad_(), tensor.detach().double().requires_grad_()) for tensor in tensors]


def test_attention_pool_equals_causal_multihead_attention(device):
    B, T, N = 2, 4, 5
    attention = multihead_attention(device)
    (tokens, wide_tokens), (query, wide_query) = twins(
        *(torch.randn(*s, WIDTH, device=device) for s in ([B, T, N], []))
    )
    mask = torch.rand(B, T, N, device=device) < 0.7
    mask[:, 0, 0] = True
    pool = lk.nn.AttentionPool.from_multihead_attention(attention, query)
    output, _ = pool(tokens, mask=mask)

    frames = torch.arange(T, device=device)
    masks = {"key_padding_mask": ~mask.flatten(1), "attn_mask": frames.repeat_interleave(N) > frames[:, None]}
    history = wide_tokens.flatten(1, 2)
    expected, _ = attention.double()(wide_query.expand(B, T, WIDTH), history, history, **masks)
    for result in (output, expected):
        result.backward(upstream(result, 0))
    assert_near(output, expected)
    assert_near(tokens.grad, wide_tokens.grad)
    assert_near(pool.query.grad, wide_query.grad)
    assert_same_gradients(pool.projections, attention)


@pytest.mark.parametrize("batch", [(), (2, 5)])
def test_atlas_equals_multihead_attention_over_its_codes(device, batch):
    attention, atlas = multihead_attention(device), lk.nn.Atlas(WIDTH, CODES, 3).to(device)
    atlas.projections.load_multihead_attention(attention)
    (query, wide_query), (_, codes) = twins(torch.randn(*batch, WIDTH, device=device), atlas.codes)
    output, indices = atlas(query, return_nearest=True)
    expected = attention.double()(wide_query.view(-1, WIDTH), codes, codes)[0].view(query.shape)
    for result in (output, expected):
        result.backward(upstream(result, 0))
    assert_near(output, expected)
    assert_near(query.grad, wide_query.grad)
    assert_near(atlas.codes.grad, codes.grad)
    assert_same_gradients(atlas.projections, attention)
    assert torch.equal(indices, oracles.nearest(query, codes)["indices"])


def test_atlas_without_projections_is_attention_over_the_raw_codes(device):
    atlas, query = lk.nn.Atlas(WIDTH, CODES, 1, project=False).to(device), torch.randn(7, WIDTH, device=device)
    assert list(atlas.parameters()) == [atlas.codes]
    expected = oracles.attention(query.double(), atlas.codes.double(), atlas.codes.double(), return_nearest=True)
    output, indices = atlas(query, return_nearest=True)
    assert_near(output, expected["output"])
    assert_near(atlas(query), expected["output"])
    assert torch.equal(indices, expected["indices"])


@pytest.mark.parametrize("bias", [True, False])
def test_conversion_to_and_from_multihead_attention(bias):
    attention, x = multihead_attention("cpu", bias=bias), torch.randn(5, WIDTH)
    pool = lk.nn.AttentionPool.from_multihead_attention(attention, torch.randn(1, 1, WIDTH))
    assert_near(pool.projections.to_multihead_attention()(x, x, x)[0], attention(x, x, x)[0])


@each("options", {"kdim": {"kdim": 5}, "bias_kv": {"add_bias_kv": True}, "zero": {"add_zero_attn": True}})
def test_an_attention_that_cannot_be_folded_is_refused(options):
    with pytest.raises(ValueError, match="attention must have"):
        lk.nn.AttentionPool.from_multihead_attention(multihead_attention("cpu", **options), torch.randn(WIDTH))


class Memory(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.pool, self.atlas = lk.nn.AttentionPool(WIDTH, 3, decay=0.9), lk.nn.Atlas(WIDTH, CODES, 3)
        for parameter in self.parameters():
            torch.nn.init.normal_(parameter, std=0.2)

    def forward(self, tokens, state=None):
        pooled, state = self.pool(tokens, state=state)
        return self.atlas(pooled), state


@every_dtype_sanitizing("bf16")
@each("shape", {"tails": (3, WIDE, 5), "one_row_wider_than_a_tile": (1, 300, 1)})
def test_projections_of_a_few_rows(backend, shape, dtype):
    rows, dim, heads = shape
    x, weight, bias = (torch.randn(size).to(backend.device, dtype) for size in ((rows, heads, dim), (dim, dim), dim))
    expected = torch.einsum("rhd,hod->rho", x.double(), weight.double().view(heads, -1, dim)).flatten(1)
    assert_near(project_heads(x, weight, None), expected, dtype)
    assert_near(project_heads(x, weight, bias), expected + bias, dtype)
    assert_near(project(x[:, 0], weight, bias), x[:, 0].double() @ weight.double().T + bias, dtype)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("frozen", [(), ("x",), ("weight", "bias")])
def test_wide_float32_projections_and_their_gradients(frozen, compiled):
    def ours(x, weight, bias):
        return {"output": project(project_heads(x, weight, bias), weight, None)}

    def plain(x, weight, bias):
        return {"output": (torch.einsum("rhd,hod->rho", x, weight.view(5, -1, 300)).flatten(1) + bias) @ weight.T}

    torch.compiler.reset()
    function = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager") if compiled else ours
    for rows in (37, 300):
        inputs = {"x": torch.randn(rows, 5, 300), "weight": torch.randn(300, 300), "bias": torch.randn(300)}
        check(Case(function, plain, inputs, tuple(inputs), (("output",),)), frozen=frozen)


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16", "autocast"])
@pytest.mark.parametrize("batch", [1, 6])
def test_streaming_at_inference_equals_one_training_pass(device, batch, precision):
    dtype = torch.bfloat16 if precision == "autocast" else getattr(torch, precision)
    memory = Memory().to(device, torch.float32 if precision == "autocast" else dtype)
    tokens = torch.randn(batch, 2, 5, WIDTH).to(device, dtype)
    expected, _ = copy.deepcopy(memory).double()(tokens.double())
    state, steps = None, []
    with torch.inference_mode(), torch.autocast(device, torch.bfloat16, enabled=precision == "autocast"):
        for frame in tokens.split(1, 1):
            output, state = memory(frame, state)
            steps.append(output)
    assert output.dtype == dtype
    assert_near(torch.cat(steps, 1), expected, dtype)


def test_training_under_autocast_reaches_every_parameter(device):
    memory, tokens = Memory().to(device), torch.randn(2, 3, 5, WIDTH, device=device)
    grads = []
    for enabled in (True, False):
        with torch.autocast(device, torch.bfloat16, enabled=enabled):
            output, _ = memory(tokens.bfloat16() if enabled else tokens)
        grads.append(torch.autograd.grad(output, list(memory.parameters()), upstream(output, 0)))
    for actual, expected in zip(*grads, strict=True):
        assert expected.any() and relative_error(actual, expected) < 0.05  # Six layers of bfloat16.


@pytest.mark.parametrize("training", [True, False])
def test_compiles_once_for_every_length(device, training):
    torch.compiler.reset()
    memory = Memory().to(device)
    compiled = torch.compile(memory, fullgraph=True, dynamic=True, backend="aot_eager")
    for frames, stance in ((4, "default"), (7, "fail_on_recompile")):
        tokens = torch.randn(2, frames, 5, WIDTH, device=device)
        with torch.compiler.set_stance(stance), torch.set_grad_enabled(training):
            assert_near(compiled(tokens)[0], memory(tokens)[0])


@pytest.mark.parametrize("shape", [(0, 3, 5), (2, 0, 5), (2, 3, 0)])
@pytest.mark.parametrize("training", [True, False])
def test_empty_inputs(shape, training):
    with torch.set_grad_enabled(training):
        output, _ = Memory()(torch.randn(*shape, WIDTH))
    assert output.shape == (*shape[:2], WIDTH) and output.isfinite().all()


@pytest.mark.parametrize("training", [True, False])
def test_nothing_is_made_on_another_device(training):
    memory, tokens = Memory().to("meta"), torch.empty(2, 3, 5, WIDTH, device="meta")
    with torch.set_grad_enabled(training):
        assert memory(tokens)[0].is_meta and memory.atlas.vq_loss(tokens).entropy.is_meta

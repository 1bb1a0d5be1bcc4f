"""The ways in which the C++ divides work: sizes on both sides of each threshold, on teams of several sizes."""

import pytest
import torch

import lasar_kernels as lk
from lasar_kernels.extension import instruction_sets, use_instruction_set

TOLERANCE = {torch.float32: 2e-5, torch.bfloat16: 1e-2}
both_dtypes = pytest.mark.parametrize("dtype", TOLERANCE, ids=["fp32", "bf16"])


@pytest.fixture(autouse=True)
def _seeded_with_poisoned_buffers():
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)
    torch.set_num_threads(threads)


def configurations():
    for name in instruction_sets():
        with use_instruction_set(name), lk.use_backend("native"):
            for threads in (1, 3, 4) if name == instruction_sets()[0] else (3,):
                torch.set_num_threads(threads)
                yield f"{name} on {threads} threads"


def results(function, inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    outputs = function(*inputs)
    generator = torch.Generator().manual_seed(1)
    floats = [out for out in outputs if out.is_floating_point()]
    upstream = [torch.randn(out.shape, generator=generator).bfloat16().to(out.dtype) for out in floats]
    return [*outputs, *torch.autograd.grad(floats, inputs, upstream)]


def check(function, *inputs):
    expected = results(function, [x.double() for x in inputs])
    for configuration in configurations():
        for got, again, truth in zip(results(function, inputs), results(function, inputs), expected, strict=True):
            assert torch.equal(got, again), configuration
            if truth.is_floating_point():
                assert (got - truth).norm() <= TOLERANCE[inputs[0].dtype] * truth.norm(), configuration
            else:
                assert torch.equal(got, truth), configuration


@both_dtypes
@pytest.mark.parametrize(
    ("B", "T", "N", "D", "H"),
    [
        pytest.param(1, 1, 197, 1299, 7, id="one frame in pieces, chunks and slices"),
        pytest.param(1, 43, 35, 700, 12, id="waves and a short last one"),
        pytest.param(10, 70, 5, 33, 3, id="whole episodes, with flushes"),
        pytest.param(3, 2, 600, 17, 1, id="episodes in turn"),
    ],
)
def test_pooling(B, T, N, D, H, dtype):
    mask = torch.rand(B, 2 * T, N) < 0.8
    mask[:, 0, : N // 2] = False

    def two_calls(tokens, queries):
        first, state = lk.episodic_pool(tokens[:, :T], queries, mask=mask[:, :T], decay=0.9)
        second, state = lk.episodic_pool(tokens[:, T:], queries, state=state, decay=0.9)
        return first, second, state.mean

    check(two_calls, (torch.randn(B, 2 * T, N, D) + 3).to(dtype), (torch.randn(H, D) * D**-0.5).to(dtype))


@pytest.mark.parametrize(("offset", "spread"), [(30, 1), (1, 0.05)])
@pytest.mark.parametrize(("B", "T", "N", "D"), [(2, 37, 11, 77), (1, 2, 197, 700)])
@pytest.mark.parametrize("calls", [1, 8])
def test_pooling_tokens_that_share_an_offset(B, T, N, D, offset, spread, calls):
    mask = torch.rand(B, T, N) < 0.4
    mask[0, : T // 7] = False
    tokens = offset * torch.randn(D) + spread * torch.randn(B, T, N, D)

    def streamed(tokens, queries):
        state, parts = None, []
        for frames, kept in zip(tokens.chunk(calls, 1), mask.chunk(calls, 1), strict=True):
            pooled, state = lk.episodic_pool(frames, queries, mask=kept, state=state, decay=0.9)
            parts.append(pooled)
        return [torch.cat(parts, 1)]

    check(streamed, tokens, torch.randn(3, D) * D**-0.5)


ATLAS_SIZES = pytest.mark.parametrize(
    ("R", "K", "D"),
    [
        pytest.param(7, 203, 1386, id="unpacked"),
        pytest.param(37, 171, 813, id="one block over a divided codebook"),
        pytest.param(750, 37, 267, id="a gradient for each thread"),
        pytest.param(400, 321, 1026, id="waves of blocks"),
        pytest.param(260, 790, 9, id="deep sums over codes"),
    ],
)


@both_dtypes
@ATLAS_SIZES
@pytest.mark.parametrize("heads", [1, 3])
def test_attention(R, K, D, heads, dtype):
    inputs = [torch.randn(rows, D).to(dtype) for rows in (R, K, K)]
    check(lambda *qkv: lk.atlas_attention(*qkv, heads=heads, return_nearest=True), *inputs)


@both_dtypes
@ATLAS_SIZES
@pytest.mark.parametrize("offset", [0, 30])
def test_vq_loss(R, K, D, offset, dtype):
    mask = torch.rand(R) < 0.9
    inputs = [(torch.randn(rows, D) + offset).to(dtype) for rows in (R, K)]
    check(lambda x, codes: lk.vq_loss(x, codes, mask=mask), *inputs)


@both_dtypes
@pytest.mark.parametrize(
    ("A", "M", "D"),
    [
        pytest.param(520, 40, 61, id="dense products"),
        pytest.param(200, 130, 301, id="rows recur"),
        pytest.param(60, 1500, 301, id="rows seldom recur"),
        pytest.param(60, 300, 1579, id="one sweep of wide rows"),
    ],
)
@pytest.mark.parametrize("unused", [0, torch.nan])
def test_hard_negatives(A, M, D, unused, dtype):
    positives, negatives = torch.randint(-1, M - 1, (A,)), torch.randint(-1, M - 1, (A, 19))
    anchors, bank = torch.randn(A, D) + 3, torch.randn(M, D) + 3
    positives[0], anchors[0], bank[-1] = -1, unused, unused

    def losses(anchors, bank):
        return [lk.hard_negative_info_nce(anchors, bank, positives, negatives, reduction="none")]

    check(losses, anchors.to(dtype), bank.to(dtype))


@both_dtypes
@pytest.mark.parametrize(("A", "D"), [(1100, 19), (13, 2001), (290, 801)])
def test_dense_contrast(A, D, dtype):
    groups = torch.randint(5, (A,)) << 32  # They differ only in their upper halves.
    check(lambda features: [lk.grouped_info_nce(features, groups, reduction="none")], torch.randn(A, D).to(dtype))


def one_huge_dimension(x, codes):
    """Bytes keep nothing of the other dimensions, so the screen must give up for a finer one."""
    x[150:, 0] = 1e3
    codes[:2, 1] = 1e3


def ties_below_float32(x, codes):
    codes[1::2] = codes[::2]
    codes[1::2, 0] = codes[::2, 0].nextafter(torch.randn(len(codes) // 2))


def padding_among_unit_codes(x, codes):
    """Every code ties for such a row, and only an identical row may reuse the answer."""
    codes /= codes.norm(dim=1, keepdim=True)
    x[::2] = 0
    x[::6] = 1e-7 * torch.randn_like(x[::6])


def one_huge_code(x, codes):
    codes[0] *= 1e6


def rounding_errors_that_line_up(x, codes):
    """The worst case of the bound: one row's rounding errors all point along the difference of two codes."""
    signs = torch.randn(x.shape[1]).sign()
    codes.mul_(0.01).add_(signs)[1::2] *= -1
    x.copy_(0.49 * signs * torch.randn(len(x), 1).sign())
    x[:, 0] = 127 * torch.randn(len(x)).sign()
    codes[:, 0] *= 0.2


@pytest.mark.parametrize(
    "spoil",
    [one_huge_dimension, ties_below_float32, padding_among_unit_codes, one_huge_code, rounding_errors_that_line_up],
)
def test_lookup_stays_exact_where_a_sieve_cannot_decide(spoil):
    x, codes = torch.randn(400, 131), torch.randn(150, 131)
    spoil(x, codes)
    expected = lk.nearest_code(x.double(), codes.double())
    for configuration in configurations():
        assert torch.equal(lk.nearest_code(x, codes), expected), configuration
        assert torch.equal(lk.nearest_code(x[-5:], codes), expected[-5:]), configuration

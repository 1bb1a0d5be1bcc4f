"""The lookup is exact, through each of the three functions that make one."""

import math

import kernel_cases as cases
import kernel_oracles as oracles
import pytest
import torch
from kernel_accuracy import check, each, every_dtype, every_dtype_sanitizing

import lasar_kernels as lk

every_route = each(
    "lookup",
    {
        "alone": lk.nearest_code,
        "in_vq": lambda x, codes: lk.vq_loss(x, codes).indices,
        "in_attention": lambda x, codes: lk.atlas_attention(x, codes, codes, return_nearest=True)[1],
    },
)

SHAPES = {  # R, K, D
    "one_row": (1, 70, cases.WIDE),
    "tails_in_every_loop": (131, 70, cases.WIDE),
    "more_codes_than_a_tile": (20, 600, cases.WIDTH),
    "whole_tiles": (128, 64, 128),
}


@every_dtype_sanitizing("bf16")
@each("shape", SHAPES)
def test_shapes(backend, shape, dtype):
    check(cases.lookup(*shape).to(backend.device, dtype))


def assert_exact(indices, x, codes):
    distances = oracles.squared_distances(x, codes)
    assert (distances.gather(1, indices[:, None])[:, 0] <= distances.amin(1) * (1 + 1e-12)).all()
    first_copy = (codes[:, None] == codes).all(-1).int().argmax(1)
    assert torch.equal(first_copy[indices], indices)


def midpoints(x, codes, dtype):
    """Rounding alone decides between two codes."""
    codes = codes.to(dtype).float()
    return (codes[torch.arange(len(x)) % len(codes)] + codes[torch.arange(len(x)) * 7 % 5]) / 2, codes


def one_step_apart(x, codes, dtype):
    """Copies of one code, each with one element moved to the next representable number."""
    codes = codes[:1].repeat(len(codes), 1).to(dtype)
    codes.diagonal().copy_(codes.diagonal().nextafter(codes.new_tensor(9)))
    return x, codes


def outliers(x, codes, dtype):
    """One huge channel and one huge code, which spoil a shared scale or centre."""
    x[:, 0] += 2000
    codes[:, 0] = 2000
    codes[3] *= -30
    return x, codes


def extreme(dtype, end):
    """A scale at which squares overflow or underflow in `dtype`, and in float32 if it has that range."""
    return torch.finfo(dtype).max / 16 if end == "large" else torch.finfo(dtype).tiny


HARD_DATA = {
    "midpoints": midpoints,
    "one_step_apart": one_step_apart,
    "duplicates": lambda x, codes, _: (x, codes[torch.randint(4, (len(codes),))]),
    "rows_are_codes": lambda x, codes, _: (codes[torch.randint(len(codes), (len(x),))], codes),
    "all_zero": lambda x, codes, _: (x * 0, codes * 0),
    "offset": lambda x, codes, _: (x + 300, codes + 300),
    "two_far_clusters": lambda x, codes, _: (x + 300 * x[:, :1].sign(), codes + 300 * codes[:, :1].sign()),
    "tiny_codes": lambda x, codes, _: (x * 100, codes * 1e-4),
    "outliers": outliers,
    "huge": lambda x, codes, dtype: (x * extreme(dtype, "large"), codes * extreme(dtype, "large")),
    "subnormal": lambda x, codes, dtype: (x * extreme(dtype, "small"), codes * extreme(dtype, "small")),
}


@every_dtype
@every_route
@each("spoil", HARD_DATA)
def test_exact_on_hard_data(backend, spoil, lookup, dtype):
    """With few rows and with many, which a back end may serve in different ways."""
    x, codes = spoil(torch.randn(70, cases.WIDTH), torch.randn(cases.CODES, cases.WIDTH), dtype)
    x, codes = x.to(backend.device, dtype), codes.to(backend.device, dtype)
    for rows in (x[:12],) if backend.interpreted else (x[:2], x):
        assert_exact(lookup(rows, codes), rows, codes)


@every_dtype
@every_route
@each("spoil", HARD_DATA)
def test_exact_on_hard_data_across_tiles(device, spoil, lookup, dtype):
    x, codes = (rows.to(device, dtype) for rows in spoil(torch.randn(300, 150), torch.randn(70, 150), dtype))
    assert_exact(lookup(x, codes), x, codes)


@every_route
def test_float32_codes_are_not_rounded_to_half_rows(backend, lookup):
    x, codes = one_step_apart(torch.randn(12, cases.WIDTH), torch.randn(cases.CODES, cases.WIDTH), torch.float32)
    x, codes = x.to(backend.device, torch.bfloat16), codes.to(backend.device)
    assert_exact(lookup(x, codes), x, codes)


@every_route
def test_a_row_with_nan_or_inf_gets_an_index_in_range_and_spoils_no_other(backend, lookup):
    x, codes = cases.lookup(40).to(backend.device).inputs.values()
    x[0, 3], x[1], x[2, 0], x[3] = math.nan, math.nan, math.inf, -math.inf
    indices = lookup(x, codes)
    assert ((indices >= 0) & (indices < len(codes))).all()
    assert_exact(indices[4:], x[4:], codes)


@every_route
def test_a_code_with_nan_or_inf_never_wins(backend, lookup):
    x, codes = cases.lookup(40).to(backend.device).inputs.values()
    codes[0, 3], codes[1, 0] = math.nan, math.inf
    assert_exact(lookup(x, codes) - 2, x, codes[2:])


@pytest.mark.parametrize("batch", [(), (2, 1, 3)])
def test_any_leading_dimensions(backend, batch):
    check(cases.lookup().but(x=torch.randn(*batch, cases.WIDTH)).to(backend.device))

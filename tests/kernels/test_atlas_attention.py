"""`atlas_attention`. Its lookup is also tested with `nearest_code`."""

import math

import kernel_cases as cases
import pytest
import torch
from kernel_accuracy import check, each, every_dtype, every_dtype_sanitizing

import lasar_kernels as lk

SHAPES = {  # R, K, D, heads
    "streaming_step": (1, 70, cases.WIDE, 3),
    "tails_in_every_loop": (67, 70, cases.WIDE, 2),
    "head_past_256_with_saved_weights": (20, cases.CODES, 300, 1),
    "more_codes_than_a_tile": (5, 600, cases.WIDTH, 1),
    "heads_of_width_two": (5, cases.CODES, cases.WIDTH, 12),
    "whole_tiles": (64, 64, 128, 2),
}


@every_dtype_sanitizing("bf16")
@each("shape", SHAPES)
def test_shapes(backend, shape, dtype):
    *sizes, heads = shape
    check(cases.attention(*sizes, heads=heads, return_nearest=True).to(backend.device, dtype))


@pytest.mark.parametrize("batch", [(), (2, 1, 3)])
def test_any_leading_dimensions(backend, batch):
    case = cases.attention(return_nearest=True).but(query=torch.randn(*batch, cases.WIDTH))
    check(case.to(backend.device))


@pytest.mark.parametrize("scale", [0.0, -0.3, 1])
def test_scale_changes_the_read_and_not_the_lookup(backend, scale):
    check(cases.attention(scale=scale, return_nearest=True).to(backend.device))


@every_dtype
def test_codes_as_both_keys_and_values(backend, dtype):
    case = cases.attention(return_nearest=True).to(backend.device, dtype)
    del case.inputs["values"]

    def shared(function):
        return lambda **inputs: function(**inputs, values=inputs["keys"])

    check(cases.Case(shared(case.function), shared(case.oracle), case.inputs, ("query", "keys"), case.losses))


@every_dtype
@pytest.mark.parametrize("sign", [1, -1])
def test_large_scores_do_not_overflow(backend, sign, dtype):
    """All scores are near ±200, where exp leaves float32's range and bfloat16 resolves only integers."""
    case = cases.attention()
    case.inputs["query"][:, 0], case.inputs["keys"][:, 0] = 256 * sign, 4
    check(case.to(backend.device, dtype), ill_conditioned=True)


@every_dtype
def test_values_far_from_the_origin(backend, dtype):
    case = cases.attention(heads=3)
    check(case.but(values=case.inputs["values"] + 2).to(backend.device, dtype), ill_conditioned=True)


def test_nan_shows_in_its_own_row_and_head(backend):
    case = cases.attention(heads=3, return_nearest=True).to(backend.device)
    case.inputs["query"][2, 0] = math.nan
    output, indices = lk.atlas_attention(**case.inputs)
    expected = torch.zeros_like(output, dtype=torch.bool)
    expected[2, : cases.WIDTH // 3] = True
    assert torch.equal(output.isnan(), expected)
    assert 0 <= indices[2] < cases.CODES


def test_nan_in_a_key_shows_in_every_row(backend):
    case = cases.attention().to(backend.device)
    case.inputs["keys"][5, 0] = math.nan
    assert case()["output"].isnan().all()

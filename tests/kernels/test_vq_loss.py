"""`vq_loss`. Its lookup is tested with `nearest_code`."""

import math
from dataclasses import replace

import kernel_cases as cases
import pytest
import torch
from kernel_accuracy import assert_identical, assert_near, check, each, evaluate, every_dtype, every_dtype_sanitizing

SHAPES = {  # R, K, D
    "tails_in_every_loop": (131, 70, cases.WIDE),
    "more_codes_than_a_tile": (20, 600, cases.WIDTH),
    "many_rows_for_each_code": (600, 3, cases.WIDTH),
    "whole_tiles": (128, 64, 128),
}


@every_dtype_sanitizing("bf16")
@each("shape", SHAPES)
def test_shapes(backend, shape, dtype):
    check(cases.vq(*shape, masked=shape[0] % 2 == 1).to(backend.device, dtype))


def test_each_term_moves_only_what_it_should(backend):
    losses = (("codebook",), ("commitment",), ("usage",), ("codebook", "commitment", "usage", "entropy"))
    results = check(replace(cases.vq().to(backend.device), losses=losses))
    assert not results["d(codebook)/d(x)"].any() and not results["d(commitment)/d(codes)"].any()


@pytest.mark.parametrize("temperature", [0.5, 1000.0])
def test_temperature(backend, temperature):
    """Nearly hard, and so soft that the entropy's gradient is a small difference of large terms."""
    check(cases.vq(20, temperature=temperature).to(backend.device), ill_conditioned=True)


def test_unused_codes_leave_the_entropy_and_its_gradient_finite(backend):
    case = cases.vq()
    case.inputs["codes"][:3] += 15
    results = check(case.to(backend.device), ill_conditioned=True)
    assert not results["usage"][:3].any()


@every_dtype
def test_data_far_from_the_origin(backend, dtype):
    case = cases.vq(20, masked=True)
    offset = 300 if dtype == torch.float32 else 30
    check(case.but(x=case.inputs["x"] + offset, codes=case.inputs["codes"] + offset).to(backend.device, dtype))


def test_small_errors_are_not_lost_to_cancellation(backend):
    case = cases.vq(20)
    x = case.inputs["codes"][torch.arange(20) % 7] + 1e-4 * case.inputs["x"]
    check(replace(case.but(x=x), losses=case.losses[:1]).to(backend.device))


def test_losses_may_be_changed_in_place(device):
    case = cases.vq().to(device)
    case.inputs["x"].requires_grad_()
    results = case()
    expected = results["commitment"].item()
    results["codebook"] += results["entropy"].mul_(0.1)
    results["codebook"].backward()
    assert results["commitment"] == expected


def test_leading_dimensions_with_a_mask(backend):
    check(cases.vq().but(x=torch.randn(2, 5, cases.WIDTH), mask=torch.rand(2, 5) < 0.7).to(backend.device))


def test_everything_masked_gives_zeros(backend):
    results = evaluate(cases.vq(mask=torch.zeros(7, dtype=torch.bool)).to(backend.device))
    assert (results.pop("indices") == -1).all()
    assert not any(value.any() for value in results.values())


@every_dtype
def test_masked_nan_and_inf_reach_nothing(backend, dtype):
    case = cases.vq(masked=True).to(backend.device, dtype)
    x, mask = case.inputs["x"].clone(), case.inputs["mask"]
    x[1], x[4] = math.nan, math.inf
    results = evaluate(case.but(x=x))
    assert_identical(results, evaluate(case))
    assert not results["d(entropy)/d(x)"][~mask].any()
    assert_near(results["usage"].sum(), torch.tensor(1.0), dtype)


@pytest.mark.parametrize("operand", ["x", "codes"])
def test_kept_nan_shows(backend, operand):
    case = cases.vq().to(backend.device)
    case.inputs[operand][2, 5] = math.nan
    results = case()
    assert results["entropy"].isnan() and results["usage"].isnan().all()
    assert operand == "codes" or (results["codebook"].isnan() and results["commitment"].isnan())

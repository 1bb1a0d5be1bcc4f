"""`hard_negative_info_nce`, `grouped_info_nce` and `info_nce`."""

import math

import kernel_cases as cases
import pytest
import torch
from kernel_accuracy import assert_identical, check, each, evaluate, every_dtype, every_dtype_sanitizing

SHAPES = {
    "tails_in_every_loop": lambda: cases.hard_negative(9, 13, cases.WIDE, 37, **cases.learned(0.05)),
    "more_negatives_than_a_tile": lambda: cases.hard_negative(2, 13, cases.WIDTH, 300),
    "a_row_shared_by_many_anchors": lambda: cases.hard_negative(20, 3, cases.WIDTH, 5, temperature=0.5),
    "wider_than_a_tile": lambda: cases.hard_negative(3, 6, 1100, 5, temperature=0.02),
    "grouped_tails": lambda: cases.grouped(35, cases.WIDE, **cases.learned(0.05)),
    "more_columns_than_a_tile": lambda: cases.info_nce(3, 1100, mode="unpaired"),
}
LOSSES = {name: cases.EVERY_OP[name] for name in ("hard_negative", "in_batch", "grouped", "info_nce", "unpaired")}
every_loss = each("make", LOSSES)
with_and_without_in_batch = pytest.mark.parametrize("in_batch", [False, True])


@every_dtype_sanitizing("bf16")
@each("make", SHAPES)
def test_shapes(backend, make, dtype):
    check(make().to(backend.device, dtype))


@every_dtype
@each("make", {name: LOSSES[name] for name in ("in_batch", "grouped", "info_nce")})
def test_more_anchors_than_one_block_of_products(device, make, dtype):
    check(make(1100).to(device, dtype))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@every_loss
def test_reductions(device, make, reduction):
    check(make().but(reduction=reduction).to(device))


@every_loss
def test_a_low_temperature_does_not_overflow(backend, make):
    check(make().but(temperature=0.005).to(backend.device), ill_conditioned=True)


@every_loss
def test_rows_that_nearly_coincide(backend, make):
    """All cosines are near 1, as at the start of training, so gradients are small differences."""
    case = make().but(temperature=0.07)
    check(case.but(**{name: case.inputs[name] + 5 for name in case.data}).to(backend.device), ill_conditioned=True)


@every_loss
def test_zero_and_tiny_rows_follow_normalize(backend, make):
    case = make()
    for name in case.data:
        case.inputs[name][0] = 0
        case.inputs[name][1] *= 1e-14
    check(case.to(backend.device))


@every_loss
def test_float16_rows_whose_squares_overflow(backend, make):
    case = make()
    check(case.but(**{name: case.inputs[name] * 300 for name in case.data}).to(backend.device, torch.float16))


def test_the_loss_scale_reaches_float16_gradients_before_they_underflow(backend):
    case = cases.info_nce(temperature=2.0)
    check(case.but(**{name: case.inputs[name] * 10_000 for name in case.data}).to(backend.device, torch.float16))


@with_and_without_in_batch
def test_the_anchors_may_be_the_bank(backend, in_batch):
    case = cases.hard_negative(9, 9, in_batch=in_batch, temperature=0.3).to(backend.device)
    del case.inputs["bank"]

    def shared(function):
        return lambda **inputs: function(**inputs, bank=inputs["anchors"])

    check(cases.Case(shared(case.function), shared(case.oracle), case.inputs, ("anchors",), case.losses))


def test_in_batch_never_counts_the_anchors_own_positive_row(backend):
    case = cases.hard_negative(n=0, in_batch=True).but(positives=torch.full((7,), 4))
    assert check(case.to(backend.device), floor=1.0)["loss"].abs() < 1e-6


@pytest.mark.parametrize("dtype", [torch.int32, torch.int8])
def test_narrow_index_dtypes(device, dtype):
    case = cases.hard_negative(in_batch=True)
    check(case.but(**{name: case.inputs[name].to(dtype) for name in ("positives", "negatives")}).to(device))


@pytest.mark.parametrize("dtype", [torch.uint64, torch.uint32])
def test_unsigned_indices_as_search_libraries_return_them(dtype):
    case = cases.hard_negative().but(negatives=torch.randint(11, (7, 5)))
    assert_identical(case.but(negatives=case.inputs["negatives"].to(dtype))(), case())


def test_vmap_over_indices_still_checks_them():
    case = cases.hard_negative()
    losses = torch.func.vmap(lambda positives: case.but(positives=positives)()["loss"])
    positives = torch.randint(11, (2, 7))
    torch.testing.assert_close(losses(positives)[1], case.but(positives=positives[1])()["loss"])
    with pytest.raises(ValueError, match="out of range"):
        losses(positives + 11)


def test_groups_are_compared_in_all_64_bits(backend):
    check(cases.grouped(6).but(groups=torch.tensor([0, 2**32, -1, 0, 2**32, -1])).to(backend.device))


@each(
    "make",
    {
        "hard_negative": lambda: cases.hard_negative(in_batch=True, **cases.learned()).but(
            positives=torch.full((7,), -1)
        ),
        "grouped": lambda: cases.grouped(**cases.learned()).but(groups=torch.arange(7)),
    },
)
def test_no_positives_at_all_give_zeros(backend, make):
    assert not any(value.any() for value in evaluate(make().to(backend.device)).values())


@with_and_without_in_batch
def test_nan_in_unused_rows_reaches_nothing(backend, in_batch):
    """Anchor 2 has no positive, only it lists row 5, and nobody lists the rows where −1 might be clamped or wrap."""
    case = cases.hard_negative(in_batch=in_batch, **cases.learned()).to(backend.device)
    anchors, bank, positives, negatives = (case.inputs[k] for k in ("anchors", "bank", "positives", "negatives"))
    for indices in (positives, negatives):
        indices[(indices == 0) | (indices == 5) | (indices == 10)] = 1
    negatives[2, 0] = 5
    clean = evaluate(case)
    anchors[2], bank[0], bank[5], bank[10] = math.nan, math.nan, math.inf, math.nan
    assert_identical(evaluate(case), clean)
    assert not clean["d(loss)/d(bank)"][[0, 5, 10]].any() and not clean["d(loss)/d(anchors)"][2].any()


def test_nan_in_a_negative_shows_in_its_anchor_only(backend):
    case = cases.hard_negative(2, reduction="none")
    case = case.but(positives=torch.tensor([0, 1]), negatives=torch.tensor([[2, 3], [4, -1]])).to(backend.device)
    case.inputs["bank"][3, 7] = math.nan
    assert case()["loss"].isnan().tolist() == [True, False]


@every_loss
def test_nan_in_a_counted_anchor_shows(backend, make):
    case = make().but(reduction="mean").to(backend.device)
    case.inputs[case.data[0]][0, 7] = math.nan
    assert case()["loss"].isnan()


@pytest.mark.parametrize("index", [11, -2, 2**32 + 1])
@pytest.mark.parametrize("name", ["positives", "negatives"])
@with_and_without_in_batch
def test_an_index_out_of_range_is_an_error(name, index, in_batch):
    case = cases.hard_negative(in_batch=in_batch)
    case.inputs[name][0] = index
    with pytest.raises(ValueError, match=f"{name}.*out of range"):
        case()

"""A wrong argument raises an error that names it and says what was expected."""

import math

import kernel_cases as cases
import numpy as np
import pytest
import torch
from kernel_accuracy import assert_identical, assert_near, each, evaluate

import lasar_kernels as lk

every_op = each("make", cases.EVERY_OP)


def operands(case):
    return [(name, value) for name, value in case.inputs.items() if torch.is_tensor(value) and value.ndim]


@every_op
def test_wrong_dtype(make):
    case = make()
    for name, value in operands(case):
        with pytest.raises(TypeError, match=rf"{name} must have a dtype that is (float32|integer|bool).*, got"):
            case.but(**{name: value.long() if value.is_floating_point() else value.float()})()


@every_op
def test_not_a_tensor(make):
    case = make()
    for name, value in operands(case):
        with pytest.raises(TypeError, match=f"{name} must be a tensor, got list"):
            case.but(**{name: value.tolist()})()


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@each("convert", {"sparse": torch.Tensor.to_sparse, "nested": lambda x: torch.nested.as_nested_tensor(list(x))})
def test_not_dense(convert):
    case = cases.lookup()
    with pytest.raises(TypeError, match="x must be a dense tensor"):
        case.but(x=convert(case.inputs["x"]))()


@each("make", {name: cases.EVERY_OP[name] for name in ("pool", "attention", "lookup", "vq", "hard_negative")})
def test_an_input_whose_storage_was_freed(make):
    for position in (0, 1):
        case = make()
        case.inputs[case.data[position]].untyped_storage().resize_(0)
        with pytest.raises(ValueError, match="storage freed"):
            case()


def test_an_axis_that_is_too_long_is_refused_before_any_copy():
    with pytest.raises(ValueError, match=r"fewer than 2\*\*31 rows.*\[2147483648, 4096\]"):
        lk.nearest_code(torch.zeros(1, 1).expand(2**31, 4096), torch.zeros(1, 4096))


@every_op
def test_wrong_shape(make):
    case = make()
    for name, value in operands(case)[1:]:
        for wrong in (value[None], value[1:] if name == "negatives" else value[..., 1:]):
            with pytest.raises(ValueError, match=rf"{name} must have shape \[.*\], got \["):
                case.but(**{name: wrong})()


@every_op
def test_wrong_device(make):
    case = make()
    for name, value in operands(case)[1:]:
        with pytest.raises(ValueError, match=f"{name} must be on device cpu.*got meta"):
            case.but(**{name: value.to("meta")})()


@pytest.mark.parametrize("temperature", [0, -1.0, math.nan, math.inf, 1e-50, 1e50])
@pytest.mark.parametrize("name", ["vq", "hard_negative", "grouped", "info_nce"])
def test_wrong_temperature(name, temperature):
    case = cases.EVERY_OP[name]()
    with pytest.raises(ValueError, match=r"temperature must be (positive|finite) in float32"):
        case.but(temperature=temperature)()
    if name != "vq":
        with pytest.raises(ValueError, match="temperature must be positive and finite"):
            case.but(temperature=torch.tensor(temperature, dtype=torch.float64))()


def test_a_wrong_temperature_on_the_host_is_caught_there():
    rows = torch.zeros(4, 8, device="meta")
    with pytest.raises(ValueError, match="temperature must be positive"):
        lk.info_nce(rows, rows, temperature=torch.tensor(0.0))


LABELS = torch.zeros(5, dtype=torch.int64)
MISTAKES = {
    "decay must be in.*got 0": lambda: cases.pool(decay=0)(),
    "decay must be a number": lambda: cases.pool(decay="0.5")(),
    "decay must be in.*got 1.5": lambda: cases.pool(decay=1.5)(),
    "tokens must have shape": lambda: cases.pool().but(tokens=torch.zeros(2, 3, cases.WIDTH))(),
    "state must be a PoolState": lambda: lk.episodic_pool(**cases.pool().inputs, state=(None, None)),
    "done must have shape": lambda: lk.PoolState.empty(2, 1, 1).reset(torch.tensor([True])),
    "heads must divide the width 24": lambda: cases.attention(heads=5)(),
    "heads must be an integer": lambda: cases.attention(heads=2.0)(),
    "scale must be finite.*nan": lambda: cases.attention(scale=math.nan)(),
    "scale must be finite in float32": lambda: cases.attention(scale=1e300)(),
    "keys must hold at least one row": lambda: cases.attention(K=0)(),
    "codes must hold at least one row": lambda: cases.lookup(K=0)(),
    "temperature must have shape": lambda: cases.grouped(temperature=torch.ones(2))(),
    "reduction must be": lambda: cases.grouped(reduction="max")(),
    "negative_mode must be": lambda: cases.info_nce(mode="both")(),
    "regions must have shape": lambda: lk.sample_hard_negatives(LABELS, LABELS, LABELS, LABELS[1:]),
    "answers must have a dtype": lambda: lk.sample_hard_negatives(LABELS, LABELS.float(), LABELS, LABELS),
    "counts must be three": lambda: lk.sample_hard_negatives(*[LABELS] * 4, counts=(8, 8)),
    "counts must be three integers": lambda: lk.sample_hard_negatives(*[LABELS] * 4, counts=8),
    "index must select over the batch": lambda: lk.PoolState.empty(3, 2, 4)[:, 0],
    "dim must be": lambda: lk.nn.AttentionPool(0),
    "decay must be": lambda: lk.nn.AttentionPool(8, decay=2),
    "tokens must have the module's dtype": lambda: lk.nn.AttentionPool(8)(torch.zeros(1, 1, 1, 8).bfloat16()),
    "query must have the module's dtype": lambda: lk.nn.Atlas(8)(torch.zeros(8).bfloat16()),
    "heads must divide": lambda: lk.nn.AttentionPool(10, 3),
    "num_codes must be": lambda: lk.nn.VectorQuantizer(8, 0),
    "query must have shape": lambda: lk.nn.Atlas(8)(torch.zeros(2, 7)),
    "x must have shape": lambda: lk.nn.VectorQuantizer(8, 4)(torch.zeros(2, 7)),
    "mask must have shape": lambda: lk.nn.Atlas(8).vq_loss(torch.zeros(2, 8), torch.tensor([True])),
    "model must be a Module": lambda: lk.patch("google/siglip-base-patch16-224"),
    "tensor must be a Tensor": lambda: lk.backend_for("cpu"),
    "each of counts must be": lambda: lk.sample_hard_negatives(*[LABELS] * 4, counts=(8, -1, 8)),
    "generator must be a Generator": lambda: lk.sample_hard_negatives(*[LABELS] * 4, generator=0),
    "in one dimension": lambda: lk.PoolState.empty(2, 2, 4)[torch.ones(2, 2, dtype=torch.bool)],
    "keeps its own dtype": lambda: lk.PoolState.empty(2, 2, 4).to(torch.float32),
    "attention must be a Multihead": lambda: lk.nn.AttentionPool.from_multihead_attention(None, torch.zeros(8)),
    "commitment_weight must be finite": lambda: lk.nn.VectorQuantizer(8, 4, commitment_weight=math.nan),
    "commitment_weight must not be negative": lambda: lk.nn.VectorQuantizer(8, 4, commitment_weight=-1),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_other_mistakes(message):
    with pytest.raises((IndexError, TypeError, ValueError), match=message):
        MISTAKES[message]()


NUMPY_OPTIONS = {
    "pool": (cases.pool, {"decay": np.float32(0.5)}),
    "attention": (cases.attention, {"heads": np.int64(3), "scale": np.float32(0.25)}),
    "vq": (cases.vq, {"temperature": np.float32(2)}),
    "grouped": (cases.grouped, {"temperature": np.float32(0.5)}),
}


@pytest.mark.parametrize(("make", "options"), NUMPY_OPTIONS.values(), ids=NUMPY_OPTIONS)
def test_numpy_scalars_are_no_mistake(fast_backend, make, options):
    case = make().to(fast_backend.device)
    assert_identical(case.but(**options)(), case.but(**{name: value.item() for name, value in options.items()})())


def test_a_temperature_of_one_element_is_no_mistake():
    case = cases.info_nce(**cases.learned())
    expected = evaluate(case)
    for name, value in evaluate(case.but(temperature=case.inputs["temperature"][None])).items():
        assert_near(value.view(expected[name].shape), expected[name])

"""A wrong argument raises an error that names it and says what was expected."""

import math

import kernel_cases as cases
import pytest
import torch
from kernel_accuracy import each

import lasar_kernels as lk

every_op = each("make", cases.EVERY_OP)


def operands(case):
    return [(name, value) for name, value in case.inputs.items() if torch.is_tensor(value) and value.ndim]


@every_op
def test_wrong_dtype(make):
    case = make()
    for name, value in operands(case):
        with pytest.raises(TypeError, match=rf"{name} must have a dtype that is (floating-point|integer|bool), got"):
            case.but(**{name: value.long() if value.is_floating_point() else value.float()})()


@every_op
def test_not_a_tensor(make):
    case = make()
    for name, value in operands(case):
        with pytest.raises(TypeError, match=f"{name} must be a tensor, got list"):
            case.but(**{name: value.tolist()})()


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


@pytest.mark.parametrize("temperature", [0, -1.0, math.nan, math.inf])
@pytest.mark.parametrize("name", ["vq", "hard_negative", "grouped", "info_nce"])
def test_wrong_temperature(name, temperature):
    case = cases.EVERY_OP[name]()
    with pytest.raises(ValueError, match="temperature must be positive and finite"):
        case.but(temperature=temperature)()
    if name != "vq":
        with pytest.raises(RuntimeError, match="temperature must be positive and finite"):
            case.but(temperature=torch.tensor(float(temperature)))()


LABELS = torch.zeros(5, dtype=torch.int64)
MISTAKES = {
    "decay must be positive": lambda: cases.pool(decay=0)(),
    "decay must be in": lambda: cases.pool(decay=1.5)(),
    "tokens must have shape": lambda: cases.pool().but(tokens=torch.zeros(2, 3, cases.WIDTH))(),
    "state must be a PoolState": lambda: lk.episodic_pool(**cases.pool().inputs, state=(None, None)),
    "done must have shape": lambda: lk.PoolState.empty(2, 1, 1).reset(torch.tensor([True])),
    "heads must be a positive integer that divides": lambda: cases.attention(heads=5)(),
    "scale must be a finite number": lambda: cases.attention(scale=math.nan)(),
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
    "heads must be": lambda: lk.nn.AttentionPool(10, 3),
    "num_codes must be": lambda: lk.nn.VectorQuantizer(8, 0),
    "query must have shape": lambda: lk.nn.Atlas(8)(torch.zeros(2, 7)),
    "x must have shape": lambda: lk.nn.VectorQuantizer(8, 4)(torch.zeros(2, 7)),
    "mask must have shape": lambda: lk.nn.Atlas(8).vq_loss(torch.zeros(2, 8), torch.tensor([True])),
    "model must be a torch": lambda: lk.patch("google/siglip-base-patch16-224"),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_other_mistakes(message):
    with pytest.raises((IndexError, TypeError, ValueError), match=message):
        MISTAKES[message]()

"""The drop-in replacements, against the real libraries."""

import inspect

import kernel_cases as cases
import pytest
import torch
from kernel_accuracy import assert_near, check, upstream

import lasar_kernels as lk


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("mode", [None, "unpaired", "paired"])
def test_info_nce_function_and_module(mode, reduction):
    peer = pytest.importorskip("info_nce")
    case = cases.info_nce(mode=mode, reduction=reduction, temperature=0.2)

    def through(module):
        return lambda temperature, reduction, negative_mode="unpaired", **tensors: {
            "loss": module(temperature, reduction, negative_mode)(*tensors.values())
        }

    for ours, theirs in (
        (case.function, lambda **inputs: {"loss": peer.info_nce(**inputs)}),
        (through(lk.nn.InfoNCE), through(peer.InfoNCE)),
    ):
        check(cases.Case(ours, theirs, case.inputs, case.data, case.losses))


def test_info_nce_has_the_same_arguments_and_defaults():
    peer = pytest.importorskip("info_nce")

    def arguments(function):
        return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]

    assert arguments(lk.info_nce) == arguments(peer.info_nce)
    assert arguments(lk.nn.InfoNCE) == arguments(peer.InfoNCE)
    assert arguments(lk.nn.InfoNCE.forward) == arguments(peer.InfoNCE.forward)


def test_info_nce_module_learns_its_temperature():
    module = lk.nn.InfoNCE(torch.nn.Parameter(torch.tensor(0.1)))
    module(**cases.info_nce().inputs).backward()
    (temperature,) = module.parameters()
    assert temperature.grad != 0


def test_grouped_info_nce_is_the_supervised_contrastive_loss():
    peer = pytest.importorskip("pytorch_metric_learning.losses").SupConLoss(temperature=0.07)
    case = cases.grouped(20)
    check(cases.Case(case.function, lambda **i: {"loss": peer(*i.values())}, case.inputs, case.data, case.losses))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("masked", [False, True])
def test_vector_quantizer(masked, training):
    options = {"learnable_codebook": True, "ema_update": False, "rotation_trick": False, "commitment_weight": 0.25}
    theirs = pytest.importorskip("vector_quantize_pytorch").VectorQuantize(cases.WIDTH, cases.CODES, **options)
    ours = lk.nn.VectorQuantizer(cases.WIDTH, cases.CODES, commitment_weight=0.25)
    with torch.no_grad():
        theirs.codebook = torch.randn(cases.CODES, cases.WIDTH)
    ours.set_codes(theirs.codebook)
    x = torch.randn(2, 30, cases.WIDTH, requires_grad=True)
    mask = torch.rand(2, 30) < 0.7 if masked else None

    results = []
    for module in (ours, theirs):
        quantized, indices, loss = module.train(training)(x, mask=mask)
        total = (quantized * upstream(quantized, 0)).mean() + loss
        grads = torch.autograd.grad(total, [x, *module.parameters()]) if training else ()
        results.append([quantized, indices, loss, *(grad.flatten() for grad in grads)])
    for actual, expected in zip(*results, strict=True):
        assert actual.dtype == expected.dtype
        assert_near(actual, expected)

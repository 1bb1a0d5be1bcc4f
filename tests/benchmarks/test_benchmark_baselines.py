"""Every baseline must compute what our kernels compute, or its time means nothing."""

import dataclasses

import pytest
import torch

from benchmarks.cases import all_cases
from benchmarks.contenders import contenders, disagreement

SMALL = {"B": 2, "T": 3, "N": 5, "D": 16, "H": 2, "R": 19, "K": 7, "A": 24, "M": 40, "n": 4}
CASES = {
    (case.op, case.backward): dataclasses.replace(case, shape={axis: SMALL[axis] for axis in case.shape})
    for case in all_cases(on_gpu=False)
    if case.tier in ("contract", "modules") and case.dtype == "fp32"
}


@pytest.mark.parametrize("case", CASES.values(), ids=lambda case: case.id)
def test_baselines_agree_with_ours(case):
    problem = case.build(torch.device("cpu"))
    problem = dataclasses.replace(problem, eager=problem.eager + problem.compiled)  # Compiling them would take minutes.
    ours, *others = contenders(problem, ["eager", "peer"], most_compiled=0, dynamic=False)
    expected = ours.build()()
    assert any(name.startswith("gradient") for name in expected) == case.backward
    assert others
    for name, _, build in others:
        assert disagreement(problem, expected, build()(), 1e-4) is None, name

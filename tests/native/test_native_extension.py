"""The choice of instruction set, and the conversions written by hand."""

import os
import subprocess
import sys

import pytest
import torch

from lasar_kernels.contrastive import native
from lasar_kernels.extension import instruction_set, instruction_sets, use_instruction_set


def test_forcing_an_instruction_set_ends_with_its_block():
    before = instruction_set()
    with pytest.raises(ZeroDivisionError), use_instruction_set("portable"):
        assert instruction_set() == "portable"
        raise ZeroDivisionError
    assert instruction_set() == before


def test_an_unknown_instruction_set_is_refused_with_the_choices():
    with pytest.raises(ValueError, match=r"portable.*got 'sse9'"), use_instruction_set("sse9"):
        pass


def test_the_environment_chooses():
    script = "from lasar_kernels.extension import instruction_set; print(instruction_set())"
    environment = os.environ | {"LASAR_ISA": "portable"}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).strip() == "portable"


@pytest.mark.parametrize("name", instruction_sets())
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_half_value_converts_as_in_torch(name, dtype):
    halves = torch.arange(-(2**15), 2**15).short().view(dtype)[None]
    if dtype == torch.bfloat16:  # The CPU's own conversion flushes subnormals.
        halves = halves[~(halves.abs() < torch.finfo(dtype).tiny)][None]
    exact = halves.float()
    ties = exact[:, :-1] / 2 + exact[:, 1:] / 2
    floats = torch.cat([exact, ties, ties.nextafter(exact[:, 1:]), torch.tensor([[65519.9, 65520.0, 3.4e38]])], 1)
    floats = floats[:, floats[0].isfinite()]
    widened, rounded = torch.empty_like(exact), torch.empty_like(floats, dtype=dtype)
    with use_instruction_set(name):
        native.matmul(torch.ones(1, 1), halves, widened, False)
        native.project_rows(floats, torch.zeros_like(rounded), torch.ones(1), rounded)
    torch.testing.assert_close(widened, exact, rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(rounded, floats.to(dtype), rtol=0, atol=0)

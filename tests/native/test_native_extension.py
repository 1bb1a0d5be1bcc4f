"""The choice of instruction set, the conversions written by hand, and life beside torch's threads."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import lasar_kernels as lk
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


def test_the_environment_chooses_and_a_forked_worker_does_not_hang():
    script = """
import torch, lasar_kernels as lk
from lasar_kernels.extension import instruction_set
torch.set_num_threads(2)
x, codes = torch.randn(500, 64), torch.randn(64, 64)
expected = lk.nearest_code(x, codes)
loader = torch.utils.data.DataLoader(
    [x], batch_size=None, num_workers=1, timeout=60, multiprocessing_context="fork",
    collate_fn=lambda rows: lk.nearest_code(rows, codes),
)
print(instruction_set(), torch.equal(next(iter(loader)), expected))
"""
    environment = os.environ | {"LASAR_ISA": "portable"}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert result.stdout.split() == ["portable", "True"], result.stderr


def test_python_threads_may_call_at_once():
    torch.manual_seed(0)
    codes, batches = torch.randn(100, 96), torch.randn(16, 300, 96)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: lk.atlas_attention(x, codes, codes), batches))
    torch.testing.assert_close(torch.stack(results), lk.atlas_attention(batches, codes, codes))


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

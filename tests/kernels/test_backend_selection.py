"""Choosing a back end, and what importing and calling the package does to a process."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import kernel_cases as cases
import pytest
import torch
from kernel_accuracy import assert_identical, evaluate

import lasar_kernels as lk


def test_defaults(device):
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        assert lk.backend_for(torch.empty(1, device=device, dtype=dtype)) == {"cpu": "native", "cuda": "triton"}[device]
    assert lk.backend_for(torch.empty(1, device=device, dtype=torch.float64)) == "reference"
    assert lk.backend_for(torch.empty(1, device="meta")) == "reference"


def test_forcing_nests_survives_errors_and_stays_in_its_thread():
    x = torch.empty(1)
    with lk.use_backend("reference"), ThreadPoolExecutor(1) as other_thread:
        with pytest.raises(KeyError), lk.use_backend("native"):
            raise KeyError
        assert lk.backend_for(x) == "reference"
        assert other_thread.submit(lk.backend_for, x).result() == "native"
    assert lk.backend_for(x) == "native"


def test_forcing_what_cannot_run_is_an_error():
    with pytest.raises(ValueError, match="name must be one of"), lk.use_backend("cuda"):
        pass
    with pytest.raises(ValueError, match=r"'native'.*cannot run torch\.float64"), lk.use_backend("native"):
        cases.lookup().to("cpu", torch.float64)()


def run_python(code):
    """In a fresh process, which imports the same copy of the package."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    root = Path(lk.__file__).parents[1]
    done = subprocess.run([sys.executable, "-c", code], env=environment, cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_cpu_calls_need_only_torch_and_load_nothing_heavy():
    run_python("""
import sys
sys.modules["numpy"] = None
import torch, lasar_kernels as lk
x, labels = torch.randn(1, 5, 3, 8, requires_grad=True), torch.zeros(4, 5, dtype=torch.int64)
pool, atlas = lk.nn.AttentionPool(8), lk.nn.Atlas(8)
loss = atlas.vq_loss(x).entropy + lk.nn.VectorQuantizer(8, 4)(x)[2]
rows = atlas(pool(x)[0])[0]
loss += lk.grouped_info_nce(rows, labels[0]) + lk.info_nce(rows, rows)
(loss + lk.hard_negative_info_nce(rows, rows, *lk.sample_hard_negatives(*labels), in_batch=True)).backward()
with torch.inference_mode():
    atlas(pool(x)[0], return_nearest=True)
loaded = {"lasar", "transformers", "timm", "triton", "torch._dynamo"} & set(sys.modules)
assert not loaded, loaded
""")


def test_a_missing_extension_is_never_silent():
    run_python("""
import sys, warnings, torch
sys.modules["_lasar_native"] = None
import lasar_kernels as lk
with warnings.catch_warnings(record=True) as caught:
    assert lk.nearest_code(torch.eye(3), torch.eye(3)).tolist() == [0, 1, 2]
assert "pip install" in str(caught[0].message)
try:
    with lk.use_backend("native"):
        lk.nearest_code(torch.eye(3), torch.eye(3))
except ImportError as error:
    assert "pip install" in str(error)
else:
    raise AssertionError("a forced back end fell back")
""")


def threaded_cases():
    return [cases.pool(2, 8, 50, cases.WIDE), cases.vq(2000, 70, cases.WIDE), cases.hard_negative(300, in_batch=True)]


@pytest.fixture
def two_threads():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(threads)


def test_native_calls_in_a_forked_data_loader_worker(two_threads):
    """The parent has used its OpenMP threads, which do not survive the fork."""
    calls = threaded_cases()
    expected = [call() for call in calls]
    options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 60}
    loader = torch.utils.data.DataLoader(calls, batch_size=None, collate_fn=lambda call: call(), **options)
    torch.testing.assert_close(list(loader), expected)


def test_native_calls_from_several_python_threads(two_threads):
    calls = threaded_cases() * 3
    with ThreadPoolExecutor(3) as threads:
        for actual, call in zip(list(threads.map(evaluate, calls)), calls, strict=True):
            assert_identical(actual, threads.submit(evaluate, call).result())

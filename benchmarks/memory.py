"""Peak memory beyond a call's outputs and gradients."""

import ctypes
import platform
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from benchmarks.contenders import Call

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


def keep_freed_pages() -> None:
    """Make glibc reuse freed memory. Otherwise page faults on fresh tensors cost more than the kernels do."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, -1)


def extra_bytes(call: Call, device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        outputs = call()
        peak = torch.cuda.max_memory_allocated() - before
    else:
        import memray  # It hooks malloc, so it also sees what C++ allocates behind PyTorch's back.

        with tempfile.TemporaryDirectory() as folder:
            trace = Path(folder, "trace")
            # Kernels keep scratch for each thread between calls. A new thread, with new OpenMP workers, has none yet.
            with memray.Tracker(trace), ThreadPoolExecutor(1) as thread:
                outputs = thread.submit(call).result()
            with memray.FileReader(trace) as reader:
                peak = reader.metadata.peak_memory
    return max(peak - sum(output.nbytes for output in outputs.values()), 0)

"""The device's measured ceilings, and how near to them a kernel comes."""

import functools
import importlib.metadata
import os
import platform
from collections.abc import Callable
from typing import Any

import cpuinfo
import torch
import torch.nn.functional as F

from benchmarks.timing import sample_ms

UNITS = ("fp32", "tf32", "bf16", "int8")


def describe(device: torch.device) -> dict[str, Any]:
    """The hardware and versions. Nothing here identifies the machine itself."""
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    if device.type == "cuda":
        versions |= {"triton": importlib.metadata.version("triton"), "cuda": str(torch.version.cuda)}
        return {"device": "cuda", "name": torch.cuda.get_device_name(), "versions": versions}
    isa = os.environ.get("LASAR_ISA") or torch.backends.cpu.get_cpu_capability()
    name = f"{cpuinfo.get_cpu_info()['brand_raw']}, {torch.get_num_threads()} threads, {isa.upper()}"
    return {"device": "cpu", "name": name, "versions": versions}


def measure_ceilings(device: torch.device) -> dict[str, float]:
    """The best rates that PyTorch reaches: "memory" in GB/s, and a large product on each unit in GFLOP/s."""

    def rate(amount: float, *calls: Callable[[], object]) -> float:
        return amount / min(sample_ms(call, device, 2) for call in calls for _ in range(6)) / 1e6

    on_cuda = device.type == "cuda"
    data = torch.rand(2**28 if on_cuda else 2**26, device=device)
    copy = torch.empty_like(data)
    ceilings = {"memory": max(rate(2 * data.nbytes, lambda: copy.copy_(data)), rate(data.nbytes, data.sum))}

    size = 8192 if on_cuda else 1536
    matrix, flops = torch.randn(size, size, device=device), 2 * size**3
    products = [functools.partial(F.linear, matrix, matrix)]
    if not on_cuda and torch.backends.mkldnn.is_available():
        # On some processors oneDNN's product is twice as fast as the BLAS that `torch.mm` calls.
        products.append(functools.partial(F.linear, matrix.to_mkldnn(), matrix.to_mkldnn()))
    ceilings["fp32"] = rate(flops, *products)
    if on_cuda:
        torch.set_float32_matmul_precision("high")
        ceilings["tf32"] = rate(flops, *products)
        torch.set_float32_matmul_precision("highest")
    if on_cuda or torch.ops.mkldnn._is_mkldnn_bf16_supported():
        half, small = matrix.bfloat16(), (16 * matrix).to(torch.int8)
        ceilings["bf16"] = rate(flops, lambda: F.linear(half, half))
        ceilings["int8"] = rate(flops, lambda: torch._int_mm(small, small.T))
    return ceilings


def share_of_roofline(case: dict[str, Any], ms: float, ceilings: dict[str, float]) -> tuple[float, str] | None:
    """The least possible time over `ms`, and the unit that sets it. None if the call outruns every ceiling.

    Products are held to the unit of their dtype, or to the fastest unit if they may be screened in low precision. A
    ceiling that the kernel exceeds is no ceiling, so the next faster unit takes its place.
    """
    floors = {unit: case["flops"] / ceilings[unit] / 1e6 for unit in UNITS if unit in ceilings}
    native = floors.get(case["dtype"], floors["fp32"])
    possible = [unit for unit, floor in floors.items() if floor <= min(ms, native)]
    memory = case["bytes"] / ceilings["memory"] / 1e6
    if not possible or memory > ms:
        return None
    unit = (min if case["screened"] else max)(possible, key=floors.__getitem__)
    return (memory / ms, "memory") if memory > floors[unit] else (floors[unit] / ms, unit)

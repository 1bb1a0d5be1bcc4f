"""Compile, with no GPU, every Triton launch that the public functions make at the benchmark shapes.

    python tests/kernels/compile_ahead.py ARCH DTYPE [WORKLOAD ...]

prints one JSON object a launch. It needs a process of its own, because Triton decides at import whether to interpret.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

import lasar_kernels as lk

# Multiprocessors, and the shared memory that a program may use: A100, RTX 3090, Jetson AGX Orin, RTX 4090, H100.
GPUS = {80: (108, 163 * 1024), 86: (82, 99 * 1024), 87: (16, 163 * 1024), 89: (128, 99 * 1024), 90: (132, 227 * 1024)}


def leaf(*shape, dtype=torch.float32):
    """No kernel runs, so the values do not matter, and untouched pages cost nothing."""
    return torch.empty(shape, dtype=dtype, requires_grad=True)


def backward(output, *inputs):
    torch.autograd.grad(output, inputs, torch.empty_like(output))


def pooling(dtype):
    tokens, queries = leaf(2, 64, 196, 1152, dtype=dtype), leaf(8, 1152)
    backward(lk.episodic_pool(tokens, queries)[0], tokens, queries)
    with torch.no_grad():
        lk.episodic_pool(tokens[:1, :1], queries.to(dtype), state=lk.PoolState.empty(1, 8, 1152))


def masked(dtype):
    """Not a benchmark shape, but the branches that those leave out: masks, odd widths and two groups of heads."""
    tokens, queries, codes = leaf(2, 3, 5, 100, dtype=dtype), leaf(12, 100), leaf(40, 100, dtype=dtype)
    mask = torch.ones(2, 3, 5, dtype=torch.bool)
    backward(lk.episodic_pool(tokens, queries, mask=mask)[0], tokens, queries)
    backward(lk.vq_loss(tokens, codes, mask=mask).entropy, tokens, codes)


def wide_pooling(dtype):
    tokens, queries = leaf(1, 8, 196, 4096, dtype=dtype), leaf(8, 4096)
    backward(lk.episodic_pool(tokens, queries)[0], tokens, queries)


def lookup(dtype):
    lk.nearest_code(leaf(12544, 1152, dtype=dtype), leaf(512, 1152, dtype=dtype))


def vq(dtype):
    x, codes = leaf(12544, 1152, dtype=dtype), leaf(512, 1152)
    loss = lk.vq_loss(x, codes)
    backward(loss.codebook + loss.commitment - loss.entropy, x, codes)


def attention(dtype):
    inputs = [leaf(rows, 1152, dtype=dtype) for rows in (4096, 512, 512)]
    backward(lk.atlas_attention(*inputs, return_nearest=True)[0], *inputs)
    backward(lk.atlas_attention(*inputs, heads=8), *inputs)
    with torch.no_grad():
        lk.atlas_attention(inputs[0][:1], *inputs[1:], heads=8)


def contrastive(dtype):
    anchors, bank = leaf(512, 3584, dtype=dtype), leaf(4096, 3584, dtype=dtype)
    indices = torch.zeros(512, 33, dtype=torch.int64)
    backward(lk.hard_negative_info_nce(anchors, bank, indices[:, 0], indices[:, 1:]), anchors, bank)
    features = leaf(2048, 1152, dtype=dtype)
    backward(lk.grouped_info_nce(features, torch.zeros(2048, dtype=torch.int64)), features)


def projection(dtype):
    from lasar_kernels.nn.linear import project

    with torch.no_grad():
        project(leaf(1, 1152, dtype=dtype), leaf(1152, 1152, dtype=dtype), leaf(1152, dtype=dtype))


WORKLOADS = {
    work.__name__: work for work in (projection, pooling, wide_pooling, masked, lookup, vq, attention, contrastive)
}


def compile_instead_of_launching(arch):
    """Returns the dictionary that collects the compiled kernels."""
    multiprocessors, shared = GPUS[arch]
    properties = {"multiprocessor_count": multiprocessors, "max_shared_mem": shared}
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: GPUTarget("cuda", arch, 32),
            utils=SimpleNamespace(get_device_properties=lambda _: properties),
        )
    )
    compiled, launch = {}, triton.JITFunction.run

    def compile_only(self, *args, warmup, **kwargs):
        kernel = launch(self, *args, warmup=True, **kwargs)
        compiled[kernel.hash] = (f"{self.fn.__module__}.{self.fn.__name__}", kernel)

    from lasar_kernels.triton_common import matmul

    triton.JITFunction.run = compile_only
    matmul._cublas = lambda *_: None
    lk.backends._able_backends = lambda *_: ("triton",)
    return compiled


def describe(name, kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    ptx = kernel.asm["ptx"]
    return {
        "kernel": name,
        "shared": kernel.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "multiplies": "tt.dot" in kernel.asm["ttir"],
        "tensor_cores": "mma.sync" in ptx or "wgmma" in ptx,
        "atomics": re.search(r"\b(atom|red)\.global", ptx) is not None,
    }


if __name__ == "__main__":
    kernels = compile_instead_of_launching(int(sys.argv[1]))
    for workload in sys.argv[3:] or WORKLOADS:
        WORKLOADS[workload](getattr(torch, sys.argv[2]))
    for entry in kernels.values():
        print(json.dumps(describe(*entry)))

"""Every Triton launch compiles for each supported GPU, fits it, and uses it well. None of this needs a GPU."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from compile_ahead import GPUS

import lasar_kernels

PACKAGE = Path(lasar_kernels.__file__).parent


def launched_kernels():
    """Every kernel in the source, which by convention is named `*_kernel`."""
    for path in PACKAGE.rglob("*.py"):
        module = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
        yield from (
            f"{module}.{name}"
            for name in re.findall(r"^@triton.jit.*\ndef (\w+_kernel)\(", path.read_text(), re.MULTILINE)
        )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("arch", GPUS)
def test_every_launch_compiles_ahead_of_time(arch, dtype):
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": str(PACKAGE.parent)}
    command = [sys.executable, Path(__file__).with_name("compile_ahead.py"), str(arch), dtype]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    launches = [json.loads(line) for line in result.stdout.splitlines()]

    unreached = set(launched_kernels()) - {launch["kernel"] for launch in launches}
    # Fused attention serves half precision only, and cuBLAS does all of bfloat16's plain products.
    unused = {"float32": ".narrow_heads.", "bfloat16": ".matmul.", "float16": "nothing"}[dtype]
    assert not [kernel for kernel in unreached if unused not in kernel]
    assert not [launch for launch in launches if launch["shared"] > GPUS[arch][1]]
    assert not [launch for launch in launches if launch["spilled"]]
    assert not [launch for launch in launches if launch["multiplies"] and not launch["tensor_cores"]]
    assert not [launch for launch in launches if launch["atomics"]]

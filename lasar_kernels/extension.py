"""The compiled CPU kernels, and the choice among the instruction sets that they are built for.

The best set that the CPU runs is used, unless the environment variable `LASAR_ISA` names another. The extension is
imported after torch, so that both use torch's OpenMP threads.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

# isort: split
import _lasar_native


def instruction_sets() -> tuple[str, ...]:
    """Those of "avx512_bf16", "avx512", "avx2" and "portable" that this CPU runs, the best first."""
    return _lasar_native.instruction_sets()


def instruction_set() -> str:
    """The one in use."""
    return _lasar_native.instruction_set()


@contextmanager
def use_instruction_set(name: str) -> Iterator[None]:
    """Force one instruction set, in every thread of the process."""
    previous = instruction_set()
    _select(name, "name")
    try:
        yield
    finally:
        _select(previous, "name")


def launch(kernel: str, *arguments: object) -> None:
    """Run a kernel of csrc/kernels.h, on as many threads as torch would use."""
    getattr(_lasar_native, kernel)(*arguments, torch.get_num_threads())


def _select(name: str, source: str) -> None:
    if name not in instruction_sets():
        raise ValueError(f"{source} must be an instruction set that this CPU runs, {instruction_sets()}, got {name!r}")
    _lasar_native.select_instruction_set(instruction_sets().index(name))


_select(os.environ.get("LASAR_ISA") or instruction_set(), "LASAR_ISA")

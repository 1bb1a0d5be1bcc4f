"""What a launch needs to know about the GPU."""

import functools
from typing import NamedTuple

import torch
import triton

INTERPRETED = bool(triton.knobs.runtime.interpret)


class Gpu(NamedTuple):
    capability: int  # 90 for sm_90
    multiprocessors: int
    shared_memory: int  # bytes that one program may use

    @property
    def is_hopper(self) -> bool:
        return self.capability == 90


def current_gpu() -> Gpu:
    # The interpreter runs programs one by one, so it pretends to be small: tests then reach every schedule quickly.
    return Gpu(80, 2, 99 * 1024) if INTERPRETED else _describe(triton.runtime.driver.active.get_current_device())


@functools.cache
def _describe(index: int) -> Gpu:
    driver = triton.runtime.driver.active
    properties = driver.utils.get_device_properties(index)
    return Gpu(driver.get_current_target().arch, properties["multiprocessor_count"], properties["max_shared_mem"])


def tf32_allowed() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def cdiv(size: int, block: int) -> int:
    """`triton.cdiv` costs microseconds on the host."""
    return -(-size // block)


def block_for(size: int, largest: int, smallest: int = 16) -> int:
    """The power of two that covers `size`, within limits."""
    return max(smallest, min(largest, 1 << (size - 1).bit_length()))


def alignment(*sizes: int) -> int:
    """8 if every size is a multiple of it, else 1.

    Triton recompiles when an integer argument's divisibility changes. Kernels that must not do so for a new length
    take strides in these units, unspecialised, and multiply them back: their loads stay 16 bytes wide.
    """
    return 1 if any(size % 8 for size in sizes) else 8

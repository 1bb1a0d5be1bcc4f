"""Pooling on the CPU: csrc/pool_forward.cpp and pool_backward.cpp. An unwanted output needs no flag there."""

from typing import Any

from lasar_kernels.extension import launch


def pool_forward(*arguments: Any) -> None:
    *inputs, _save, out = arguments
    launch("pool_forward", *inputs, *out)


def pool_backward(*arguments: Any) -> None:
    *inputs, _want_tokens, _want_state, out = arguments
    launch("pool_backward", *inputs, *out)

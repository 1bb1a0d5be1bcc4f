"""The atlas ops on the CPU: csrc/lookup.cpp, attention.cpp and vq.cpp. An unwanted output needs no flag there."""

from typing import Any

from lasar_kernels.extension import launch


def lookup(*arguments: Any) -> None:
    *inputs, out = arguments
    launch("lookup", *inputs, *out)


def attention_forward(*arguments: Any) -> None:
    *inputs, _want_nearest, _save, out = arguments
    launch("attention_forward", *inputs, *out)


def attention_backward(*arguments: Any) -> None:
    # A block holds whole rows of scores, so it needs neither the output nor the log-partition.
    query, keys, values, _output, log_partition, weights, grad_output, scale, _want_query, _want_atlas, out = arguments
    heads = log_partition.shape[1]
    launch("attention_backward", query, keys, values, weights, grad_output, heads, scale, *out)


def vq_forward(*arguments: Any) -> None:
    *inputs, _save, out = arguments
    launch("vq_forward", *inputs, out.indices, out.errors, out.assignments, out.probabilities, out.residuals)


def vq_backward(*arguments: Any) -> None:
    *inputs, _want_x, _want_codes, out = arguments
    launch("vq_backward", *inputs, *out)

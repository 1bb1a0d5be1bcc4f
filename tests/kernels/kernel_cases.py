"""Calls of the public functions, each with its oracle and seeded inputs.

A GPU compiles kernels for each width, so tests keep to `WIDTH`, `WIDE` and a few others that have a reason.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import kernel_oracles as oracles
import torch

import lasar_kernels as lk

WIDTH = 24  # One and a half AVX-512 vectors.
WIDE = 150  # More than one tile, and a multiple of no vector length.
CODES = 19


@dataclass(frozen=True)
class Case:
    """`function(**inputs)` and `oracle(**inputs)` return the same dict of tensors."""

    function: Callable
    oracle: Callable
    inputs: dict
    data: tuple[str, ...]  # The floating-point operands that take the dtype under test, activations first.
    losses: tuple[tuple[str, ...], ...]  # Sets of outputs to differentiate apart, lest a large one hide a small one.

    def but(self, **inputs):
        return replace(self, inputs={**self.inputs, **inputs})

    def to(self, device, dtype=torch.float32, parameter_dtype=None):
        """The first operand takes `dtype`, and the others `parameter_dtype` if it is given."""
        dtypes = dict.fromkeys(self.data, parameter_dtype or dtype) | {self.data[0]: dtype}
        tensors = {name: value for name, value in self.inputs.items() if torch.is_tensor(value)}
        return self.but(**{name: value.to(device, dtypes.get(name)) for name, value in tensors.items()})

    def __call__(self):
        return self.function(**self.inputs)


def _pool(tokens, queries, mean=None, log_weight=None, **options):
    state = None if mean is None else lk.PoolState(mean, log_weight)
    pooled, state = lk.episodic_pool(tokens, queries, state=state, **options)
    return {"pooled": pooled, "mean": state.mean, "log_weight": state.log_weight}


def pool_in_chunks(sizes):
    """The pooling case's function, called once for each chunk of frames."""

    def function(tokens, queries, mask=None, mean=None, log_weight=None, **options):
        state = None if mean is None else lk.PoolState(mean, log_weight)
        masks = [None] * len(sizes) if mask is None else mask.split(sizes, 1)
        parts = []
        for frames, kept in zip(tokens.split(sizes, 1), masks, strict=True):
            pooled, state = lk.episodic_pool(frames, queries, mask=kept, state=state, **options)
            parts.append(pooled)
        return {"pooled": torch.cat(parts, 1), "mean": state.mean, "log_weight": state.log_weight}

    return function


def _attention(**inputs):
    result = lk.atlas_attention(**inputs)
    return {"output": result[0], "indices": result[1]} if inputs.get("return_nearest") else {"output": result}


def _loss(function):
    return lambda **inputs: {"loss": function(**inputs)}


def pool(B=2, T=3, N=5, D=WIDTH, H=3, *, masked=False, resumed=False, **options):
    inputs = {"tokens": torch.randn(B, T, N, D), "queries": torch.randn(H, D) / max(D, 1) ** 0.5, **options}
    if masked:
        inputs["mask"] = torch.rand(B, T, N) < 0.6
    if resumed:
        inputs |= {"mean": torch.randn(B, H, D).double(), "log_weight": torch.randn(B, H).double() + 2}
    losses = (("pooled", "mean", "log_weight"),) if resumed else (("pooled",),)
    return Case(_pool, oracles.pool, inputs, ("tokens", "queries"), losses)


def attention(R=7, K=CODES, D=WIDTH, **options):
    inputs = {"query": torch.randn(R, D), "keys": torch.randn(K, D), "values": torch.randn(K, D), **options}
    return Case(_attention, oracles.attention, inputs, ("query", "keys", "values"), (("output",),))


def lookup(R=7, K=CODES, D=WIDTH):
    inputs = {"x": torch.randn(R, D), "codes": torch.randn(K, D)}
    return Case(lambda **inputs: {"indices": lk.nearest_code(**inputs)}, oracles.nearest, inputs, ("x", "codes"), ())


def vq(R=7, K=CODES, D=WIDTH, *, masked=False, **options):
    inputs = {"x": torch.randn(R, D), "codes": torch.randn(K, D), **options}
    if masked:
        inputs["mask"] = torch.arange(R) % 3 != 1
    losses = (("codebook", "commitment"), ("entropy",))
    return Case(lambda **inputs: lk.vq_loss(**inputs)._asdict(), oracles.vq, inputs, ("x", "codes"), losses)


def hard_negative(A=7, M=11, D=WIDTH, n=5, **options):
    """Every fourth anchor has no positive, and the negatives have gaps and repeats."""
    positives = torch.randint(max(M, 1), (A,)).where((torch.arange(A) % 4 != 2) & (M > 0), -1)
    negatives = torch.randint(max(M, 1), (A, n)).where((torch.rand(A, n) < 0.8) & (M > 0), -1)
    inputs = {"anchors": torch.randn(A, D), "bank": torch.randn(M, D), "positives": positives, "negatives": negatives}
    function = _loss(lk.hard_negative_info_nce)
    return Case(function, oracles.hard_negative, inputs | options, ("anchors", "bank"), (("loss",),))


def grouped(A=7, D=WIDTH, **options):
    """Groups of about three, and one row alone."""
    groups = (torch.randperm(A) % max(A // 3, 1)).where(torch.arange(A) != 3, -5)
    inputs = {"features": torch.randn(A, D), "groups": groups, **options}
    return Case(_loss(lk.grouped_info_nce), oracles.grouped, inputs, ("features",), (("loss",),))


def info_nce(A=7, M=5, D=WIDTH, *, mode=None, **options):
    inputs = {"query": torch.randn(A, D), "positive_key": torch.randn(A, D)}
    if mode:
        inputs["negative_keys"] = torch.randn(A, M, D) if mode == "paired" else torch.randn(M, D)
        options["negative_mode"] = mode
    return Case(_loss(lk.info_nce), oracles.info_nce, inputs | options, tuple(inputs), (("loss",),))


def learned(temperature=0.2):
    return {"temperature": torch.tensor(temperature)}


# Every public function with each of its routes to the kernels, by the size that varies from call to call.
EVERY_OP = {
    "pool": lambda size=3: pool(T=size),
    "pool_resumed": lambda size=3: pool(T=size, masked=True, resumed=True, decay=0.9),
    "attention": lambda size=7: attention(size, heads=3),
    "read_and_lookup": lambda size=7: attention(size, return_nearest=True),
    "lookup": lambda size=7: lookup(size),
    "vq": lambda size=7: vq(size, masked=True),
    "hard_negative": lambda size=7: hard_negative(size, size + 4, **learned()),
    "in_batch": lambda size=7: hard_negative(size, size + 4, in_batch=True, reduction="none"),
    "grouped": lambda size=7: grouped(size, reduction="none", **learned()),
    "grouped_mean": lambda size=7: grouped(size, **learned()),
    "info_nce": lambda size=7: info_nce(size),
    "unpaired": lambda size=7: info_nce(size, size + 2, mode="unpaired", **learned()),
    "paired": lambda size=7: info_nce(size, mode="paired"),
}
# One route to each family of kernels, for properties that do not depend on the route.
EVERY_KERNEL = {name: EVERY_OP[name] for name in ("pool_resumed", "read_and_lookup", "lookup", "vq", "in_batch")}

"""Which problems run, at which shapes, and the speed-up that each aims for."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from benchmarks.problems import atlas, contrastive, modules, pooling
from benchmarks.problems.problem import Factory, Problem

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
TIERS = ("contract", "modules", "dispatch", "sweep")
FORWARD, BACKWARD, BOTH = (False,), (True,), (False, True)

Builder = Callable[..., Problem]
Shape = dict[str, int]


@dataclass(frozen=True)
class Case:
    tier: str
    builder: Builder
    shape: Shape
    dtype: str
    backward: bool
    target: float | None = None
    """The speed-up over tuned PyTorch to reach."""
    or_roofline: float | None = None
    """A share of the roofline that also meets the target."""
    and_roofline: float | None = None
    """A share of the roofline to reach as well."""

    @property
    def op(self) -> str:
        return self.builder.__name__

    @property
    def id(self) -> str:
        shape = ".".join(f"{axis}{size}" for axis, size in self.shape.items())
        return f"{self.tier}-{self.op}-{shape}-{self.dtype}-{'backward' if self.backward else 'forward'}"

    def build(self, device: torch.device) -> Problem:
        torch.manual_seed(0)
        return self.builder(Factory(device, DTYPES[self.dtype], self.backward), **self.shape)


class Usual(NamedTuple):
    """A problem at its usual size. On a GPU the batch grows until the data is several times the L2 cache."""

    builder: Builder
    shape: Shape
    on_gpu: Shape
    passes: tuple[bool, ...] = BOTH
    targeted: tuple[bool, ...] = ()
    targets: tuple[float, float, float, float] = (1, 1, 1, 1)  # CPU fp32, CPU bf16, GPU fp32, GPU bf16


EPISODE = {"B": 2, "T": 64, "N": 196, "D": 1152, "H": 8}
LOOKUP = {"R": 12544, "D": 1152, "K": 512}
READ = LOOKUP | {"R": 3136}
BANK = {"A": 512, "M": 4096, "D": 3584, "n": 32}
BATCH = {"A": 2048, "D": 1152}
GPU_ROWS = {"R": 100352}

CONTRACT = [
    Usual(pooling.episodic_pool, EPISODE, {"B": 8}, BOTH, BOTH, (3, 3, 2, 2)),
    Usual(atlas.nearest_code, LOOKUP, GPU_ROWS, FORWARD, FORWARD, (2.5, 1, 2, 1)),
    Usual(atlas.vq_loss, LOOKUP, GPU_ROWS, BOTH, BACKWARD, (2, 1.6, 2, 2)),
    Usual(contrastive.hard_negative_info_nce, BANK, {"A": 4096, "M": 32768}, BOTH, BACKWARD, (8, 5, 3, 3)),
    Usual(modules.memory_step, EPISODE | {"B": 1, "T": 256, "K": 512}, {}, FORWARD, FORWARD, (2, 2, 2, 2)),
    Usual(atlas.read_and_lookup, READ, GPU_ROWS, BOTH, FORWARD, (1.5, 1.5, 1.5, 1.5)),
    Usual(atlas.atlas_attention, READ | {"H": 1}, GPU_ROWS, BOTH, BOTH),
    Usual(atlas.atlas_attention, READ | {"H": 8}, GPU_ROWS, BOTH, BOTH),
    Usual(contrastive.grouped_info_nce, BATCH, {"A": 8192}, BOTH, BOTH),
    Usual(contrastive.info_nce, BATCH, {"A": 8192}, BOTH, BOTH),
]
MODULES = [
    Usual(modules.attention_pool, EPISODE, {"B": 8}),
    Usual(modules.atlas_module, READ | {"R": 1024, "H": 8}, {"R": 32768}),
    Usual(modules.vector_quantizer, READ, GPU_ROWS),
    Usual(modules.info_nce_module, BATCH | {"A": 512}, {"A": 1024}),
    Usual(modules.patched_head, {"B": 32, "N": 196, "D": 1152, "H": 16}, {"B": 512}),
    Usual(modules.sample_hard_negatives, {"A": 512, "M": 4096}, {"A": 4096, "M": 32768}, FORWARD),
]

# For each problem: its axes, the passes to time, and shapes from one row to ten times the usual size.
ROWS = [(3001, 257, 1000), (1, 1152, 512), (67, 4096, 512), (125440, 128, 64)]
PAIRS = [(1001, 257), (3, 1152), (67, 4096), (4099, 128)]
SWEEP: list[tuple[Builder, str, tuple[bool, ...], Sequence[tuple[int, ...]]]] = [
    (
        pooling.episodic_pool,
        "BTNDH",
        BOTH,
        [
            (3, 37, 49, 769, 5),
            (1, 1, 196, 1152, 8),
            (1, 2000, 16, 128, 8),
            (2, 8, 64, 4096, 16),
            (20, 64, 196, 1152, 8),
        ],
    ),
    (atlas.nearest_code, "RDK", FORWARD, [*ROWS, (1024, 256, 16384), (125440, 1152, 512)]),
    (atlas.vq_loss, "RDK", BACKWARD, ROWS),
    (atlas.read_and_lookup, "RDK", FORWARD, ROWS),
    (
        atlas.atlas_attention,
        "RDKH",
        BOTH,
        [(3001, 264, 1000, 3), (1, 1152, 512, 8), (67, 4096, 512, 1), (31360, 128, 64, 2)],
    ),
    (
        contrastive.hard_negative_info_nce,
        "AMDn",
        BACKWARD,
        [(301, 1001, 257, 7), (1, 4096, 1152, 32), (67, 67, 4096, 32), (5120, 8192, 128, 32)],
    ),
    (contrastive.grouped_info_nce, "AD", BACKWARD, PAIRS),
    (contrastive.info_nce, "AD", BACKWARD, PAIRS),
]
# So small that the time is all Python and dispatch.
TINY = {"B": 1, "T": 1, "N": 2, "D": 16, "H": 1, "R": 2, "K": 2, "A": 3, "M": 2, "n": 1}


def _usual_cases(tier: str, usual: Usual, on_gpu: bool) -> Iterator[Case]:
    shape = usual.shape | usual.on_gpu if on_gpu else usual.shape
    targets = usual.targets[2:] if on_gpu else usual.targets[:2]
    for backward in usual.passes:
        for dtype, target in zip(DTYPES, targets, strict=True):
            case = Case(tier, usual.builder, shape, dtype, backward)
            if backward in usual.targeted:
                streams = on_gpu and usual.builder is pooling.episodic_pool and not backward
                dense = max(usual.targets) == 1
                yield replace(
                    case, target=target, or_roofline=0.8 if dense else None, and_roofline=0.7 if streams else None
                )
            elif dtype == "fp32" or usual.builder is not modules.sample_hard_negatives:  # That sees only integers.
                yield case


def all_cases(on_gpu: bool) -> Iterator[Case]:
    for tier, table in (("contract", CONTRACT), ("modules", MODULES)):
        for usual in table:
            yield from _usual_cases(tier, usual, on_gpu)
    for builder, axes, passes, shapes in SWEEP:
        for backward in FORWARD if builder is atlas.nearest_code else BOTH:
            yield Case("dispatch", builder, {axis: TINY[axis] for axis in axes}, "fp32", backward)
        for backward in passes:
            for dtype in DTYPES:
                for sizes in shapes:
                    yield Case("sweep", builder, dict(zip(axes, sizes, strict=True)), dtype, backward)

"""Whole episodes through the reasoner at once, with no mask over all their tokens.

The tokens of a batch lie in one flat sequence, trunks first, so linear layers see no padding. Attention alone cuts it
into *rows*: a trunk, a few neighbouring decisions, or a question. A row attends to itself and to its episode's trunk.
A long episode's trunk is cut into several rows that overlap, so that the cost grows no faster than the episode.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lasar.model.attention import MaskedAttention
from lasar.model.layout import NOWHERE, Layout
from lasar.model.reasoner import Reasoner


class Row(NamedTuple):
    """The next `length` tokens of the flat sequence. Rows of one kind are padded to one length and attend together."""

    kind: str  # "trunk", "decisions" or "question"
    trunk: int  # the number of the trunk's row that it is, or sees
    length: int
    borrowed: Sequence[int] = ()  # earlier tokens of the flat sequence, which a trunk's row repeats before its own


class _Trunks:
    """What the first pass leaves for the branches: places [3,B,L], and each layer's keys and values [B,L,H_kv,d]."""

    places: Tensor

    def __init__(self) -> None:
        self.layers: dict[int, tuple[Tensor, Tensor]] = {}


class _Block(NamedTuple):
    """Rows of one kind."""

    shape: torch.Size  # rows, padded length
    seen: Tensor | None  # which trunk each row sees; None for the trunks themselves
    attention: MaskedAttention


class _Pass:
    """The attention of one call of the reasoner, over the tokens of `rows`, which stand at `places` [3,L]."""

    def __init__(self, layout: Layout, rows: Sequence[Row], places: Tensor, trunks: _Trunks) -> None:
        self.trunks = trunks
        self.blocks: list[_Block] = []
        device = places.device
        indices, kept, start = [], [], 0
        for kind, alike in groupby(rows, key=lambda row: row.kind):
            some = list(alike)
            seen, lengths, borrowed = torch.tensor([(row.trunk, row.length, len(row.borrowed)) for row in some]).T
            offsets = torch.arange(int((borrowed + lengths).max())) - borrowed[:, None]
            is_real = offsets < lengths[:, None]
            index = (start + (lengths.cumsum(0) - lengths)[:, None] + offsets) * is_real
            index[offsets < 0] = torch.tensor([token for row in some for token in row.borrowed], dtype=torch.long)
            start += int(lengths.sum())
            indices.append(index.flatten())
            kept.append((is_real & (offsets >= 0)).flatten())

            own = torch.where(is_real.to(device), places[:, index.to(device)], NOWHERE)
            if kind == "trunk":
                trunks.places = own
                self.blocks.append(_Block(index.shape, None, MaskedAttention(layout.visible(own, own))))
            else:
                seen = seen.to(device)
                visible = layout.visible(own, torch.cat([trunks.places[:, seen], own], dim=2))
                self.blocks.append(_Block(index.shape, seen, MaskedAttention(visible)))
        self.pad = torch.cat(indices).to(device)
        self.unpad = torch.cat(kept).nonzero()[:, 0].to(device)

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        sizes = [block.shape.numel() for block in self.blocks]
        padded = (part.squeeze(0).index_select(0, self.pad).split(sizes) for part in (query, key, value))
        trunk = self.trunks.layers.get(layer)
        outputs = []
        for block, *parts in zip(self.blocks, *padded, strict=True):
            query, key, value = (part.unflatten(0, block.shape) for part in parts)
            if block.seen is None:
                trunk = key, value
                self.trunks.layers.setdefault(layer, trunk)  # gradient checkpointing comes through here twice
            else:
                assert trunk is not None
                key, value = _after(trunk[0], block.seen, key), _after(trunk[1], block.seen, value)
            outputs.append(block.attention(query, key, value, scale).flatten(0, 1))
        return torch.cat(outputs).index_select(0, self.unpad)[None]


def _after(trunks: Tensor, seen: Tensor, rows: Tensor) -> Tensor:
    # Unlike indexing, an embedding sums the many rows' gradients in fp32.
    return torch.cat([F.embedding(seen, trunks.flatten(1)).unflatten(1, trunks.shape[1:]), rows], dim=1)


def _passes(rows: Sequence[Row], budget: int) -> Iterator[Sequence[Row]]:
    """Runs of rows within `budget` tokens. The first holds all the trunks, and no row is ever split."""
    start = tokens = 0
    for index, row in enumerate(rows):
        if row.kind != "trunk" and tokens + row.length > budget:
            yield rows[start:index]
            start, tokens = index, 0
        tokens += row.length
    yield rows[start:]


def run_tree(
    reasoner: Reasoner, layout: Layout, tokens: Tensor, places: Tensor, rows: Sequence[Row], wanted: Tensor, budget: int
) -> Tensor:
    """The last hidden states at the ascending indices `wanted` of `tokens` [L,D]. Both index tensors are on the CPU."""
    passes = list(_passes(rows, budget))
    sizes = [sum(row.length for row in some) for some in passes]
    trunks, hidden, start = _Trunks(), [], 0
    for some, inputs, where in zip(passes, tokens.split(sizes), places.to(tokens.device).split(sizes, 1), strict=True):
        states = reasoner(inputs[None], where[:1], _Pass(layout, some, where, trunks)).squeeze(0)
        here = wanted[(wanted >= start) & (wanted < start + len(inputs))] - start
        hidden.append(states.index_select(0, here.to(tokens.device)))
        start += len(inputs)
    return torch.cat(hidden)

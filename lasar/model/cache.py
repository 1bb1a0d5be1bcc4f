"""The reasoner's keys and values between steps, in tensors whose shapes and addresses never change."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from lasar.model.attention import MaskedAttention
from lasar.model.layout import NOWHERE, TRUNK, Layout
from lasar.model.reasoner import Reasoner


class Cache:
    """Slots for B sequences. A slot knows its token's place, so the order of slots means nothing."""

    def __init__(self, reasoner: Reasoner, layout: Layout, places: Tensor, layers: dict[int, list[Tensor]]) -> None:
        self.reasoner = reasoner
        self.layout = layout
        self.places = places  # [3,B,slots]
        self.layers = layers  # keys and values [B,slots,H_kv,d], made when a layer first runs

    def extend(self, tokens: Tensor, places: Tensor, slots: Tensor, stems: Sequence[Tensor] = ()) -> Tensor:
        """Run `tokens` [B,Q,D] at `places` [3,B,Q], keep them in `slots` [B,Q], and return their hidden states."""
        rows = torch.arange(len(tokens), device=tokens.device)[:, None]
        self.places[:, rows, slots] = places
        masked = MaskedAttention(self.layout.visible(places, self.places, stems))

        def attention(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            if layer not in self.layers:
                self.layers[layer] = [new.new_zeros(*self.places.shape[1:], *new.shape[2:]) for new in (key, value)]
            keys, values = self.layers[layer]
            keys[rows, slots], values[rows, slots] = key, value
            return masked(query, keys, values, scale)

        return self.reasoner(tokens, places[0], attention)

    def emptied(self, row: int) -> "Cache":
        """Empty one sequence, and return a view of it alone."""
        layers = {layer: [part[row : row + 1].zero_() for part in parts] for layer, parts in self.layers.items()}
        return Cache(self.reasoner, self.layout, self.places[:, row : row + 1].fill_(NOWHERE), layers)

    def fork(self, row: int, room: int) -> "Cache":
        """A copy of one sequence's trunk, after `room` empty slots. Nothing done to it reaches this cache."""
        trunk = (self.places[2, row] == TRUNK).nonzero()[:, 0]
        layers = {
            layer: [F.pad(part[row, trunk], (0, 0, 0, 0, room, 0))[None] for part in parts]
            for layer, parts in self.layers.items()
        }
        places = F.pad(self.places[:, row, trunk], (room, 0), value=NOWHERE)
        return Cache(self.reasoner, self.layout, places[:, None], layers)

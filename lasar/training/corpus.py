"""The episode stores of a run as one numbered sequence, and the order in which training visits it."""

from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path
from random import Random

from lasar.mindcraft.store import Store

BATCHES_SORTED_TOGETHER = 8


class Corpus:
    """`places[n]` is the store of episode n, and its index there."""

    def __init__(self, paths: Sequence[Path], *, allow_held_out: bool = False) -> None:
        if not paths:
            raise ValueError("training needs at least one store of episodes")
        self.stores = [Store(path) for path in paths]
        self.fingerprints = {store: store.fingerprint for store in self.stores}
        self.embodiment = self.stores[0].embodiment
        for store in self.stores:
            if differences := store.embodiment.differences(self.embodiment):
                raise ValueError(f"{store.path} is for another embodiment than {paths[0]}: {differences}")
            if store.is_held_out and not allow_held_out:
                raise ValueError(
                    f"{store.path} holds the {store.split} split, whose scores would mean nothing after training on "
                    "it. If that is meant, set allow_held_out=true"
                )
        if len(set(self.fingerprints.values())) < len(self.stores):
            raise ValueError("two of the stores hold the same episodes")
        self.places = [(store, index) for store in self.stores for index in range(len(store))]
        self.lengths = [store.entries[index].steps for store, index in self.places]

    def __len__(self) -> int:
        return len(self.places)

    def updates(self, size: int, seed: int) -> Iterator[list[int]]:
        """The `size` episodes of each update, shortest first, without end. Each epoch leaves out another remainder."""
        for epoch in count():
            random = Random(f"order {seed} {epoch}")
            yield from grouped(random.sample(range(len(self)), len(self) // size * size), self.lengths, size, random)


def grouped(order: Sequence[int], lengths: Sequence[int], size: int, random: Random) -> Iterator[list[int]]:
    """The episodes of `order` in batches of similar length: attention pads to the longest, and ranks wait for it."""
    for start in range(0, len(order), size * BATCHES_SORTED_TOGETHER):
        run = sorted(order[start : start + size * BATCHES_SORTED_TOGETHER], key=lengths.__getitem__)
        groups = [run[first : first + size] for first in range(0, len(run), size)]
        yield from random.sample(groups, len(groups))

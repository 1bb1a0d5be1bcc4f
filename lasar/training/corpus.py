"""The episode stores of a run as one numbered sequence, and the order in which training visits it."""

from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path
from random import Random

from lasar.mindcraft.store import Record, Store
from lasar.model import Question
from lasar.model.text import Text
from lasar.training.samples import grouped


class Corpus:
    """`places[n]` is the store of episode n, and its index there."""

    def __init__(self, paths: Sequence[Path], *, allow_held_out: bool = False) -> None:
        self.stores = [Store(path) for path in paths]
        self.fingerprints = {store: store.fingerprint for store in self.stores}
        self.embodiment = self.stores[0].embodiment
        for store in self.stores:
            if store.embodiment != self.embodiment:
                raise ValueError(f"{store.path} is for {store.embodiment}, but {paths[0]} is for {self.embodiment}")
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

    def texts(self) -> set[str]:
        """Every instruction, wording, option and answer."""
        texts = set()
        for store in self.stores:
            for record in store:
                texts.add(record.instruction)
                for query in record.queries:
                    texts.update(query.phrasings, query.options, [query.answer])
        return texts

    def check(self, text: Text) -> float:
        """Refuse now what would stop the run hours in. Returns the share of tokens that the tokenizer does not know."""
        unknown = total = 0
        for store in self.stores:
            for record in store:
                try:
                    tokens = _tokens(record, text)
                except ValueError as error:
                    raise ValueError(f"episode {record.id} of {store.path}: {error}") from None
                unknown += tokens.count(text.unknown)
                total += len(tokens)
        return unknown / total


def _tokens(record: Record, text: Text) -> list[int]:
    if impossible := set(record.advice) - set(text.config.embodiment.actions):
        raise ValueError(f"its embodiment cannot {min(impossible).name}")
    tokens = text.instruction(record.instruction)
    for query in record.queries:
        question = Question(query.step, max(query.phrasings, key=len), query.answer, query.options)
        tokens += text.question(question.text, question.options) + text.answer(question.answer)
    return tokens

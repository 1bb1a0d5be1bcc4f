"""Episodes with their frames already encoded, and the batches that are drawn from them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from random import Random

import torch
from torch import Tensor

from lasar import mindcraft
from lasar.embodiment import Action
from lasar.mindcraft.store import Record
from lasar.model import NO_ACTION, Episode, Features, Question
from lasar.training.corpus import grouped
from lasar.training.settings import Draws

DEFAULT_DRAWS = Draws()


@dataclass(frozen=True)
class Sample:
    """What training keeps of an episode: the agent's own inputs, and labels. No pose, depth or id is here."""

    features: Features
    actions: Tensor
    advice: Tensor
    instruction: str
    queries: Sequence[mindcraft.Query]

    @classmethod
    def of(cls, episode: mindcraft.Episode, features: Features) -> "Sample":
        return cls.exact(episode, Features(*(part.to("cpu", torch.float16) for part in features)))

    @classmethod
    def exact(cls, episode: mindcraft.Episode | Record, features: Features) -> "Sample":
        """Keeps the features as they are, where `of` halves them to hold many in memory."""
        actions, advice = torch.tensor(episode.actions), torch.tensor(episode.advice)
        return cls(features, actions, advice, episode.instruction, episode.queries)

    def draw(self, random: Random, draws: Draws = DEFAULT_DRAWS) -> Episode:
        """A fresh choice of decisions, questions and wordings. Now and then it is a video: frames and nothing else."""
        if random.random() < draws.video_share:
            nothing = torch.full_like(self.actions, NO_ACTION)
            visual = [query for query in self.queries if query.type != mindcraft.QueryType.FUTURE_LANDMARK]
            return Episode(self.features, nothing, nothing, None, _questions(visual, random, draws))
        kept = torch.tensor([random.random() < draws.decision_share for _ in range(len(self.advice))])
        targets = self.advice.where(kept | (self.advice == Action.STOP), NO_ACTION)
        return Episode(self.features, self.actions, targets, self.instruction, _questions(self.queries, random, draws))


def batches(
    samples: Sequence[Sample], size: int, random: Random, draws: Draws = DEFAULT_DRAWS
) -> Iterator[list[Episode]]:
    """Endless passes over `samples`."""
    lengths = [len(sample.actions) for sample in samples]
    while True:
        order = random.sample(range(len(samples)), len(samples))
        for group in grouped(order, lengths, size, random):
            yield [samples[index].draw(random, draws) for index in group]


def _questions(queries: Sequence[mindcraft.Query], random: Random, draws: Draws) -> list[Question]:
    return [
        Question(
            query.step,
            random.choice(query.phrasings),
            query.answer,
            query.options if random.random() < draws.multiple_choice_share else None,
            key=query.key,
            template=query.template,
            region=query.region,
        )
        for query in random.sample(queries, min(draws.questions, len(queries)))
    ]

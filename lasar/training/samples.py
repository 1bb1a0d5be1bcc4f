"""Episodes with their frames already encoded, and the batches that are drawn from them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from random import Random

import torch
from torch import Tensor

from lasar import mindcraft
from lasar.embodiment import Action
from lasar.model import NO_ACTION, Episode, Features, Question

DECISION_SHARE = 0.5  # Neighbouring decisions teach much the same, so half of them buy more episodes a second.
QUESTIONS = 5
VIDEO_SHARE = 0.04
MULTIPLE_CHOICE_SHARE = 0.15
BATCHES_SORTED_TOGETHER = 8


@dataclass(frozen=True)
class Sample:
    """What training keeps of an episode: the agent's own inputs, and labels. No pose, depth or id is here."""

    features: Features  # float16, on the CPU
    actions: Tensor
    advice: Tensor
    instruction: str
    queries: Sequence[mindcraft.Query]

    @classmethod
    def of(cls, episode: mindcraft.Episode, features: Features) -> "Sample":
        cached = Features(*(part.to("cpu", torch.float16) for part in features))
        actions, advice = torch.tensor(episode.actions), torch.tensor(episode.advice)
        return cls(cached, actions, advice, episode.task.instruction, episode.queries)

    def draw(self, random: Random) -> Episode:
        """A fresh choice of decisions, questions and wordings. Now and then it is a video: frames and nothing else."""
        if random.random() < VIDEO_SHARE:
            nothing = torch.full_like(self.actions, NO_ACTION)
            visual = [query for query in self.queries if query.type != mindcraft.QueryType.FUTURE_LANDMARK]
            return Episode(self.features, nothing, nothing, None, _questions(visual, random))
        kept = torch.tensor([random.random() < DECISION_SHARE for _ in range(len(self.advice))])
        targets = self.advice.where(kept | (self.advice == Action.STOP), NO_ACTION)
        return Episode(self.features, self.actions, targets, self.instruction, _questions(self.queries, random))


def batches(samples: Sequence[Sample], size: int, random: Random) -> Iterator[list[Episode]]:
    """Endless passes over `samples`. A batch's episodes are of similar length, since attention pads to the longest."""
    while True:
        order = random.sample(samples, len(samples))
        for start in range(0, len(order), size * BATCHES_SORTED_TOGETHER):
            run = sorted(order[start : start + size * BATCHES_SORTED_TOGETHER], key=lambda sample: len(sample.actions))
            groups = [run[first : first + size] for first in range(0, len(run), size)]
            for group in random.sample(groups, len(groups)):
                yield [sample.draw(random) for sample in group]


def _questions(queries: Sequence[mindcraft.Query], random: Random) -> list[Question]:
    return [
        Question(
            query.step,
            random.choice(query.phrasings),
            query.answer,
            query.options if random.random() < MULTIPLE_CHOICE_SHARE else None,
            key=query.key,
            template=query.template,
            region=query.region,
        )
        for query in random.sample(queries, min(QUESTIONS, len(queries)))
    ]

"""A batch of episodes laid out as one flat sequence: all trunks, then all decisions, then all questions."""

from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor

from lasar.embodiment import Action
from lasar.model.config import ModelConfig
from lasar.model.inputs import NO_ACTION, Episode
from lasar.model.layout import Layout, decision_tokens, question_tokens, step_tokens
from lasar.model.memory import Views
from lasar.model.text import Text
from lasar.model.tree import Row

# Each row copies its trunk's keys, and scores its tokens against each other. Short decisions share rows of about this
# many tokens, which balances the two costs.
ROW_TOKENS = 96


class Packing:
    """The bookkeeping of a batch, all on the CPU. Frames are numbered through the batch, episode after episode."""

    def __init__(self, episodes: Sequence[Episode], config: ModelConfig, layout: Layout, text: Text) -> None:
        if not episodes:
            raise ValueError("a batch needs at least one episode")
        self.lengths = [len(episode) for episode in episodes]
        episode_of, self.steps = _ragged(self.lengths)
        actions = _checked("actions", [episode.actions for episode in episodes], len(Action))
        targets = _checked("targets", [episode.targets for episode in episodes], len(config.embodiment.actions))
        self.previous_actions = torch.where(self.steps > 0, actions.roll(1), NO_ACTION)
        self.decided = (targets != NO_ACTION).nonzero()[:, 0]
        self.targets = targets[self.decided]

        self.questions = [question for episode in episodes for question in episode.questions]
        asked_in, _ = _ragged([len(episode.questions) for episode in episodes])
        asked_at = _long([question.step for question in self.questions])
        first_frames = (self.steps == 0).nonzero()[:, 0][asked_in]
        self.asked = first_frames + asked_at
        recalled, exists = layout.recalled(asked_at)
        self.recalled = (first_frames[:, None] + recalled)[exists]
        self.recall_counts = exists.sum(1).tolist()

        instructions = [text.instruction(episode.instruction) for episode in episodes]
        prompts = [text.question(question.text, question.options) for question in self.questions]
        self.answers = [text.answer(question.answer) for question in self.questions]
        texts = [*instructions, *prompts, *(answer[:-1] for answer in self.answers)]  # nothing follows the end token
        self.words = list(chain(*texts))
        self.text_lengths = [len(ids) for ids in texts]

        origins = _long([len(ids) for ids in instructions])
        trunk_lengths = (origins + layout.step_length * _long(self.lengths)).tolist()
        recall_length = config.recall_grid[0] * config.recall_grid[1]
        question_lengths = [
            count * recall_length + layout.decision_length + len(prompt) + len(answer) - 1
            for count, prompt, answer in zip(self.recall_counts, prompts, self.answers, strict=True)
        ]
        branch_lengths = [layout.decision_length] * len(self.decided) + question_lengths

        trunk, position = _ragged(trunk_lengths)
        branch, offset = _ragged(branch_lengths)
        frame = torch.cat([self.decided, self.asked])[branch]
        branch_places = layout.branch_places(origins[episode_of[frame]], self.steps[frame], branch + 1, offset)
        self.places = torch.cat([layout.trunk_places(origins[trunk], position), branch_places], dim=1)

        # The hidden states with a label are each branch's last: one for a decision, one for each token of an answer.
        labelled = _long([1] * len(self.decided) + [len(answer) for answer in self.answers])
        self.read = len(trunk) + (offset >= (_long(branch_lengths) - labelled)[branch]).nonzero()[:, 0]

        self.rows = [Row("trunk", episode, length) for episode, length in enumerate(trunk_lengths)]
        per_row = max(1, ROW_TOKENS // layout.decision_length)
        for episode, count in enumerate(episode_of[self.decided].bincount().tolist()):
            sizes = (min(per_row, count - start) for start in range(0, count, per_row))
            self.rows += [Row("decisions", episode, size * layout.decision_length) for size in sizes]
        self.rows += [Row("question", *row) for row in zip(asked_in.tolist(), question_lengths, strict=True)]

    def tokens(self, words: Tensor, actions: Tensor, views: Views, maps: Tensor) -> Tensor:
        """The flat sequence [L,D], from the embeddings of `self.words` and of each frame's action, views and map."""

        def select(source: Tensor, frames: Tensor) -> Tensor:
            return source.index_select(0, frames.to(source.device))

        # Pieces come from `split` and `unbind`, whose backward is one `cat`; a slice's fills a whole tensor with zeros.
        texts = words.split(self.text_lengths)
        episodes, questions = len(self.lengths), len(self.questions)
        pieces = []
        for instruction, steps in zip(texts, step_tokens(actions, views.summary).split(self.lengths), strict=False):
            pieces += [instruction, steps.flatten(0, 1)]
        pieces.append(decision_tokens(select(views.detail, self.decided), select(maps, self.decided)).flatten(0, 1))
        for recalled, detail, prompt, cognitive_map, answer in zip(
            select(views.recall, self.recalled).split(self.recall_counts),
            select(views.detail, self.asked).unbind(),
            texts[episodes : episodes + questions],
            select(maps, self.asked).unbind(),
            texts[episodes + questions :],
            strict=True,
        ):
            pieces += [*question_tokens(recalled, detail, prompt, cognitive_map), answer]
        return torch.cat(pieces)


def _long(values: Sequence[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.long)


def _ragged(lengths: Sequence[int]) -> tuple[Tensor, Tensor]:
    """For runs of `lengths` laid end to end: each element's run, and its offset within it."""
    counts = _long(lengths)
    run = torch.repeat_interleave(counts)
    return run, torch.arange(len(run)) - (counts.cumsum(0) - counts)[run]


def _checked(name: str, parts: Sequence[Tensor], count: int) -> Tensor:
    ids = torch.cat([part.cpu() for part in parts]).long()
    if len(wrong := ids[(ids < NO_ACTION) | (ids >= count)]):
        raise ValueError(f"{name} must be NO_ACTION or ids below {count}, got {int(wrong[0])}")
    return ids

"""A batch of episodes laid out as one flat sequence: all trunks, then all decisions, then all questions."""

from collections.abc import Sequence
from itertools import chain, pairwise

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lasar.embodiment import Action
from lasar.model.config import ModelConfig
from lasar.model.evidence import Evidence
from lasar.model.inputs import NO_ACTION, Episode
from lasar.model.layout import Layout, context_tokens, decision_tokens, question_tokens
from lasar.model.memory import Views
from lasar.model.text import Text
from lasar.model.tree import Row

# Each row copies its trunk's keys, and scores its tokens against each other. Short decisions share rows of about this
# many tokens, which balances the two costs.
ROW_TOKENS = 48
TRUNK_ROW_WINDOWS = 4  # the most steps in a row of a trunk, in units of `trunk_steps`


class Packing:
    """The bookkeeping of a batch, all on the CPU. Frames are numbered through the batch, episode after episode."""

    def __init__(self, episodes: Sequence[Episode], config: ModelConfig, layout: Layout, text: Text) -> None:
        if not episodes:
            raise ValueError("a batch needs at least one episode")
        self.layout = layout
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
        recalled, self.exists = layout.recalled(asked_at)
        self.recalled = first_frames[:, None] + recalled * self.exists
        self.recall_counts = (self.exists & (config.recall == "tokens")).sum(1).tolist()  # of frames in each branch

        instructions = [text.instruction(episode.instruction) for episode in episodes]
        self.prompts = [text.question(question.text, question.options) for question in self.questions]
        self.answers = [text.answer(question.answer) for question in self.questions]
        # Nothing follows an answer's end token.
        texts = [*instructions, *self.prompts, *(answer[:-1] for answer in self.answers)]
        self.words = list(chain(*texts))
        self.text_lengths = [len(ids) for ids in texts]

        origins = _long([len(ids) for ids in instructions])
        trunk_lengths = (origins + layout.step_length * _long(self.lengths)).tolist()
        recall_length = config.recall_grid[0] * config.recall_grid[1]
        question_lengths = [
            count * recall_length + layout.decision_length + len(prompt) + len(answer) - 1
            for count, prompt, answer in zip(self.recall_counts, self.prompts, self.answers, strict=True)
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

        self.rows, trunk_of = _trunk_rows(layout, origins.tolist(), self.lengths)
        per_row = max(1, ROW_TOKENS // layout.decision_length)
        for number, count in enumerate(trunk_of[self.decided].bincount().tolist()):
            sizes = (min(per_row, count - start) for start in range(0, count, per_row))
            self.rows += [Row("decisions", number, size * layout.decision_length) for size in sizes]
        self.rows += [
            Row("question", *row) for row in zip(trunk_of[self.asked].tolist(), question_lengths, strict=True)
        ]

    def tokens(self, words: Tensor, actions: Tensor, views: Views, maps: Tensor, evidence: Evidence | None) -> Tensor:
        """The flat sequence [L,D], from the embeddings of `self.words` and of each frame's action, views and map."""
        # Pieces come from `split` and `unbind`, whose backward is one `cat`; a slice's fills a whole tensor with zeros.
        texts = words.split(self.text_lengths)
        episodes, questions = len(self.lengths), len(self.questions)
        pieces = []
        trunks = self.layout.step_tokens(actions, views.summary).split(self.lengths)
        for instruction, steps in zip(texts, trunks, strict=False):
            pieces += [instruction, steps.flatten(0, 1)]
        pieces.append(decision_tokens(_select(views.detail, self.decided), _select(maps, self.decided)).flatten(0, 1))

        prompts = texts[episodes : episodes + questions]
        recalled: Sequence[Tensor | None] = [None] * questions
        if evidence is None:
            recalled = _select(views.recall, self.recalled[self.exists]).split(self.recall_counts)
        elif prompts:
            prompts = (torch.cat(prompts) + self._look_up(evidence, views.recall)).split(list(map(len, self.prompts)))
        for frames, detail, prompt, cognitive_map, answer in zip(
            recalled,
            _select(views.detail, self.asked).unbind(),
            prompts,
            _select(maps, self.asked).unbind(),
            texts[episodes + questions :],
            strict=True,
        ):
            pieces += [*context_tokens(frames, detail), *question_tokens(prompt, cognitive_map), answer]
        return torch.cat(pieces)

    def _look_up(self, evidence: Evidence, cells: Tensor) -> Tensor:
        """What the words of all the questions find among the frames' `cells`: [words, D]."""
        ids = pad_sequence(list(map(_long, self.prompts)), batch_first=True).to(cells.device)
        frames = torch.cat([self.asked[:, None], self.recalled], dim=1)
        steps, exists = self.steps[frames].to(cells.device), self.exists.to(cells.device)
        found = evidence(ids, _select(cells, frames.flatten()).unflatten(0, frames.shape), steps, exists)
        question, offset = _ragged(list(map(len, self.prompts)))
        return _select(found.flatten(0, 1), question * ids.shape[1] + offset)


def _trunk_rows(layout: Layout, origins: Sequence[int], lengths: Sequence[int]) -> tuple[list[Row], Tensor]:
    """The trunks' rows, and which of them holds each frame.

    After an episode's first, each borrows the instruction and the steps that its own first step can see.
    """
    window, width = layout.trunk_steps, layout.step_length
    most = TRUNK_ROW_WINDOWS * window
    rows: list[Row] = []
    frames, start = [], 0
    for origin, length in zip(origins, lengths, strict=True):
        for first, stop in pairwise([0, *range(most, length, most - window), length]):
            own = start + origin + first * width
            borrowed = [*range(start, start + origin), *range(own - window * width, own)] if first else []
            rows.append(Row("trunk", len(rows), (stop - first) * width + (0 if first else origin), borrowed))
            frames.append(stop - first)
        start += origin + length * width
    return rows, _ragged(frames)[0]


def _select(source: Tensor, rows: Tensor) -> Tensor:
    return source.index_select(0, rows.to(source.device))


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

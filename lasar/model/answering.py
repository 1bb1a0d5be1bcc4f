"""Answers to several questions about one episode, all in the same passes of the reasoner.

    trunk ─ context (recalled frames, detail t) ─ question, [MAP] ─ each option, or the answer so far

Questions that were asked together share their context, which is most of a pretrained model's work. Each still sees
just what its branch holds in training, and nothing of the others.
"""

from collections.abc import Iterator, Sequence
from itertools import chain, groupby
from typing import NamedTuple

import torch
from torch import Tensor

from lasar.model.cache import Cache
from lasar.model.network import Lasar

TOKENS_AT_ONCE = 512  # of questions and options. Attention scores all pairs, so more would cost more than they save.


class Prompt(NamedTuple):
    """A question as the reasoner will read it. It needs nothing more but its episode's trunk."""

    step: int
    context: Tensor  # [*,D]; neighbours that hold the same tensor share its tokens
    words: Tensor  # [*,D], ending in [MAP]
    options: Sequence[str]  # none for a free answer
    option_ids: list[list[int]]


class _Tip(NamedTuple):
    """Where the next token of a branch goes, and the two branches that it grows from."""

    step: int
    branch: int
    offset: int
    context: int
    question: int


class Answering:
    """Runs `prompts` on a fork of one row of `cache`, whose instruction has `origin` tokens."""

    def __init__(self, model: Lasar, cache: Cache, row: int, origin: Tensor, prompts: Sequence[Prompt]) -> None:
        self.model, self.origin, self.prompts = model, origin, prompts
        self._tokens: list[Tensor] = []  # of the next pass
        self._places: list[tuple[int, ...]] = []
        self._branches = self._filled = 0

        self._tips, starts, readers = [], [], []  # readers are the tokens that predict the options' tokens
        for _, (first, *others) in groupby(prompts, key=lambda prompt: id(prompt.context)):
            context = self._grow(_Tip(first.step, branch := self._new_branch(), 0, branch, branch), first.context)
            for prompt in (first, *others):
                branch = self._new_branch()
                self._tips.append(tip := self._grow(context._replace(branch=branch, question=branch), prompt.words))
                starts.append(at_map := len(self._places) - 1)
                for *ids, _ in prompt.option_ids:
                    readers += [at_map, *range(len(self._places), len(self._places) + len(ids))]
                    self._grow(tip._replace(branch=self._new_branch()), model.reasoner.embed(ids, model.device))

        self._free = [index for index, prompt in enumerate(prompts) if not prompt.options]
        self._fork = cache.fork(row, len(self._places) + len(self._free) * (model.config.max_answer_tokens - 1))
        hidden = self._run()
        self._at_maps, self._at_options = hidden[starts], hidden[readers]

    def scores(self) -> Sequence[Tensor]:
        """For each prompt, the log-probability [options] of each option as the whole answer."""
        options = [ids for prompt in self.prompts for ids in prompt.option_ids]
        log_probabilities = self.model.reasoner.logits(self._at_options).log_softmax(1)
        words = log_probabilities[range(len(log_probabilities)), list(chain(*options))]
        totals = [part.sum() for part in words.split([len(ids) for ids in options])]
        return torch.stack(totals).split([len(prompt.options) for prompt in self.prompts])

    def answers(self) -> list[str]:
        """For each prompt, its most likely option, or else its most likely answer token by token."""
        texts = self._generate()
        if len(texts) < len(self.prompts):
            for index, (prompt, scores) in enumerate(zip(self.prompts, self.scores(), strict=True)):
                if prompt.options:
                    texts[index] = prompt.options[int(scores.argmax())]
        return [texts[index] for index in range(len(self.prompts))]

    def _generate(self) -> dict[int, str]:
        model, going, hidden = self.model, self._free, self._at_maps[self._free]
        said: dict[int, list[int]] = {index: [] for index in going}
        while going:
            for index, word in zip(going, model.reasoner.logits(hidden).argmax(1).tolist(), strict=True):
                said[index].append(word)
            limit = model.config.max_answer_tokens
            if going := [index for index in going if said[index][-1] != model.text.end and len(said[index]) < limit]:
                tokens = model.reasoner.embed([said[index][-1] for index in going], model.device)
                for index, token in zip(going, tokens.split(1), strict=True):
                    self._tips[index] = self._grow(self._tips[index], token)
                hidden = self._run()
        return {index: model.text.decode(ids) for index, ids in said.items()}

    def _new_branch(self) -> int:
        self._branches += 1
        return self._branches

    def _grow(self, tip: _Tip, tokens: Tensor) -> _Tip:
        """Add `tokens` [*,D] to the next pass."""
        step, branch, offset, *stems = tip
        self._tokens.append(tokens)
        self._places += [(step, branch, offset + index, *stems) for index in range(len(tokens))]
        return tip._replace(offset=offset + len(tokens))

    def _run(self) -> Tensor:
        tokens, device = torch.cat(self._tokens)[None], self.model.device
        step, branch, offset, *stems = torch.tensor(self._places, device=device).T[:, None]
        slots = torch.arange(self._filled, self._filled + len(self._places), device=device)[None]
        self._filled += len(self._places)
        self._tokens, self._places = [], []
        places = self.model.layout.branch_places(self.origin, step, branch, offset)
        return self._fork.extend(tokens, places, slots, stems)[0]


def lots(prompts: Sequence[Prompt]) -> Iterator[Sequence[Prompt]]:
    """Runs of `prompts` that are worth answering together."""
    start = tokens = 0
    for index, prompt in enumerate(prompts):
        tokens += len(prompt.words) + sum(len(ids) - 1 for ids in prompt.option_ids)
        if tokens >= TOKENS_AT_ONCE or index == len(prompts) - 1:
            yield prompts[start : index + 1]
            start, tokens = index + 1, 0

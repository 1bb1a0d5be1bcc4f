"""The trunk and its branches: which tokens there are, where they stand and what each one sees.

    trunk      instruction | no action, summary 0 | action 0, summary 1 | ... | action t-1, summary t
    decision                                                   └─ detail t, [MAP]  -> action t
    question                                                   └─ recalled frames, detail t, question, [MAP], answer

An action joins the trunk with the frame that it led to, so no branch at step t can see action t, and whoever drives the
agent may overrule it until then. Training and streaming both take the layout from here and nowhere else.

A token's *place* is three integers: its rotary position, its step and its branch. Places are tensors [3, ...].
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lasar.model.config import ModelConfig

INSTRUCTION = -1  # the step of the instruction's tokens
TRUNK = 0  # the branch of the trunk's tokens; real branches count from 1
NOWHERE = -1  # the position, step and branch of padding and of empty cache slots


def decision_tokens(detail: Tensor, cognitive_map: Tensor) -> Tensor:
    """A decision's branch: [F,N,D] and [F,D] to [F,N+1,D]. The action is read from its last token."""
    return torch.cat([detail, cognitive_map[:, None]], dim=1)


def context_tokens(recalled: Tensor | None, detail: Tensor) -> list[Tensor]:
    """The pieces [*,D] that a question's branch starts with, whatever it asks.

    `recalled` [R,N,D] is None where the question's words look the frames up instead.
    """
    return [detail] if recalled is None else [recalled.flatten(0, 1), detail]


def question_tokens(question: Tensor, cognitive_map: Tensor) -> list[Tensor]:
    """The pieces [*,D] that follow those. The answer comes next, and starts from the last token."""
    return [question, cognitive_map[None]]


class Layout:
    """Places, visibility and recall. `origin` is always the length of the instruction, where step 0 starts."""

    def __init__(self, config: ModelConfig) -> None:
        self.action_token = config.action_token
        self.step_length = config.action_token + math.prod(config.summary_grid)
        self.decision_length = math.prod(config.detail_grid) + 1
        self.trunk_steps = config.trunk_steps
        self.recall_frames = config.recall_frames

    def step_tokens(self, previous_action: Tensor, summary: Tensor) -> Tensor:
        """What a step adds to the trunk: [F,D] and [F,S,D] to [F,`step_length`,D]."""
        action = previous_action[:, None]
        return torch.cat([action, summary], dim=1) if self.action_token else action + summary

    def trunk_places(self, origin: Tensor, position: Tensor) -> Tensor:
        """The places of the trunk's tokens at `position`."""
        step = ((position - origin) // self.step_length).clamp(min=INSTRUCTION)
        return torch.stack(torch.broadcast_tensors(position, step, torch.full_like(step, TRUNK)))

    def branch_places(self, origin: Tensor, step: Tensor, branch: Tensor, offset: Tensor) -> Tensor:
        """The places of tokens `offset` into a branch, which carries on from where its step's trunk ends."""
        position = origin + (step + 1) * self.step_length + offset
        return torch.stack(torch.broadcast_tensors(position, step, branch))

    def visible(self, queries: Tensor, keys: Tensor, stems: Sequence[Tensor] = ()) -> Tensor:
        """Whether each of `queries` [3,B,Q] sees each of `keys` [3,B,K], as [B,Q,K]. Every token sees itself.

        Branches that begin alike may hold that part once: each of `stems` [B,Q] is a branch that a query's grows from.
        """
        position, step, branch = queries[..., None].int()
        key_position, key_step, key_branch = keys[:, :, None].int()
        recent = (key_step <= step) & (key_step > step - self.trunk_steps)
        in_sight = torch.where(key_branch == TRUNK, recent | (key_step == INSTRUCTION), key_branch == branch)
        for stem in stems:
            in_sight |= key_branch == stem[..., None].int()
        return in_sight & (key_position <= position)

    def recall_stride(self, step: Tensor) -> Tensor:
        """The least power of two whose multiples up to `step` number at most `recall_frames`."""
        powers = 1 << torch.arange(32, device=step.device)
        return 1 << (step[..., None] >= self.recall_frames * powers).sum(-1)

    def recalled(self, step: Tensor) -> tuple[Tensor, Tensor]:
        """The earlier steps [..., recall_frames] that a question at `step` recalls, and which of those exist.

        The stride only ever doubles, so a frame that has dropped out is never wanted again.
        """
        steps = self.recall_stride(step)[..., None] * torch.arange(self.recall_frames, device=step.device)
        return steps, steps < step[..., None]

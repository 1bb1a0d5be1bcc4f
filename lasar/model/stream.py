"""LASAR a step at a time, for one environment or several, in constant time and memory."""

from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from lasar.embodiment import Action
from lasar.model.answering import Answering, Prompt, lots
from lasar.model.cache import Cache
from lasar.model.inputs import NO_ACTION, Features
from lasar.model.layout import NOWHERE, context_tokens, decision_tokens, question_tokens
from lasar.model.network import Lasar
from lasar.model.text import listed
from lasar_kernels import PoolState

SLOT_ALIGNMENT = 16  # CUDA's attention copies a mask whose rows are not aligned
WAITING_TOKENS = 1024  # of a row's unanswered questions, which bounds their memory

Asked = tuple[str, Sequence[str] | None]  # a question, and its options if it has any


class Stream:
    """`size` episodes that advance together. Each row can be reset, and asked questions, on its own.

    A step has fixed shapes and never waits for the device, so on CUDA it replays as one graph unless `graph=False`.
    Questions run outside it, and those left waiting are answered before a step would write over what they see.
    The stream puts the model in eval mode. Make a new one after changing the weights.
    """

    features: Features  # of the latest frames; this and the next two may be overwritten by the next step
    cognitive_maps: Tensor  # m_t, [size, width]
    _logits: Tensor

    @torch.inference_mode(False)  # buffers made in that mode could not be updated outside it
    @torch.no_grad()
    def __init__(self, model: Lasar, size: int = 1, *, graph: bool = True) -> None:
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"model must be a Lasar, as from load_model(path), got {type(model).__name__}")
        if size < 1:
            raise ValueError(f"a stream needs at least one row, got {size}")
        self.model = model.eval()
        self.size = size
        config, layout, device = model.config, model.layout, model.device
        camera = (config.embodiment.image_height, config.embodiment.image_width)
        self._frames = torch.zeros(size, *camera, 3, dtype=torch.uint8, device=device)
        self._previous_actions = torch.full((size,), NO_ACTION, device=device)
        self._origins = torch.ones(size, 1, dtype=torch.long, device=device)
        self._steps = torch.zeros(size, dtype=torch.long, device=device)  # of the next frame

        # The cache's slots: the instruction, a ring of the latest steps, and the current decision.
        self._ring_start = 1 + config.max_instruction_tokens
        self._ring_length = layout.trunk_steps * layout.step_length
        slots = self._ring_start + self._ring_length + layout.decision_length
        places = torch.full((3, size, slots + -slots % SLOT_ALIGNMENT), NOWHERE, device=device)
        self._cache = Cache(model.reasoner, layout, places, {})

        # Frames that a question may recall are consecutive multiples of a power of two, so modulo an odd number they
        # never collide. One more slot takes the frames that are not kept.
        self._recall_slots = layout.recall_frames | 1
        recall_width = model.reasoner.width if model.evidence is None else model.evidence.cell_width
        recall_shape = (size, self._recall_slots + 1, model.projector.sizes[2], recall_width)
        self._recall = torch.zeros(recall_shape, dtype=model.reasoner.dtype, device=device)
        self._pool_state = PoolState.empty(size, config.heads, model.width, device=device)

        self._waiting: dict[int, list[Prompt]] = {}
        self._answers: list[list[str]] = [[] for _ in range(size)]

        self._graph: torch.cuda.CUDAGraph | None = None
        self._advance(decide=True)  # makes the cache's tensors, and compiles whatever a graph could not
        # int8 picks out its outlier columns on the host.
        if graph and device.type == "cuda" and model.reasoner.quantization != "int8":
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.device(device), torch.cuda.graph(self._graph, stream=torch.cuda.Stream()):
                self._advance(decide=True)
        for row in range(size):
            self.reset(row)

    @torch.no_grad()
    def reset(self, row: int, instruction: str | None = None) -> None:
        """Start a new episode in `row`."""
        model, row = self.model, self._row(row)
        ids = model.text.instruction(instruction)
        self._origins[row], self._steps[row], self._answers[row] = len(ids), 0, []
        self._waiting.pop(row, None)
        self._keep(self._pool_state.reset(torch.arange(self.size, device=model.device) == row))
        positions = torch.arange(len(ids), device=model.device)[None]
        places = model.layout.trunk_places(self._origins[row], positions)
        self._cache.emptied(row).extend(model.reasoner.embed(ids, model.device)[None], places, positions)

    def step(self, frames: Tensor, previous_actions: Sequence[int]) -> Tensor:
        """Action logits [size, actions] for the camera's uint8 frames [size,H,W,3].

        `previous_actions` are what was really done since each row's last frame, or `NO_ACTION`; unused at step 0.
        """
        self._feed(frames, previous_actions, decide=True)
        return self._logits.clone()

    def observe(self, frames: Tensor, previous_actions: Sequence[int]) -> None:
        """Like `step`, without deciding."""
        self._feed(frames, previous_actions, decide=False)

    def ask(self, row: int, question: str, options: Sequence[str] | None = None, *, recall: bool = True) -> str:
        """A free answer at `row`'s latest frame, or the most likely of `options`. Asking changes nothing that follows.

        With `recall=False` no past frame is recalled, which leaves their summaries and the cognitive map.
        """
        return self._answer(row, self._prompts(row, [(question, options)], recall))[0]

    @torch.no_grad()
    def score(self, row: int, question: str, options: Sequence[str], *, recall: bool = True) -> Tensor:
        """The log-probability [options] of each option as the whole answer."""
        prompts = self._prompts(row, [(question, options)], recall)
        return Answering(self.model, self._cache, row, self._origins[row], prompts).scores()[0]

    def ask_later(self, row: int, questions: Sequence[Asked], *, recall: bool = True) -> None:
        """Like `ask`, for pairs of a question and its options or None. The row may step on before `answers` is called.

        An episode's questions then share their passes, which is several times faster. Those of other rows never join
        them, so not even an answer's rounding depends on which episodes run side by side.
        """
        if any(isinstance(asked, str) for asked in questions):
            raise TypeError("questions must be a list of pairs: a question, and its options or None")
        if questions:
            prompts = self._prompts(row := self._row(row), questions, recall)
            waiting = self._waiting.setdefault(row, [])
            waiting += prompts
            if sum(len(prompt.context) + len(prompt.words) for prompt in waiting) > WAITING_TOKENS:
                self._catch_up(row)

    def answers(self, row: int) -> list[str]:
        """To what `ask_later` was given since the last call, in order. A `reset` forgets them."""
        self._catch_up(row := self._row(row))
        answers, self._answers[row] = self._answers[row], []
        return answers

    def _row(self, row: int) -> int:
        if not -self.size <= row < self.size:
            raise IndexError(f"there is no row {row} in a stream of size {self.size}")
        return range(self.size)[row]

    @torch.no_grad()
    def _feed(self, frames: Tensor, previous_actions: Sequence[int], decide: bool) -> None:
        frames = torch.as_tensor(frames)
        if frames.dtype != torch.uint8 or frames.shape != self._frames.shape:
            raise ValueError(
                f"frames must be uint8 {list(self._frames.shape)}, got {frames.dtype} {list(frames.shape)}"
            )
        actions = [action if action == NO_ACTION else Action(action) for action in map(int, previous_actions)]
        if len(actions) != self.size:
            raise ValueError(f"expected {self.size} previous actions, got {len(actions)}")
        if self._waiting:
            steps = self._steps.tolist()
            for row in [row for row in self._waiting if steps[row] >= self.model.layout.trunk_steps]:
                self._catch_up(row)  # this step writes over one that its questions see
        self._frames.copy_(frames)
        self._previous_actions.copy_(torch.tensor(actions))
        if self._graph is None:
            self._advance(decide)
        else:
            self._graph.replay()

    def _advance(self, decide: bool) -> None:
        """One step, from the input buffers to the output attributes. All other state changes in place."""
        model, layout, steps = self.model, self.model.layout, self._steps
        self.features = model.encode(self._frames)
        _, frames, views = model.perceive(self.features, steps)
        maps, state = model.map(frames[:, None], self._pool_state)
        self._keep(state)
        self.cognitive_maps = maps[:, 0]
        self._views, self._map_tokens = views, model.embed_maps(self.cognitive_maps)

        kept = steps % layout.recall_stride(steps) == 0
        recall_slots = torch.where(kept, steps % self._recall_slots, self._recall_slots)
        self._recall[torch.arange(self.size, device=steps.device), recall_slots] = views.recall.to(self._recall.dtype)

        actions = model.embed_actions(torch.where(steps > 0, self._previous_actions, NO_ACTION))
        tokens = layout.step_tokens(actions, views.summary)
        offsets = steps[:, None] * layout.step_length + torch.arange(layout.step_length, device=steps.device)
        places = layout.trunk_places(self._origins, self._origins + offsets)
        slots = self._ring_start + offsets % self._ring_length
        if decide:
            offsets = torch.arange(layout.decision_length, device=steps.device).expand(self.size, -1)
            branch = layout.branch_places(self._origins, steps[:, None], torch.ones_like(offsets), offsets)
            tokens = torch.cat([tokens, decision_tokens(views.detail, self._map_tokens)], dim=1)
            places = torch.cat([places, branch], dim=2)
            slots = torch.cat([slots, self._ring_start + self._ring_length + offsets], dim=1)
        self._logits = model.action_head(self._cache.extend(tokens, places, slots)[:, -1].float())
        steps += 1

    def _keep(self, state: PoolState | None) -> None:
        for kept, new in zip(tree_leaves(self._pool_state), tree_leaves(state), strict=True):
            kept.copy_(new)

    @torch.no_grad()
    def _prompts(self, row: int, questions: Sequence[Asked], recall: bool) -> list[Prompt]:
        model, now = self.model, self._steps[self._row(row)] - 1
        if (step := int(now)) < 0:
            raise RuntimeError("there is nothing to ask about yet: give the agent a frame first")
        choices = [listed(options) for _, options in questions]
        ids = [model.text.question(question, some) for (question, _), some in zip(questions, choices, strict=True)]
        longest = max(map(len, ids))
        padded = [some + [model.text.end] * (longest - len(some)) for some in ids]
        words = model.reasoner.embed(list(chain(*padded)), model.device).unflatten(0, (len(ids), longest))

        steps, exists = model.layout.recalled(now)
        steps = steps[exists & recall]
        recalled = self._recall[row, steps % self._recall_slots]
        if model.evidence is not None:
            frames, steps = torch.cat([self._views.recall[row][None], recalled]), torch.cat([now[None], steps])
            exists = exists.new_ones(1, len(recalled))
            words = words + model.evidence(steps.new_tensor(padded), frames[None], steps[None], exists)
        context = torch.cat(context_tokens(recalled if model.evidence is None else None, self._views.detail[row]))
        return [
            Prompt(
                step,
                context,
                torch.cat(question_tokens(tokens[: len(some)], self._map_tokens[row])),
                options,
                [model.text.answer(option) for option in options],
            )
            for tokens, some, options in zip(words, ids, choices, strict=True)
        ]

    @torch.no_grad()
    def _answer(self, row: int, prompts: Sequence[Prompt]) -> list[str]:
        jobs = (Answering(self.model, self._cache, row, self._origins[row], lot) for lot in lots(prompts))
        return [answer for job in jobs for answer in job.answers()]

    def _catch_up(self, row: int) -> None:
        self._answers[row] += self._answer(row, self._waiting.pop(row, []))

"""LASAR a step at a time, for one environment or several, in constant time and memory."""

from collections.abc import Mapping, Sequence
from itertools import chain

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from lasar.embodiment import Action
from lasar.model.cache import Cache
from lasar.model.inputs import NO_ACTION, Features
from lasar.model.layout import NOWHERE, TRUNK, decision_tokens, question_tokens
from lasar.model.network import Lasar
from lasar_kernels import PoolState

SLOT_ALIGNMENT = 16  # CUDA's attention copies a mask whose rows are not aligned


class Stream:
    """`size` episodes that advance together. Each row can be reset, and asked questions, on its own.

    A step has fixed shapes and never waits for the device, so on CUDA it replays as one graph unless `graph=False`.
    The stream puts the model in eval mode. Make a new one after changing the weights.
    """

    features: Features  # of the latest frames; this and the next two may be overwritten by the next step
    cognitive_maps: Tensor  # m_t, [size, width]
    _logits: Tensor

    @torch.inference_mode(False)  # buffers made in that mode could not be updated outside it
    @torch.no_grad()
    def __init__(self, model: Lasar, size: int = 1, *, graph: bool = True) -> None:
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
        model, row = self.model, range(self.size)[row]
        ids = model.text.instruction(instruction)
        self._origins[row], self._steps[row] = len(ids), 0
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

    @torch.no_grad()
    def answer(self, row: int, question: str, *, recall: bool = True) -> str:
        """The most likely answer, token by token, at `row`'s latest frame."""
        model, limit = self.model, self.model.config.max_answer_tokens
        tokens = self._prompt(row, question, None, recall)
        cache, ids, start = self._cache.fork(row, len(tokens) + limit), [], 0
        for _ in range(limit):
            offsets = torch.arange(start, start + len(tokens), device=model.device)
            hidden = self._branch(cache, row, tokens, torch.ones_like(offsets), offsets, offsets)
            word = int(model.reasoner.logits(hidden[-1]).argmax())
            if word == model.text.end:
                break
            ids.append(word)
            start, tokens = start + len(tokens), model.reasoner.embed([word], model.device)
        return model.text.decode(ids)

    @torch.no_grad()
    def score(self, row: int, question: str, options: Sequence[str], *, recall: bool = True) -> Tensor:
        """The log-probability [options] of each option as the whole answer, in one pass."""
        model = self.model
        prompt = self._prompt(row, question, options, recall)
        answers = [model.text.answer(option) for option in options]
        # The options are branches of their own off the prompt, which in this fork counts as trunk.
        branches, offsets, readers = [TRUNK] * len(prompt), list(range(len(prompt))), []
        for branch, answer in enumerate(answers, start=1):
            words = len(answer) - 1
            readers += [len(prompt) - 1, *range(len(branches), len(branches) + words)]
            branches += [branch] * words
            offsets += range(len(prompt), len(prompt) + words)
        tokens = torch.cat([prompt, model.reasoner.embed([i for answer in answers for i in answer[:-1]], model.device)])
        layout = torch.tensor([branches, offsets, range(len(tokens))], device=model.device)
        hidden = self._branch(self._cache.fork(row, len(tokens)), row, tokens, *layout)
        chosen = model.reasoner.logits(hidden[readers]).log_softmax(1)[range(len(readers)), list(chain(*answers))]
        return torch.stack([words.sum() for words in chosen.split([len(answer) for answer in answers])])

    def ask(self, row: int, question: str, options: Sequence[str] | None = None, *, recall: bool = True) -> str:
        """A free answer, or the most likely of `options`. Asking changes nothing that comes after.

        With `recall=False` no past frame is recalled, which leaves their summaries and the cognitive map.
        """
        if options is None:
            return self.answer(row, question, recall=recall)
        if isinstance(options, str | Mapping) or not (choices := list(options)):
            raise ValueError(f"options must be a list of one or more strings, got {options!r}")
        return choices[int(self.score(row, question, choices, recall=recall).argmax())]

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

    def _prompt(self, row: int, question: str, options: Sequence[str] | None, recall: bool) -> Tensor:
        model = self.model
        if self._steps[row] == 0:
            raise RuntimeError("there is nothing to ask about yet: give the agent a frame first")
        steps, exists = model.layout.recalled(now := self._steps[row] - 1)
        steps = steps[exists & recall]
        recalled = self._recall[row, steps % self._recall_slots]
        ids = model.text.question(question, options)
        words, detail = model.reasoner.embed(ids, model.device), self._views.detail[row]
        if model.evidence is None:
            return torch.cat(question_tokens(recalled, detail, words, self._map_tokens[row]))
        frames, steps = torch.cat([self._views.recall[row][None], recalled]), torch.cat([now[None], steps])
        found = model.evidence(steps.new_tensor([ids]), frames[None], steps[None], exists.new_ones(1, len(recalled)))
        return torch.cat(question_tokens(None, detail, words + found[0], self._map_tokens[row]))

    def _branch(
        self, fork: Cache, row: int, tokens: Tensor, branches: Tensor, offsets: Tensor, slots: Tensor
    ) -> Tensor:
        places = self.model.layout.branch_places(self._origins[row], self._steps[row] - 1, branches, offsets)
        return fork.extend(tokens[None], places[:, None], slots[None])[0]

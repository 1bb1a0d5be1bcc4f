"""LASAR, and its training pass over whole episodes."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import accumulate, chain
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from lasar.embodiment import Action
from lasar.model.compaction import compact
from lasar.model.config import ModelConfig, Quantization
from lasar.model.encoders import Encoder
from lasar.model.evidence import Evidence
from lasar.model.inputs import NO_ACTION, Episode, Features, Question
from lasar.model.layout import Layout
from lasar.model.memory import Fusion, Memory, Projector, SemanticsAlone, Views, normalize
from lasar.model.packing import Packing
from lasar.model.pretrained import loading
from lasar.model.reasoner import Reasoner
from lasar.model.text import Text
from lasar.model.tree import run_tree
from lasar_kernels import PoolState, VQLoss

EPISODE_EMBEDDING_WIDTH = 128
FRAMES_AT_ONCE = 16  # another number may change the last bits of cached features


@dataclass(frozen=True)
class Outputs:
    """A training pass's results, episode after episode, in the order of their steps and questions."""

    action_logits: Tensor  # [decisions, actions], for the steps that have a target
    action_targets: Tensor  # [decisions]
    answer_logits: Tensor  # [answer tokens, vocabulary]
    answer_targets: Tensor  # [answer tokens]
    answer_lengths: Tensor  # [questions]
    questions: Sequence[Question]
    activated_maps: Tensor  # m', [questions, reasoner width]
    cognitive_maps: Tensor  # m, [frames, width]
    frame_embeddings: Tensor  # what L_epi compares, [frames, 128]
    episode_lengths: Sequence[int]
    atlas_fit: VQLoss | None  # None in a model without a cognitive map


class Lasar(nn.Module):
    """The whole model, for every preset. Call it on episodes to train; `Stream` runs it a step at a time.

    `trainable=False` builds it for inference alone, with no fp32 copy of the reasoner.
    """

    def __init__(
        self,
        config: ModelConfig,
        *,
        device: torch.device | str = "cpu",
        quantization: Quantization | None = None,
        trainable: bool = True,
    ) -> None:
        super().__init__()
        device = _usable(device)
        self.config = config
        self.dtype: torch.dtype = getattr(torch, config.dtype)
        self.layout = Layout(config)
        # First, so that whatever loading and quantizing need on the device is gone before the encoders arrive.
        with loading("the reasoner", config.reasoner.name):
            self.reasoner = Reasoner(config.reasoner, self.dtype, device, quantization, trainable)
        self.text = Text(self.reasoner.tokenizer.backend_tokenizer, config, self.reasoner.tokenizer.eos_token)
        with loading("the semantic encoder", config.semantic.name):
            self.semantic = Encoder(config.semantic, config.feature_grid, self.dtype)
        with loading("the geometric encoder", config.geometric.name):
            self.geometric = Encoder(config.geometric, config.feature_grid, self.dtype)
        if self.reasoner.quantization and not trainable:  # before they reach the device
            self.semantic.compress()
            self.geometric.compress()

        self.width = width = self.semantic.width
        if width % config.heads:
            raise ValueError(f"heads ({config.heads}) must divide the semantic encoder's width ({width})")
        self.fusion = Fusion(width, self.geometric.width, config) if config.uses_geometry else SemanticsAlone()
        self.memory = Memory(width, config)
        self.projector = Projector(width, self.reasoner.width, config)
        self.evidence = None
        if config.recall == "lookup":
            self.evidence = Evidence(len(self.reasoner.tokenizer), width, self.reasoner.width, config.feature_grid)
        self.map_projection = nn.Linear(width, self.reasoner.width)
        self.episode_head = nn.Linear(width, EPISODE_EMBEDDING_WIDTH)
        # The action tokens' rows of the vocabulary, kept apart so that they train while its tables stay frozen.
        self.action_embedding = nn.Embedding(1 + len(Action), self.reasoner.width)
        self.action_head = nn.Linear(self.reasoner.width, len(config.embodiment.actions))
        nn.init.normal_(self.action_embedding.weight, std=0.02)
        nn.init.normal_(self.action_head.weight, std=0.1 / self.reasoner.width**0.5)

        for part in self.children():
            if part is not self.reasoner:
                part.to(device)
        if not trainable:
            self.requires_grad_(False)
        self.train(trainable)

    @property
    def device(self) -> torch.device:
        return self.action_head.weight.device

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.semantic.eval()
        self.geometric.eval()
        return self

    def prepare_for_inference(self) -> Self:
        """Once the weights are final: compact a quantized model, or merge any other's adapters."""
        if self.reasoner.quantization:
            compact(self, self.device)
        else:
            self.reasoner.merge_adapters()
            self.config = replace(self.config, reasoner=replace(self.config.reasoner, lora_rank=0))
        return self

    @torch.no_grad()
    def encode(self, frames: Tensor) -> Features:
        """RGB frames, uint8 [F,H,W,3], through both frozen encoders at once."""
        frames = torch.as_tensor(frames)
        if frames.dtype != torch.uint8 or frames.ndim != 4 or frames.shape[3] != 3:
            raise ValueError(f"frames must be uint8 [F,H,W,3], got {frames.dtype} {list(frames.shape)}")
        frames = frames.to(self.device)
        return Features(self.semantic(frames), self.geometric(frames))

    def encode_episode(self, frames: Tensor | np.ndarray) -> Features:
        """`encode` for any number of frames, a few at a time. The result is on the CPU, and can be cached."""
        chunks = torch.as_tensor(frames).split(FRAMES_AT_ONCE)
        encoded = ([part.cpu() for part in self.encode(chunk)] for chunk in chunks)
        return Features(*map(torch.cat, zip(*encoded, strict=True)))

    def embed_actions(self, actions: Tensor) -> Tensor:
        return self.action_embedding(actions - NO_ACTION)

    def embed_maps(self, cognitive_maps: Tensor) -> Tensor:
        """What stands in place of [MAP]'s embedding."""
        return self.map_projection(normalize(cognitive_maps))

    def perceive(self, features: Features, steps: Tensor) -> tuple[Tensor, Tensor, Views]:
        """The frames of `steps` [F] as F' [F,N,D], as F' with its time code, and as the reasoner sees them."""
        if self.config.blind:
            features = Features(*map(torch.zeros_like, features))
        fused = self.fusion(features)
        frames = self.memory.stamp(fused, steps)
        views = self.projector(frames)
        if self.evidence is not None:
            views = views._replace(recall=self.evidence.cells(features.semantic, views.recall))
        return fused, frames, views

    def map(self, frames: Tensor, state: PoolState | None = None) -> tuple[Tensor, PoolState | None]:
        """Stamped frames [B,T,N,D] to m_t [B,T,D]. Without a map it is zero, so [MAP] is `map_projection`'s bias."""
        if not self.config.uses_map:
            return frames.new_zeros(*frames.shape[:2], self.width), state
        return self.memory(frames, state)

    def forward(self, episodes: Sequence[Episode]) -> Outputs:
        """Score every decision and question of `episodes`, whose features may be on any device."""
        packing = Packing(episodes, self.config, self.layout, self.text)
        parts = zip(*(episode.features for episode in episodes), strict=True)
        # Before autocast, which refuses to join float16 tensors when it casts to bfloat16.
        features = Features(*(torch.cat([frames.to(self.device) for frames in part]) for part in parts))
        with nullcontext() if self.dtype == torch.float32 else torch.autocast(self.device.type, self.dtype):
            return self._score(features, packing)

    def _score(self, features: Features, packing: Packing) -> Outputs:
        device = self.device
        fused, frames, views = self.perceive(features, packing.steps.to(device))
        # Detached, or the entropy term would shrink the features. It comes first because it may restart dead codes.
        atlas_fit = self.memory.atlas.vq_loss(normalize(fused.detach())) if self.config.uses_map else None

        cognitive_maps = self._cognitive_maps(frames, packing.lengths)
        tokens = packing.tokens(
            words=self.reasoner.embed(packing.words, device),
            actions=self.embed_actions(packing.previous_actions.to(device)),
            views=views,
            maps=self.embed_maps(cognitive_maps),
            evidence=self.evidence,
        )
        hidden = run_tree(
            self.reasoner, self.layout, tokens, packing.places, packing.rows, packing.read, self.config.tokens_per_pass
        )

        answer_lengths = [len(answer) for answer in packing.answers]
        decisions, answers = hidden.split([len(packing.targets), sum(answer_lengths)])
        at_map = [0, *accumulate(answer_lengths)][:-1]  # [MAP] is the token that predicts an answer's first
        return Outputs(
            action_logits=self.action_head(decisions.float()).float(),
            action_targets=packing.targets.to(device),
            answer_logits=self.reasoner.logits(answers),
            answer_targets=torch.tensor(list(chain(*packing.answers)), dtype=torch.long, device=device),
            answer_lengths=torch.tensor(answer_lengths, dtype=torch.long, device=device),
            questions=packing.questions,
            activated_maps=answers[at_map],
            cognitive_maps=cognitive_maps,
            frame_embeddings=self.episode_head(fused.mean(1)),
            episode_lengths=packing.lengths,
            atlas_fit=atlas_fit,
        )

    def _cognitive_maps(self, frames: Tensor, lengths: list[int]) -> Tensor:
        """m_t [F,D] for the frames [F,N,D] of several episodes. Pooling is causal, so padding at the end is unseen."""
        longest = max(lengths)
        real = (torch.arange(longest) < torch.tensor(lengths)[:, None]).flatten().nonzero()[:, 0].to(frames.device)
        padded = frames.new_zeros(len(lengths) * longest, *frames.shape[1:]).index_copy_(0, real, frames)
        maps, _ = self.map(padded.unflatten(0, (-1, longest)))
        return maps.flatten(0, 1).index_select(0, real)


def _usable(device: torch.device | str) -> torch.device:
    """Any device that this PyTorch has, tried before the minutes that loading may take."""
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:  # each kind of device fails in its own way
        raise ValueError(f"cannot use the device {str(device)!r}: {str(error).partition('. ')[0]}") from error
    return torch.device(device)

"""From encoder features to the dual memory: fusion, episodic memory and the cognitive map."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lasar.model.config import Grid, ModelConfig
from lasar.model.inputs import Features
from lasar_kernels import PoolState, episodic_pool
from lasar_kernels.nn import Atlas, AttentionPool

TIME_FREQUENCIES = 16  # from 1 down to about 1/1000 radian a step


class Fusion(nn.Module):
    """F' = F + CrossAttn(F, F_geo, F_geo), within each frame.

    Both inputs are normalised first, since pretrained encoders' scales differ a hundredfold. Queries and keys share a
    learned code for each cell, which starts each token off looking at the geometry of its own cell.
    """

    def __init__(self, width: int, geometric_width: int, config: ModelConfig) -> None:
        super().__init__()
        self.heads = config.heads
        self.cell_code = nn.Parameter(torch.randn(math.prod(config.feature_grid), width))
        self.query = nn.Linear(width, width)
        self.key_value = nn.Linear(geometric_width, 2 * width)
        self.output = nn.Linear(width, width)

    def forward(self, features: Features) -> Tensor:
        semantic, geometric = (normalize(part.float()) for part in features)
        key, value = self.key_value(geometric).chunk(2, dim=-1)
        inputs = (self.query(semantic) + self.cell_code, key + self.cell_code, value)
        query, key, value = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in inputs)
        attended = F.scaled_dot_product_attention(query, key, value)
        return semantic + self.output(attended.transpose(1, 2).flatten(2))


class SemanticsAlone(nn.Module):
    """F' = F: what stands in for `Fusion` in a model without geometry."""

    def forward(self, features: Features) -> Tensor:
        return normalize(features.semantic.float())


class PlainPool(nn.Module):
    """Attention pooling with no projections: each head has a learned query, and pools its own share of the width.

    Projections here or in the atlas's read soon learn to drown m_t in a constant, as the quickest way to shape the
    embedding of [MAP]. Without them, m_t stays a mixture of the codes that resemble what was seen.
    """

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.queries = nn.Parameter(torch.randn(heads, width) / width)

    def forward(self, frames: Tensor, state: PoolState | None = None) -> tuple[Tensor, PoolState]:
        pooled, state = episodic_pool(frames, self.queries, state=state)  # [B,T,heads,D]
        return pooled.unflatten(3, (len(self.queries), -1)).diagonal(dim1=2, dim2=3).mT.flatten(2), state


class Memory(nn.Module):
    """Episodic memory, pooled into z_t, and the atlas that turns z_t into the cognitive map m_t."""

    def __init__(self, width: int, config: ModelConfig) -> None:
        super().__init__()
        self.time = nn.Linear(2 * TIME_FREQUENCIES, width, bias=False)
        self.pool = (AttentionPool if config.map_projections else PlainPool)(width, config.heads)
        self.atlas = Atlas(width, config.atlas_codes, config.heads, project=config.map_projections)

    def stamp(self, fused: Tensor, steps: Tensor) -> Tensor:
        """Add the time code of `steps` [F] to frames [F,N,D]: pooling would otherwise ignore their order."""
        frequencies = torch.logspace(0, -3, TIME_FREQUENCIES, device=steps.device)
        angles = steps[:, None] * frequencies
        return fused + self.time(torch.cat([angles.sin(), angles.cos()], dim=1))[:, None]

    def forward(self, frames: Tensor, state: PoolState | None = None) -> tuple[Tensor, PoolState]:
        """Stamped frames [B,T,N,D] to m_t [B,T,D]."""
        context, state = self.pool(frames, state=state)
        return self.atlas(normalize(context)), state


class Views(NamedTuple):
    """Frames as the reasoner's tokens, at three resolutions: each is [F, cells, reasoner width]."""

    summary: Tensor
    detail: Tensor
    recall: Tensor


class Projector(nn.Module):
    """Stamped frames [F,N,D] to their `Views`.

    Position enters before the nonlinearity and pooling comes after it, so a coarse token can still say what was where.
    """

    pooling: Tensor

    def __init__(self, width: int, reasoner_width: int, config: ModelConfig) -> None:
        super().__init__()
        grids = (config.summary_grid, config.detail_grid, config.recall_grid)
        self.sizes = [math.prod(grid) for grid in grids]
        self.expand = nn.Linear(width, reasoner_width)
        self.cell_code = nn.Parameter(0.5 * torch.randn(math.prod(config.feature_grid), reasoner_width))
        self.output = nn.Linear(reasoner_width, reasoner_width, bias=False)
        self.token_code = nn.Parameter(0.02 * torch.randn(sum(self.sizes), reasoner_width))
        pooling = torch.cat([_pooling_matrix(config.feature_grid, grid) for grid in grids])
        self.register_buffer("pooling", pooling, persistent=False)

    def forward(self, frames: Tensor) -> Views:
        cells = F.gelu(self.expand(frames) + self.cell_code)
        tokens = self.output(torch.bmm(self.pooling.expand(len(cells), -1, -1), cells)) + self.token_code
        return Views(*tokens.split(self.sizes, dim=1))


def normalize(x: Tensor) -> Tensor:
    """Zero mean and unit variance over the last dimension."""
    return F.layer_norm(x, x.shape[-1:])


def _pooling_matrix(source: Grid, target: Grid) -> Tensor:
    """Average pooling as a matrix [target cells, source cells]."""
    cells = torch.eye(math.prod(source)).unflatten(1, source)
    return F.adaptive_avg_pool2d(cells, target).flatten(1).T

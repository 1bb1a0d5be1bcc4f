"""VGGT's aggregator as a geometric encoder. The `vggt` package is an optional install."""

from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from transformers.initialization import no_init_weights

from lasar.model.config import Preprocessing

VGGT_1B = {"img_size": 518, "patch_size": 14, "embed_dim": 1024, "depth": 24, "num_heads": 16}
VGGT_PREPROCESSING = Preprocessing((518, 518))  # the aggregator normalises for itself


class VggtBackbone(nn.Module):
    """Pixels [B,3,H,W] in [0, 1] to the aggregator's last feature map [B, 2 × embed_dim, h, w].

    VGGT attends across all the frames of a sequence, so each frame here is a sequence of its own. The aggregator's
    `forward` waits for the GPU in every block, which rules out a CUDA graph, and keeps all 24 layers' outputs. This one
    drives the same blocks without either.
    """

    def __init__(self, **architecture: Any) -> None:
        super().__init__()
        try:
            from vggt.models.aggregator import Aggregator
        except ModuleNotFoundError as error:
            command = "pip install --no-deps git+https://github.com/facebookresearch/vggt"
            raise ModuleNotFoundError(f"the VGGT encoder needs its package: {command}") from error
        self.aggregator = Aggregator(**architecture)
        self.width = 2 * self.aggregator.camera_token.shape[-1]
        for block in (*self.aggregator.frame_blocks, *self.aggregator.global_blocks):
            block.attn.rope = _Rotate()

    @classmethod
    def from_pretrained(cls, name: str, architecture: dict[str, Any]) -> "VggtBackbone":
        """Read the aggregator's weights, and none of the heads', from a hub name or folder."""
        with no_init_weights():
            backbone = cls(**architecture)
        file = Path(name, "model.safetensors") if Path(name).is_dir() else hf_hub_download(name, "model.safetensors")
        try:
            with safe_open(file, "pt") as weights:
                backbone.load_state_dict({key: weights.get_tensor(key) for key in backbone.state_dict()})
        except SafetensorError as error:
            raise ValueError(f"{file} does not hold VGGT's weights: {error}") from error
        return backbone

    def forward(self, pixels: Tensor) -> Tensor:
        vggt = self.aggregator
        rows, columns = (side // vggt.patch_size for side in pixels.shape[2:])
        patches = vggt.patch_embed((pixels - vggt._resnet_mean[0]) / vggt._resnet_std[0])
        if isinstance(patches, dict):
            patches = patches["x_norm_patchtokens"]
        special = torch.cat([vggt.camera_token[:, 0], vggt.register_token[:, 0]], dim=1)  # those of a first frame
        tokens = torch.cat([special.expand(len(pixels), -1, -1), patches], dim=1)

        rotation = self._rotation(rows, columns, tokens)
        for frame_block, global_block in zip(vggt.frame_blocks, vggt.global_blocks, strict=True):
            within_frame = frame_block(tokens, pos=rotation)
            tokens = global_block(within_frame, pos=rotation)
        patches = torch.cat([within_frame, tokens], dim=-1)[:, vggt.patch_start_idx :]
        return patches.unflatten(1, (rows, columns)).permute(0, 3, 1, 2)

    def _rotation(self, rows: int, columns: int, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Cosines and signed sines [tokens, axis, pair member, frequency] of VGGT's 2-D rotary embedding."""
        vggt = self.aggregator
        quarter = vggt.frame_blocks[0].attn.head_dim // 4
        cell = torch.arange(rows * columns, device=tokens.device)
        coordinates = torch.stack([cell // columns, cell % columns], dim=1) + 1  # 0 is for the special tokens
        coordinates = nn.functional.pad(coordinates, (0, 0, vggt.patch_start_idx, 0))
        frequencies = torch.logspace(0, 1 / quarter - 1, quarter, base=vggt.rope.base_frequency, device=tokens.device)
        angles = coordinates[..., None] * frequencies
        angles = torch.stack([-angles, angles], dim=2)
        return angles.cos().to(tokens.dtype), angles.sin().to(tokens.dtype)


class _Rotate(nn.Module):
    """Stands in for a block's rotary embedding, and takes the finished rotation in place of positions."""

    def forward(self, heads: Tensor, rotation: tuple[Tensor, Tensor]) -> Tensor:
        cos, sin = rotation
        pairs = heads.unflatten(-1, (2, 2, -1))
        return torch.addcmul(pairs * cos, pairs.flip(-2), sin).flatten(-3)

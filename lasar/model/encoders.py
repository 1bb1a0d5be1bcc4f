"""The two frozen encoders: RGB frames in, a grid of features out, each frame on its own."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from PIL.Image import Resampling
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel, AutoModelForDepthEstimation, ImageProcessingMixin
from transformers.initialization import no_init_weights

from lasar.model import flash
from lasar.model.config import EncoderConfig, Grid, Preprocessing
from lasar.model.pretrained import read_pretrained, read_pretrained_config
from lasar.model.tiny_encoder import TinyEncoder
from lasar.model.vggt import VGGT_1B, VGGT_PREPROCESSING, VggtBackbone

_DEPTH_MODELS = ("depth_anything", "prompt_depth_anything", "dpt")


class VisionTransformer(nn.Module):
    """A Transformers ViT (SigLIP, DINOv2 and their kin) that returns its last patch tokens as a feature map."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.width = model.config.hidden_size

    def forward(self, pixels: Tensor) -> Tensor:
        rows, columns = (side // self.model.config.patch_size for side in pixels.shape[2:])
        patches = self.model(pixel_values=pixels).last_hidden_state[:, -rows * columns :]  # class and registers lead
        return patches.unflatten(1, (rows, columns)).permute(0, 3, 1, 2)


class Encoder(nn.Module):
    """Preprocessing, a backbone and pooling: uint8 frames [B,H,W,3] to features [B, cells of `grid`, width].

    `config` describes the encoder in full, with its architecture and preprocessing in place of a name.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, config: EncoderConfig, grid: Grid, dtype: torch.dtype) -> None:
        super().__init__()
        backbone, self.config = _pretrained(config, dtype) if config.name else (_random(config), config)
        assert self.config.preprocessing is not None
        self.backbone = backbone.to(dtype).requires_grad_(False).eval()
        self.preprocessing = self.config.preprocessing
        self.width: int = backbone.width
        self.grid = grid
        self.dtype = dtype
        for name in ("mean", "std"):
            levels = 255 * torch.tensor(getattr(self.preprocessing, name)).repeat(self.preprocessing.size[1])
            self.register_buffer(name, levels, persistent=False)

    def preprocess(self, frames: Tensor) -> Tensor:
        pixels = frames.permute(0, 3, 1, 2).float()
        if pixels.shape[2:] != self.preprocessing.size:
            pixels = F.interpolate(pixels, self.preprocessing.size, mode=self.preprocessing.resample, antialias=True)
            pixels = pixels.clamp(0, 255)  # bicubic overshoots
        # By whole rows of pixels: broadcasting over three channels at a time is many times slower.
        rows = (pixels.permute(0, 2, 3, 1).flatten(2) - self.mean).div_(self.std)
        return rows.unflatten(2, (-1, 3)).permute(0, 3, 1, 2).to(self.dtype)

    def forward(self, frames: Tensor) -> Tensor:
        with flash.for_full_attention(frames.device):
            features = self.backbone(self.preprocess(frames))
        return F.adaptive_avg_pool2d(features, self.grid).flatten(2).transpose(1, 2).contiguous()

    def compress(self) -> None:
        """Hold the linear layers' weights in 8 bits."""
        for name in [name for name, layer in self.named_modules() if type(layer) is nn.Linear]:
            self.set_submodule(name, CompressedLinear(self.get_submodule(name)))


class CompressedLinear(nn.Module):
    """A frozen linear layer whose weights rest in int8, with one scale a row. Its `state_dict` is a plain layer's.

    bitsandbytes' int8 layer waits for the GPU, which rules out a CUDA graph, and its NF4 is far coarser than this.
    """

    levels: Tensor
    scale: Tensor

    def __init__(self, linear: Any) -> None:
        super().__init__()
        levels, scale = _to_levels(linear.weight.detach())
        self.register_buffer("levels", levels, persistent=False)
        self.register_buffer("scale", scale, persistent=False)
        self.bias = linear.bias

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.levels * self.scale, self.bias)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "weight"] = self.levels.cpu() * self.scale.cpu()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        levels, scale = _to_levels(state_dict.pop(prefix + "weight").to(self.scale.dtype))
        self.levels.copy_(levels)
        self.scale.copy_(scale)
        super()._load_from_state_dict(state_dict, prefix, *arguments)


def _to_levels(weight: Tensor) -> tuple[Tensor, Tensor]:
    # A row's extreme maps exactly to -128, so compressing saved weights a second time changes nothing.
    scale = weight.gather(1, weight.abs().argmax(1, keepdim=True)) / -128
    return (weight.float() / scale).nan_to_num().round().clamp(-128, 127).to(torch.int8), scale


def _random(config: EncoderConfig) -> Any:
    assert config.architecture is not None
    if config.kind == "transformers":
        return VisionTransformer(AutoModel.from_config(AutoConfig.for_model(**config.architecture)))
    return {"tiny": TinyEncoder, "vggt": VggtBackbone}[config.kind](**config.architecture)


def _pretrained(config: EncoderConfig, dtype: torch.dtype) -> tuple[Any, EncoderConfig]:
    assert config.name is not None
    if config.kind == "vggt":
        preprocessing = config.preprocessing or VGGT_PREPROCESSING
        described = replace(config, name=None, architecture=VGGT_1B, preprocessing=preprocessing)
        return VggtBackbone.from_pretrained(config.name, VGGT_1B), described

    whole = read_pretrained_config(config.name)
    if whole.model_type in _DEPTH_MODELS and whole.backbone_config is not None:
        # Its geometry lies in a fine-tuned DINOv2; the head only decodes that into one channel.
        source = read_pretrained(AutoModelForDepthEstimation, config.name, dtype=dtype).backbone
    else:
        source = read_pretrained(AutoModel, config.name, dtype=dtype)
        source = getattr(source, "vision_model", source)
    if "patch_size" not in source.config.to_dict() or "num_patches" in source.config.to_dict():
        raise ValueError(
            f"{config.name} is a {whole.model_type}, and an encoder must be a vision transformer of fixed resolution, "
            "such as SigLIP, DINOv2 or Depth Anything"
        )
    # SigLIP's pooling head is left out, since only patch tokens are read.
    architecture = source.config.to_diff_dict() | {"model_type": source.config.model_type, "vision_use_head": False}
    preprocessing = config.preprocessing or _published_preprocessing(config.name)
    described = replace(config, name=None, architecture=architecture, preprocessing=preprocessing)
    with no_init_weights():
        backbone = _random(described)
    weights = source.state_dict()
    backbone.model.load_state_dict({key: weights[key] for key in backbone.model.state_dict()})
    return backbone, described


def _published_preprocessing(name: str) -> Preprocessing:
    """What the model's own processor does, read from its settings: the processor itself may need torchvision."""
    published, _ = ImageProcessingMixin.get_image_processor_dict(name)
    try:
        size = published["crop_size" if published.get("do_center_crop") else "size"]
        if isinstance(size, int):
            size = {"shortest_edge": size}
        height, width = (size.get(side) or size["shortest_edge"] for side in ("height", "width"))
        normalises = published.get("do_normalize", True)
        levels = (published["image_mean"], published["image_std"]) if normalises else ([0.0] * 3, [1.0] * 3)
    except KeyError as error:
        raise ValueError(f"the image processor of {name} has no {error}: set the encoder's preprocessing") from None
    white = 255 * (published.get("rescale_factor", 1 / 255) if published.get("do_rescale", True) else 1)
    mean, std = ((red / white, green / white, blue / white) for red, green, blue in levels)
    return Preprocessing(
        size=(height, width),
        mean=mean,
        std=std,
        resample="bilinear" if published.get("resample") == Resampling.BILINEAR else "bicubic",
    )

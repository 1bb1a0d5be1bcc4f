"""The pretrained presets as bare architectures, so that they build at full size with random weights and no network."""

from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from lasar.model import PAPER, SLIM, EncoderConfig, ModelConfig, Preprocessing, ReasonerConfig
from lasar.model.vggt import VGGT_1B, VGGT_PREPROCESSING

INSTRUCTION = "Walk past the sofa, turn left into the kitchen, go around the table and stop beside the sink. " * 2
QUESTION = "What colour was the chair that you passed in the first room?"
OPTIONS = ("red", "dark blue", "green", "light grey")


def _transformer(width: int, mlp_width: int, layers: int, heads: int) -> dict[str, Any]:
    return {
        "hidden_size": width,
        "intermediate_size": mlp_width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
    }


def _vit(family: str, size: int, patch: int, shape: dict[str, Any]) -> EncoderConfig:
    architecture = {"model_type": family, "image_size": size, "patch_size": patch, "vision_use_head": False}
    return EncoderConfig(architecture=architecture | shape, preprocessing=Preprocessing((size, size)))


def _qwen2(shape: dict[str, Any], shared_heads: int, vocabulary: int, tied: bool) -> ReasonerConfig:
    sizes = {"num_key_value_heads": shared_heads, "vocab_size": vocabulary, "tie_word_embeddings": tied}
    architecture = shape | sizes | {"model_type": "qwen2", "rope_theta": 1e6}
    return ReasonerConfig(architecture=architecture, vocabulary=(INSTRUCTION, QUESTION, *OPTIONS))


ARCHITECTURES = {
    "slim": replace(
        SLIM,
        semantic=_vit("siglip_vision_model", 224, 16, _transformer(768, 3072, 12, 12)),
        geometric=_vit("dinov2", 518, 14, _transformer(384, 1536, 12, 6)),
        reasoner=_qwen2(_transformer(896, 4864, 24, 14), 2, 151_936, tied=True),
    ),
    "paper": replace(
        PAPER,
        semantic=_vit("siglip_vision_model", 384, 14, _transformer(1152, 4304, 27, 16)),
        geometric=EncoderConfig(kind="vggt", architecture=VGGT_1B, preprocessing=VGGT_PREPROCESSING),
        reasoner=_qwen2(_transformer(3584, 18_944, 28, 28), 4, 152_064, tied=False),
    ),
}


def buildable() -> list[str]:
    """The presets that this installation can build. It says so if that leaves one out."""
    if find_spec("vggt"):
        return list(ARCHITECTURES)
    print("paper is left out: it needs the vggt package, and `lasar doctor` says how to install it")
    return ["slim"]


def shrunken(config: ModelConfig) -> ModelConfig:
    """The same families of networks, small enough to rehearse with on a CPU."""
    shape = _transformer(64, 128, 2, 2)

    def small(encoder: EncoderConfig) -> EncoderConfig:
        vggt = {"embed_dim": 64, "depth": 1, "num_heads": 2, "patch_embed": "conv"}
        changes = vggt if encoder.kind == "vggt" else shape | {"image_size": 112}
        architecture = (encoder.architecture or {}) | changes
        return replace(encoder, architecture=architecture, preprocessing=Preprocessing((112, 112)))

    reasoner = (config.reasoner.architecture or {}) | shape | {"num_key_value_heads": 1, "vocab_size": 256}
    return replace(
        config,
        semantic=small(config.semantic),
        geometric=small(config.geometric),
        reasoner=replace(config.reasoner, architecture=reasoner),
        feature_grid=(4, 4),
        detail_grid=(4, 4),
        recall_grid=(2, 2),
        trunk_steps=16,
        tokens_per_pass=1024,
    )

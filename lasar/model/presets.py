"""The pretrained presets. Swap a part with `dataclasses.replace`."""

from lasar.model.config import EncoderConfig, ModelConfig, ReasonerConfig

SLIM = ModelConfig(
    semantic=EncoderConfig("google/siglip-base-patch16-224"),
    geometric=EncoderConfig("depth-anything/Depth-Anything-V2-Small-hf"),
    reasoner=ReasonerConfig("Qwen/Qwen2.5-0.5B-Instruct"),
)

PAPER = ModelConfig(
    semantic=EncoderConfig("google/siglip-so400m-patch14-384"),
    geometric=EncoderConfig("facebook/VGGT-1B", kind="vggt"),
    reasoner=ReasonerConfig("Qwen/Qwen2-7B"),
    tokens_per_pass=8192,
)

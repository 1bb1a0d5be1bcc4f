"""The `tiny` preset: small enough to train from scratch on a CPU in minutes."""

from collections.abc import Iterable

from lasar.embodiment import Embodiment
from lasar.model.config import EncoderConfig, LossConfig, ModelConfig, Preprocessing, ReasonerConfig


def tiny(vocabulary: Iterable[str], embodiment: Embodiment) -> ModelConfig:
    """`vocabulary` holds words or whole texts; any other word reads as unknown."""
    pixels = Preprocessing((64, 64), mean=(0.5, 0.5, 0.5), std=(0.25, 0.25, 0.25), resample="bilinear")
    return ModelConfig(
        semantic=EncoderConfig(kind="tiny", architecture={"widths": [16, 32, 64]}, preprocessing=pixels),
        geometric=EncoderConfig(kind="tiny", architecture={"widths": [8, 16, 32]}, preprocessing=pixels),
        reasoner=ReasonerConfig(
            architecture={
                "model_type": "qwen2",
                "hidden_size": 96,
                "intermediate_size": 192,
                "num_hidden_layers": 3,
                "num_attention_heads": 3,
                "num_key_value_heads": 3,
                "tie_word_embeddings": True,
            },
            vocabulary=tuple(vocabulary),
        ),
        embodiment=embodiment,
        loss=LossConfig(queue_size=1024),
        dtype="float32",
        feature_grid=(4, 4),
        detail_grid=(2, 4),
        summary_grid=(1, 1),
        recall_grid=(1, 2),
        trunk_steps=96,
        recall_frames=8,
        max_instruction_tokens=128,
        max_question_tokens=128,
        max_answer_tokens=6,
    )

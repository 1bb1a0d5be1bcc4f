"""The `tiny` preset: small enough to train from scratch on a CPU in minutes."""

from collections.abc import Iterable

from lasar.embodiment import Embodiment
from lasar.model.config import EncoderConfig, LossConfig, ModelConfig, Preprocessing, ReasonerConfig

# Both end in one row of 8 vertical strips: in a house, what matters about a thing's place in the frame is its bearing.
SEMANTIC = {"widths": [32, 64, 64, 64, 64], "strides": [[4, 4], [2, 2], [1, 1], [2, 1], [4, 1]]}
GEOMETRIC = {"widths": [16, 24, 32, 32], "strides": [[4, 4], [2, 2], [2, 1], [4, 1]]}


def tiny(vocabulary: Iterable[str], embodiment: Embodiment) -> ModelConfig:
    """`vocabulary` holds words or whole texts; any other word reads as unknown."""
    pixels = Preprocessing((64, 64), mean=(0.5, 0.5, 0.5), std=(0.25, 0.25, 0.25), resample="bilinear")
    return ModelConfig(
        semantic=EncoderConfig(kind="tiny", architecture=SEMANTIC, preprocessing=pixels),
        geometric=EncoderConfig(kind="tiny", architecture=GEOMETRIC, preprocessing=pixels),
        reasoner=ReasonerConfig(
            architecture={
                "model_type": "qwen2",
                "hidden_size": 64,
                "intermediate_size": 128,
                "num_hidden_layers": 3,
                "num_attention_heads": 2,
                "num_key_value_heads": 2,
                "tie_word_embeddings": False,
                # Slow rotation leaves most of a head free to match a word with a frame, however far apart they are.
                "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
            },
            vocabulary=tuple(vocabulary),
        ),
        embodiment=embodiment,
        loss=LossConfig(qa_weight=2.0, queue_size=1024),  # a question falls on one step in 13
        dtype="float32",
        heads=2,
        feature_grid=(1, 8),
        detail_grid=(1, 4),
        summary_grid=(1, 1),
        recall_grid=(1, 8),
        action_token=False,
        trunk_steps=96,
        recall_frames=32,
        recall="lookup",
        max_instruction_tokens=128,
        max_question_tokens=256,
        max_answer_tokens=6,
    )

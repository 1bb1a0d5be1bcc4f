"""A model whose limits a dozen steps overrun, and random episodes for it."""

import torch

from lasar import Embodiment
from lasar.model import NO_ACTION, Episode, Lasar, ModelConfig, Question, Stream
from lasar.model.config import EncoderConfig, LossConfig, Preprocessing, ReasonerConfig

VOCABULARY = ("go to the kitchen and stop", "which room is this? what colour was the sofa?", "living red dark blue")
COLOURS = ("red", "dark blue", "blue")
SIDE = 16
LOOKUP = {"recall": "lookup", "recall_grid": (4, 4)}


def small_config(lora_rank=0, reasoner=None, **changes):
    encoder = EncoderConfig(kind="tiny", architecture={"widths": [8, 16]}, preprocessing=Preprocessing((SIDE, SIDE)))
    architecture = {
        "model_type": "qwen2",
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "initializer_range": 0.1,  # large enough that every token matters to the outputs
    }
    settings = {
        "semantic": encoder,
        "geometric": encoder,
        "reasoner": ReasonerConfig(None, architecture | (reasoner or {}), VOCABULARY, lora_rank),
        "loss": LossConfig(queue_size=16),
        "embodiment": Embodiment(image_height=SIDE, image_width=SIDE),
        "dtype": "float32",
        "heads": 2,
        "atlas_codes": 8,
        "feature_grid": (4, 4),
        "detail_grid": (4, 4),
        "summary_grid": (1, 2),
        "recall_grid": (2, 1),
        "trunk_steps": 5,
        "recall_frames": 4,
        "max_instruction_tokens": 12,
        "max_answer_tokens": 4,
    }
    return ModelConfig(**settings | changes)


def small_model(config=None, **options):
    torch.manual_seed(0)
    return Lasar(config or small_config(), **options).eval()


def random_frames(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(256, (count, SIDE, SIDE, 3), dtype=torch.uint8, generator=generator)


def random_episode(model, steps, seed=0, instruction="go to the kitchen"):
    """With the frames of `random_frames(steps, seed)`, a stray action, an action-free frame and three questions."""
    generator = torch.Generator().manual_seed(seed)
    actions, targets = torch.randint(4, (2, steps), generator=generator)
    actions[steps // 2] = targets[steps // 2] = NO_ACTION
    labels = {"template": "colour", "key": "colour of sofa", "region": f"room {seed}"}
    questions = [
        Question(steps - 1, "what colour was the sofa?", COLOURS[seed % 2], COLOURS, **labels),
        Question(0, "which room is this?", "living room", key="room", template="room", region=f"room {seed}"),
        Question(steps // 2, "what colour was the sofa?", COLOURS[seed % 2], **labels),
    ]
    return Episode(model.encode(random_frames(steps, seed)), actions, targets, instruction, questions)


def streamed_logits(model, steps=8, **options):
    stream = Stream(model, **options)
    stream.reset(0, "go to the kitchen")
    return torch.cat([stream.step(frame[None], [step % 4]) for step, frame in enumerate(random_frames(steps))])

"""The presets' GPU memory, calculated from their shapes on the meta device. Nothing here is measured."""

import argparse
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from accelerate import init_empty_weights
from torch import Tensor, nn

from benchmarks.model import EPISODE_QUESTIONS, EPISODE_STEPS, LORA_RANK
from benchmarks.model_presets import ARCHITECTURES, buildable
from lasar.model import Lasar, ModelConfig

BF16, FP32 = 2, 4
NF4 = 1 / 2 + 1 / 64 + FP32 / (64 * 256)  # bytes a weight: its own, an 8-bit scale for 64, and those scales' scales
CUDA_CONTEXT = 0.9e9  # with its libraries: an allowance, from 0.81 to 0.91 GB seen on an H100
SLACK = 0.08  # of the tensors' bytes, for the gaps in PyTorch's blocks: an allowance, from 2 to 12% seen there
TEXT_TOKENS = 64  # of a training instruction, or a question with its options and answer

CARD = "the card, with slack and CUDA's context"

Budget = dict[str, float]  # bytes


def build(config: ModelConfig, trainable: bool) -> Lasar:
    # Not `torch.device("meta")`: VGGT reads numbers from tensors that it makes while it builds.
    with init_empty_weights():
        model = Lasar(config, device="meta", trainable=trainable)
    model.reasoner.lm.tie_weights()  # which moving each weight there has undone
    return model


def inference(config: ModelConfig, nf4: bool) -> Budget:
    """One stream. Its peak is the longest question that the model accepts, after the trunk has filled."""
    model = build(config, trainable=False)
    lm, layout, shape = model.reasoner.lm, model.layout, model.reasoner.lm.config
    encoders = nn.ModuleList([model.semantic, model.geometric])
    tables = _bytes({lm.get_input_embeddings().weight, lm.get_output_embeddings().weight})
    layers, encoder_layers = _linear_weights(lm.base_model), _linear_weights(encoders)
    trunk = 1 + config.max_instruction_tokens + layout.trunk_steps * layout.step_length
    question = _question_tokens(config, config.max_question_tokens)
    group = shape.num_attention_heads // shape.num_key_value_heads
    return _with_allowances(
        {
            "reasoner's layers": _bytes(lm.parameters()) - tables - nf4 * (BF16 - NF4) * layers,
            "vocabulary tables": 0 if nf4 and not shape.tie_word_embeddings else tables,
            "encoders": _bytes(encoders.parameters()) - nf4 * (BF16 - 1) * encoder_layers,
            "fusion, memory and heads": _bytes({*model.parameters()} - {*lm.parameters(), *encoders.parameters()}),
            "keys and values": (trunk + layout.decision_length) * _cache_bytes(model),
            "a question's copy of them": (trunk + question) * _cache_bytes(model),
            "its mask": BF16 * group * question * (trunk + question),
            "its activations": BF16 * shape.intermediate_size * (3 * question + nf4 * shape.hidden_size),
        }
    )


def training(config: ModelConfig) -> Budget:
    """One episode with LoRA, gradient checkpointing and AdamW. The encoders are on the device too."""
    model = build(replace(config, reasoner=replace(config.reasoner, lora_rank=LORA_RANK)), trainable=True)
    layout, shape = model.layout, model.reasoner.lm.config
    trunk = TEXT_TOKENS + EPISODE_STEPS * layout.step_length
    tokens = trunk + EPISODE_STEPS * layout.decision_length + EPISODE_QUESTIONS * _question_tokens(config, TEXT_TOKENS)
    trained = _bytes(value for value in model.parameters() if value.requires_grad)
    # Kept for the backward pass, for each cell of a frame: by fusion and memory, and by the projector.
    cell = BF16 * (2 * model.geometric.width + 12 * model.width + 4 * shape.hidden_size)
    # Recomputed, for each token of a pass: the MLP's four tensors with two gradients, and a dozen around attention.
    layer = BF16 * (6 * shape.intermediate_size + 12 * shape.hidden_size)
    return _with_allowances(
        {
            "frozen weights": _bytes(model.parameters()) - trained,
            "trained weights, gradients and AdamW": 4 * trained,
            f"each layer's input, for {tokens:,} tokens": BF16 * tokens * shape.hidden_size * shape.num_hidden_layers,
            "one layer recomputed": min(tokens, config.tokens_per_pass) * layer,
            "the frames' activations": EPISODE_STEPS * math.prod(config.feature_grid) * cell,
        }
    )


def _with_allowances(tensors: Budget) -> Budget:
    total = sum(tensors.values())
    return tensors | {"all tensors": total, CARD: (1 + SLACK) * total + CUDA_CONTEXT}


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def _linear_weights(module: nn.Module) -> int:
    return sum(layer.weight.numel() for layer in module.modules() if type(layer) is nn.Linear)


def _cache_bytes(model: Lasar) -> int:
    """Of one token's keys and values in all layers."""
    return sum(2 * BF16 * layer.self_attn.k_proj.out_features for layer in model.reasoner.lm.base_model.layers)


def _question_tokens(config: ModelConfig, words: int) -> int:
    return config.recall_frames * math.prod(config.recall_grid) + math.prod(config.detail_grid) + words + 1


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.model_budget", description=__doc__)
    parser.add_argument("--preset", nargs="+", choices=ARCHITECTURES, help="default: both")
    for preset in parser.parse_args(arguments).preset or buildable():
        config = ARCHITECTURES[preset]
        for name, budget in {
            "bf16 inference": inference(config, nf4=False),
            "NF4 inference": inference(config, nf4=True),
            f"LoRA training on {EPISODE_STEPS} steps": training(config),
        }.items():
            print(f"\n{preset}, {name} (calculated)")
            print(*(f"{size / 1e9:8.2f} GB  {part}" for part, size in budget.items()), sep="\n")


if __name__ == "__main__":
    main()

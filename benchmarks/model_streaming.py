"""Whether a step's time and memory grow with the episode, and what re-encoding 8 frames would cost in its place."""

import argparse
import statistics
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle
from unittest.mock import patch

import psutil
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from benchmarks.model import EARLY_STEP, random_frames
from benchmarks.model_presets import ARCHITECTURES, INSTRUCTION, OPTIONS, QUESTION, shrunken
from benchmarks.roofline import describe
from benchmarks.timing import sample_ms
from lasar.devices import choose_device
from lasar.model import SLIM, EncoderConfig, Lasar, ReasonerConfig, Stream

SAMPLED_FRAMES, STEPS_A_QUESTION = 8, 100
SMALL_PRETRAINED = replace(
    SLIM,
    geometric=EncoderConfig("facebook/dinov2-small"),
    reasoner=ReasonerConfig("HuggingFaceTB/SmolLM2-135M-Instruct"),
)


def causal(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """The baselines' attention: PyTorch's own, with no mask."""
    heads_first = (part.transpose(1, 2) for part in (query, key, value))
    return F.scaled_dot_product_attention(*heads_first, is_causal=True, scale=scale, enable_gqa=True).transpose(1, 2)


@torch.no_grad()
def reencoding_step(model: Lasar, frames: Tensor) -> Tensor:
    """Other navigators' decision: sampled frames through the encoders, then all of them through the reasoner."""
    words = model.reasoner.embed(model.text.instruction(INSTRUCTION), model.device)
    tokens = torch.cat([words, model.projector(model.fusion(model.encode(frames))).detail.flatten(0, 1)])
    positions = torch.arange(len(tokens), device=model.device)
    return model.action_head(model.reasoner(tokens[None], positions[None], causal)[:, -1].float())


def measure_time(model: Lasar, late_step: int, rounds: int) -> dict[str, float]:
    """Medians, with the three kinds of step taking turns so that a busy machine slows them alike."""
    frames = random_frames(model.config, SAMPLED_FRAMES)
    early, late = Stream(model), Stream(model)
    # The encoders keep no state, so the untimed steps skip them.
    with patch.object(model, "encode", return_value=model.encode(frames[:1])):
        for stream, steps in ((early, EARLY_STEP), (late, late_step)):
            stream.reset(0, INSTRUCTION)
            for step in range(steps):
                stream.observe(frames[:1], [step % 4])
    calls = {
        f"ms at step {EARLY_STEP}": lambda: early.step(frames[:1], [1]),
        f"ms at step {late_step}": lambda: late.step(frames[:1], [1]),
        f"ms to re-encode {SAMPLED_FRAMES} frames": lambda: reencoding_step(model, frames),
    }
    samples = [[sample_ms(call, model.device) for call in calls.values()] for _ in range(1 + rounds)]
    early_ms, late_ms, reencoding_ms = times = [statistics.median(column) for column in zip(*samples[1:], strict=True)]
    ratios = {"late step over early": late_ms / early_ms, "re-encoding over late step": reencoding_ms / late_ms}
    return dict(zip(calls, times, strict=True)) | ratios


def measure_memory(model: Lasar, steps: int) -> dict[str, float]:
    """The whole process's resident memory, or PyTorch's on a GPU, after each tenth of an episode with questions."""
    stream, figures = Stream(model), {}
    stream.reset(0, INSTRUCTION)
    for step, frame in zip(range(1, steps + 1), cycle(random_frames(model.config, 8))):
        stream.step(frame[None], [step % 4])
        if step % STEPS_A_QUESTION == 0:
            stream.ask(0, QUESTION, OPTIONS)
        if step % max(steps // 10, 1) == 0:
            on_gpu = model.device.type == "cuda"
            held = torch.cuda.memory_reserved(model.device) if on_gpu else psutil.Process().memory_info().rss
            figures[f"MB at step {step}"] = held / 1e6
    return figures


def main(arguments: Sequence[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.model_streaming", description=__doc__)
    parser.add_argument("measure", choices=("time", "memory"))
    parser.add_argument("--steps", type=int, help="the episode's length (default: 500 for time, 5,000 for memory)")
    parser.add_argument("--rounds", type=int, default=7, help="timings of each kind of step")
    parser.add_argument("--shrunken", action="store_true", help="small random networks, in place of pretrained ones")
    parser.add_argument("--device")
    options = parser.parse_args(arguments)

    transformers.logging.disable_progress_bar()
    device = choose_device(options.device)
    small = replace(shrunken(ARCHITECTURES["slim"]), trunk_steps=SLIM.trunk_steps)
    model = Lasar(small if options.shrunken else SMALL_PRETRAINED, device=device, trainable=False)
    if options.measure == "time":
        figures = measure_time(model, options.steps or 500, options.rounds)
    else:
        figures = measure_memory(model, options.steps or 5000)
    print(describe(device)["name"])
    print(*(f"{value:10.2f}  {name}" for name, value in figures.items()), sep="\n")
    return figures


if __name__ == "__main__":
    main()

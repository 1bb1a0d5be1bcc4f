"""Training by one pass an episode, against one pass a step over 8 sampled frames, as other LLM navigators train.

Both sides have the same networks, LoRA adapters, cached features and tokens a frame, and score the same decisions.
The baseline gets PyTorch's plain causal attention and the fastest of its batch sizes. It is not charged for gradient
checkpointing, which its short sequences can do without, nor for the memory, the auxiliary losses or the optimizer.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from benchmarks.model_presets import INSTRUCTION
from benchmarks.model_streaming import SAMPLED_FRAMES, SMALL_PRETRAINED, causal
from benchmarks.roofline import describe
from lasar.devices import choose_device
from lasar.model import Episode, Features, Lasar
from lasar.training.loop import Trainer


def sampled_frames(step: int) -> Tensor:
    """The current frame and 7 earlier ones, evenly spread. A young episode gives all that it has, and no padding."""
    return torch.linspace(0, step, min(step + 1, SAMPLED_FRAMES)).round().long()


def baseline_pass(model: Lasar, episode: Episode, steps: Sequence[int], past_view: str) -> None:
    """Forward and backward on `steps` with equally many frames: instruction, past frames, current frame, action."""
    with torch.autocast(model.device.type, model.dtype, enabled=model.dtype != torch.float32):
        chosen = torch.cat([sampled_frames(step) for step in steps])
        views = model.projector(model.fusion(Features(*(part[chosen].to(model.device) for part in episode.features))))
        past = getattr(views, past_view).unflatten(0, (len(steps), -1))[:, :-1].flatten(1, 2)
        current = views.detail.unflatten(0, (len(steps), -1))[:, -1]
        words = model.reasoner.embed(model.text.instruction(episode.instruction), model.device)
        tokens = torch.cat([words.expand(len(steps), -1, -1), past, current], dim=1)
        hidden = model.reasoner(tokens, torch.arange(tokens.shape[1], device=model.device)[None], causal)
        targets = episode.targets[list(steps)].to(model.device)
        loss = F.cross_entropy(model.action_head(hidden[:, -1].float()), targets, reduction="sum")
    loss.backward()


def random_episode(model: Lasar, length: int) -> Episode:
    cells = model.config.feature_grid[0] * model.config.feature_grid[1]
    widths = model.semantic.width, model.geometric.width
    features = Features(*(torch.randn(length, cells, width, dtype=model.dtype) for width in widths))
    actions = torch.arange(length) % 4
    return Episode(features, actions, actions, INSTRUCTION)


def seconds(work: Callable[[], object], device: torch.device) -> float:
    started = time.perf_counter()
    work()
    torch.get_device_module(device).synchronize()
    return time.perf_counter() - started


def by_steps(model: Lasar, episode: Episode, batch_sizes: Sequence[int], past_view: str) -> float:
    """From the 8th step on, every step has as many tokens, so the fastest batch of them stands for all."""

    def timed(steps: Sequence[int]) -> float:
        return seconds(partial(baseline_pass, model, episode, steps, past_view), model.device)

    young, full = range(len(episode))[: SAMPLED_FRAMES - 1], range(SAMPLED_FRAMES - 1, len(episode))
    each = min(timed(full[-size:]) / len(full[-size:]) for size in batch_sizes)
    return len(young) * timed([len(young) // 2]) + len(full) * each  # the middle one costs at most the young's mean


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.training_speed", description=__doc__)
    add = parser.add_argument
    add("--steps", type=int, default=56, help="of the episode, 8 or more (default: about R2R-CE's mean)")
    add("--grid", type=int, default=14, help="a frame in detail is this many tokens a side; recall is half of that")
    add("--batch-sizes", type=int, nargs="+", default=[1, 1, 2], help="the baseline's trials")
    add("--past", nargs="+", choices=("detail", "recall"), default=["detail", "recall"], help="the baseline's grids")
    add("--device")
    options = parser.parse_args(arguments)

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    grid, half = (options.grid,) * 2, ((options.grid + 1) // 2,) * 2
    reasoner = replace(SMALL_PRETRAINED.reasoner, lora_rank=16)
    config = replace(SMALL_PRETRAINED, reasoner=reasoner, feature_grid=grid, detail_grid=grid, recall_grid=half)
    device = choose_device(options.device)
    model = Lasar(config, device=device)
    episode = random_episode(model, options.steps)
    trainer = Trainer(model, steps=9, learning_rate=1e-4, optimizer="adamw")
    trainer.step([random_episode(model, 1)])  # warms up
    baselines = {view: by_steps(model, episode, options.batch_sizes, view) for view in options.past}
    model.reasoner.enable_gradient_checkpointing()  # as `lasar train` does
    ours = seconds(partial(trainer.step, [episode]), device)

    print(f"{describe(device)['name']}: an episode of {options.steps} steps, {options.grid**2} tokens a frame")
    print(f"{ours:8.1f} s          one pass an episode")
    for view, theirs in baselines.items():
        print(f"{theirs:8.1f} s  {theirs / ours:5.1f}×  one pass a step, past frames at {view}_grid")


if __name__ == "__main__":
    main()

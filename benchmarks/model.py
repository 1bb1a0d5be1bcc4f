"""Step latency, training throughput and peak memory of the presets, at full size with random weights."""

import argparse
import gc
import json
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from itertools import product
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from benchmarks.model_presets import ARCHITECTURES, INSTRUCTION, OPTIONS, QUESTION, buildable, shrunken
from benchmarks.roofline import describe
from benchmarks.timing import graph_replay, kernel_times_us, sample_ms
from lasar.model import Episode, Features, Lasar, ModelConfig, Objective, Question, Stream

EARLY_STEP, WINDOW = 30, 8  # a latency is the median of the WINDOW steps up to the one that it names
EPISODE_STEPS, EPISODE_QUESTIONS, LORA_RANK = 136, 12, 16
STAGES = ("semantic", "geometric", "fusion", "memory", "projector", "reasoner")

Figures = Iterator[dict[str, Any]]  # yielded as they come, so that a time limit loses little


def measure_step(config: ModelConfig, quantization: Any, device: torch.device, options: argparse.Namespace) -> Figures:
    """From a frame in host memory to the action as a Python integer."""
    model = _build(config, quantization, device, trainable=False)
    frames = random_frames(config, 64)

    def run(stream: Stream, steps: range) -> tuple[Tensor, float]:
        logits, times = [], []
        for step in steps:
            start = time.perf_counter()
            logits.append(stream.step(frames[step % len(frames)][None], [step % 4]))
            int(logits[-1].argmax())
            times.append(1e3 * (time.perf_counter() - start))
        return torch.cat(logits), statistics.median(times[-WINDOW:])

    stream = Stream(model)
    stream.reset(0, INSTRUCTION)
    logits, early_ms = run(stream, range(EARLY_STEP))
    yield {f"ms at step {EARLY_STEP}": early_ms}
    if options.steps > EARLY_STEP:
        yield {f"ms at step {options.steps}": run(stream, range(EARLY_STEP, options.steps))[1]}
    choose = partial(stream.ask, 0, QUESTION, OPTIONS)
    yield {"ms for a multiple-choice question": min(sample_ms(choose, device) for _ in range(2)), **_memory(device)}

    del stream, choose
    eager = Stream(model, graph=False)
    eager.reset(0, INSTRUCTION)
    eager_logits, eager_ms = run(eager, range(WINDOW))
    difference = float((logits[:WINDOW] - eager_logits).norm() / eager_logits.norm())
    yield {"ms without a CUDA graph": eager_ms, "relative difference from the graph": difference}
    if not difference < 0.02:
        raise RuntimeError(f"the graph's logits differ from eager mode's by {difference}")
    if quantization != "int8":  # which no graph can hold
        yield from _stage_times(model, lambda: run(eager, range(1)), options.kernels)


def _stage_times(model: Lasar, step: Callable[[], object], kernels: bool) -> Figures:
    """Each stage alone, on the arguments that it gets in a real step."""
    arguments: dict[torch.nn.Module, tuple[Any, ...]] = {}
    hooks = [model.get_submodule(name).register_forward_pre_hook(arguments.__setitem__) for name in STAGES]
    step()
    for hook in hooks:
        hook.remove()
    for name in STAGES:
        stage = model.get_submodule(name)
        call: Callable[[], object] = torch.no_grad()(partial(stage, *arguments[stage]))
        timed = call
        if model.device.type == "cuda":
            with torch.cuda.stream(torch.cuda.Stream()):
                timed = graph_replay(call)
            torch.cuda.synchronize()
        yield {f"ms in {name}": sample_ms(timed, model.device, repeats=5)}
        if kernels and name in ("semantic", "geometric", "reasoner"):
            _print_kernels(call, model.device)


def measure_train(config: ModelConfig, quantization: Any, device: torch.device, options: argparse.Namespace) -> Figures:
    """One AdamW step on one long episode, with LoRA and gradient checkpointing, from cached features."""
    config = replace(config, reasoner=replace(config.reasoner, lora_rank=LORA_RANK))
    model = _build(config, quantization, device, trainable=True)
    model.reasoner.enable_gradient_checkpointing()
    objective = Objective(model)
    optimizer = torch.optim.AdamW([value for value in model.parameters() if value.requires_grad], 1e-4, fused=True)

    chunks = random_frames(config, EPISODE_STEPS).split(8)
    encoded = [model.encode(chunks[0])]
    encoding_ms = sample_ms(lambda: encoded.extend(map(model.encode, chunks[1:])), device)
    yield {"frames/s through the encoders": 1e3 * sum(map(len, chunks[1:])) / encoding_ms}
    features = Features(*(torch.cat(part) for part in zip(*encoded, strict=True)))
    actions = torch.arange(EPISODE_STEPS) % 4
    questions = [
        Question((n + 1) * EPISODE_STEPS // EPISODE_QUESTIONS - 1, QUESTION, OPTIONS[n % 4], OPTIONS, key="colour")
        for n in range(EPISODE_QUESTIONS)
    ]
    episode, losses = Episode(features, actions, actions, INSTRUCTION, questions), []

    def update() -> None:
        total = objective(model([episode])).total
        total.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(total.item())

    update()  # compiles the kernels and makes the optimizer's state
    seconds = sample_ms(update, device) / 1e3
    yield {f"s for {EPISODE_STEPS} steps": seconds, "steps/s": EPISODE_STEPS / seconds, **_memory(device)}
    if not torch.tensor(losses).isfinite().all():
        raise RuntimeError(f"the loss is not finite: {losses}")
    if options.kernels:
        _print_kernels(update, device)


def _build(config: ModelConfig, quantization: Any, device: torch.device, trainable: bool) -> Lasar:
    gc.collect()
    if device.type == "cuda":
        torch._C._cuda_clearCublasWorkspaces()  # they would pin the last row's memory
        torch.cuda.empty_cache()
    torch.manual_seed(0)
    with device:  # random weights are drawn there in a moment; peak memory counts from after that
        model = Lasar(config, device=device, quantization=quantization, trainable=trainable)
    if not trainable:
        model.prepare_for_inference()
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        allocated, reserved = torch.cuda.memory_allocated() / 1e9, torch.cuda.memory_reserved() / 1e9
        print(f"built: {allocated:.3f} GB of tensors in {reserved:.3f} GB reserved")
    return model


def random_frames(config: ModelConfig, count: int) -> Tensor:
    return torch.randint(256, (count, config.embodiment.image_height, config.embodiment.image_width, 3)).byte()


def _memory(device: torch.device) -> dict[str, float]:
    """Peaks since the model was built: tensors, PyTorch's blocks around them, and those with CUDA's own memory."""
    if device.type != "cuda":
        return {}
    free, total = torch.cuda.mem_get_info()
    outside_torch = total - free - torch.cuda.memory_reserved()  # the context, libraries and any other process
    return {
        "peak GB of tensors": torch.cuda.max_memory_allocated() / 1e9,
        "peak GB reserved": torch.cuda.max_memory_reserved() / 1e9,
        "peak GB of the card": (torch.cuda.max_memory_reserved() + outside_torch) / 1e9,
    }


def _print_kernels(call: Callable[[], object], device: torch.device) -> None:
    for name, microseconds in list(kernel_times_us(call, device, repeats=1).items())[:10]:
        print(f"    {microseconds / 1e3:9.2f} ms  {name}")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.model", description=__doc__)
    add = parser.add_argument
    add("--preset", nargs="+", choices=ARCHITECTURES, help="default: both")
    add("--measure", nargs="+", choices=("step", "train"), default=["step", "train"])
    add("--quantization", nargs="+", choices=("bf16", "int8", "nf4"), help="default: bf16, and nf4 too for steps")
    add("--steps", type=int, default=500, help="the length of the streamed episode")
    add("--adapters", action="store_true", help="stream with LoRA adapters, which stay apart from quantized weights")
    add("--shrunken", action="store_true", help="a rehearsal with small networks; the default without a GPU")
    add("--kernels", action="store_true", help="print the slowest kernels")
    add("--out", type=Path, required=True, help="a JSON file of rows, to which these are added")
    options = parser.parse_args(arguments)

    transformers.logging.disable_progress_bar()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    shrink = options.shrunken or device.type != "cuda"
    rows = json.loads(options.out.read_text()) if options.out.exists() else {}
    libraries = ("torch", "transformers", "peft", "bitsandbytes")
    machine = f"{describe(device)['name']}; " + ", ".join(f"{name} {version(name)}" for name in libraries)
    for measure, preset in product(options.measure, options.preset or buildable()):
        config = shrunken(ARCHITECTURES[preset]) if shrink else ARCHITECTURES[preset]
        if options.adapters:
            config = replace(config, reasoner=replace(config.reasoner, lora_rank=LORA_RANK))
        for precision in options.quantization or (["bf16", "nf4"] if measure == "step" else ["bf16"]):
            lora = options.adapters or measure == "train"
            name = " ".join([*["shrunken"] * shrink, preset, measure, precision, *["LoRA"] * lora])
            rows[name], start = {"machine": machine}, time.perf_counter()
            run = measure_step if measure == "step" else measure_train
            for figures in run(config, None if precision == "bf16" else precision, device, options):
                rows[name] |= {key: float(f"{value:.4g}") for key, value in figures.items()}
                options.out.write_text(json.dumps(rows, indent=1) + "\n")
                shown = ", ".join(f"{rows[name][key]} {key}" for key in figures)
                print(f"[{time.perf_counter() - start:4.0f} s] {name}: {shown}", flush=True)


if __name__ == "__main__":
    main()

"""SigLIP base, DINOv2 small and SmolLM2-135M through `lasar train`, with LoRA and with QLoRA, on a few episodes.

Each checkpoint is then loaded in NF4, and acts and answers along a held-out route.
"""

import argparse
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmarks.model_agreement import replay
from lasar import Agent, Embodiment
from lasar.mindcraft import Houses
from lasar.mindcraft.recording import record_suite
from lasar.training.run import train
from lasar.training.settings import read_config

CONFIG = Path(__file__).parents[1] / "configs" / "pretrained-cpu.toml"
BODY = Embodiment(step_length=0.5, turn_angle=30.0)  # long strides make short episodes
METHODS = {"lora": "none", "qlora": "nf4"}
FIGURES = ("loss/action", "loss/qa", "action_accuracy", "answer_token_accuracy")
WINDOW = 10


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.training_pretrained", description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, required=True, help="gets the stores train/ and val/, and a run for each method")
    add("--method", nargs="+", choices=METHODS, default=list(METHODS))
    add("--episodes", type=int, default=12)
    add("--steps", type=int, default=120)
    options = parser.parse_args(arguments)

    seen, held_out = (
        record_suite(Houses(split, BODY, options.episodes, 0), options.out / split, workers=1, questions=6)[0]
        for split in ("train", "val")
    )
    for method in options.method:
        run = options.out / method
        settings = f"steps={options.steps}", f"quantization={METHODS[method]}", f"cache_folder={options.out}/features"
        checkpoint = train([seen.path], run, read_config(CONFIG, settings))
        log = EventAccumulator(str(run / "logs")).Reload()
        print(f"{method}: means of the first and of the last {WINDOW} updates")
        for name in FIGURES:
            values = [event.value for event in log.Scalars(name)]
            print(f"  {name:22} {fmean(values[:WINDOW]):.3f} -> {fmean(values[-WINDOW:]):.3f}")
        print(f"{method}, loaded in NF4, along a held-out route")
        for kind, made in replay(Agent.from_pretrained(checkpoint, quantization="nf4"), held_out, 1).items():
            print(f"  {kind:22} {dict(Counter(getattr(item, 'name', item) for item in made))}", flush=True)


if __name__ == "__main__":
    main()

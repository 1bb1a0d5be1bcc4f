"""`lasar demo`: from nothing to a trained `tiny` agent, scored in houses that it has never seen."""

import time
from collections import defaultdict
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path
from random import Random
from statistics import fmean

import joblib
import torch
from transformers.utils.logging import disable_progress_bar

from lasar.devices import choose_device
from lasar.doctor import describe
from lasar.embodiment import Embodiment
from lasar.evaluation import BlindPriors, Rollout, Scores, compare, roll_out
from lasar.evaluation.report import write_report
from lasar.folders import claim, write_json
from lasar.mindcraft import generate_task, vocabulary_texts
from lasar.model import Lasar, Stream, load_model, save_model, tiny
from lasar.training.collection import QUESTIONS, STREAM_ROWS, dagger_samples, expert_episodes
from lasar.training.display import Display
from lasar.training.head_start import give_head_start
from lasar.training.loop import Trainer
from lasar.training.samples import Sample, batches
from lasar.training.teaching import Pictures, label_pictures, teach_encoders

EMBODIMENT = Embodiment(image_height=64, image_width=64)  # R2R's body, with a small camera
HOUSES_PER_SEED = 1_000_000
MAX_THREADS = 8  # a model this small gains nothing from more
CURVE_STEPS = 25  # a point of a curve is the mean of this many steps


@dataclass(frozen=True)
class Budget:
    """The size of a run, in steps and not seconds, so that a seed gives the same result on a busy machine."""

    picture_houses: int = 750
    encoder_steps: int = 1000
    expert_houses: int = 2500
    rounds: tuple[int, ...] = (1000, 400, 400, 400)  # of training steps, with DAgger between them
    dagger_houses: int = 250
    batch_size: int = 6
    learning_rate: float = 3.5e-3  # at 1e-2 the answers fall apart
    test_houses: int = 200


def run_demo(out: Path | None, *, device: str | None = None, seed: int = 0, budget: Budget | None = None) -> Scores:
    """Leave `checkpoint`, `metrics.json` and `report.html` in `out`, a new or empty folder, and return the metrics."""
    if not 0 <= seed < 2**32:
        raise ValueError(f"the seed must be from 0 to {2**32 - 1}, got {seed}")
    started, budget, where = time.perf_counter(), budget or Budget(), choose_device(device)
    claim(out := out or _next_folder())
    torch.set_num_threads(min(torch.get_num_threads(), joblib.cpu_count(), MAX_THREADS))  # joblib knows CPU quotas
    torch.manual_seed(seed)
    disable_progress_bar()

    with closing(Display()) as display:
        display.console.print(f"LASAR demo, seed {seed}, on {describe(where)}\n", style="bold")
        run = _Run(Lasar(tiny(vocabulary_texts(), EMBODIMENT), device=where), budget, seed, display)
        run.teach()
        run.follow_expert()
        run.train()
        save_model(run.model, out / "checkpoint")
        metrics, rollouts = run.test(load_model(out / "checkpoint", device=where))

        write_json(out / "metrics.json", metrics)
        facts = {
            "Device": describe(where),
            "Seed": seed,
            "Parameters": f"{sum(parameter.numel() for parameter in run.model.parameters()):,}",
            "Training": f"{sum(budget.rounds):,} steps on {len(run.samples):,} episodes",
            "Time": f"{time.perf_counter() - started:.0f} s",
        }
        usage = run.trainer.atlas_usage.tolist()
        write_report(out / "report.html", metrics, rollouts, curves=run.curves(), atlas_usage=usage, facts=facts)
        display.scores(metrics)
        display.console.print(
            f"Done in {time.perf_counter() - started:.0f} s. Replays and curves: {out / 'report.html'}"
        )
        display.console.print(f"The agent: lasar.Agent.from_pretrained({str(out / 'checkpoint')!r})")
    return metrics


class _Run:
    """The demo's stages, in order."""

    trainer: Trainer

    def __init__(self, model: Lasar, budget: Budget, seed: int, display: Display) -> None:
        self.model, self.budget, self.display = model, budget, display
        self.random = Random(seed)
        self.samples: list[Sample] = []
        self.priors = BlindPriors()
        self._history: dict[str, list[float]] = defaultdict(list)
        self._next_house = seed * HOUSES_PER_SEED

    def teach(self) -> None:
        houses, steps = self._new_houses(self.budget.picture_houses), self.budget.encoder_steps
        episodes = expert_episodes(houses, EMBODIMENT, questions=0, labels=True)
        episodes = self.display.track("Rendering labelled pictures", episodes, len(houses))
        labelled = (label_pictures(episode, self.model.config.feature_grid[1]) for episode in episodes)
        pictures = Pictures(*map(torch.cat, zip(*labelled, strict=True)))
        for losses in self.display.track("Teaching the encoders", teach_encoders(self.model, pictures, steps), steps):
            self._record({f"encoders: {name}": loss for name, loss in losses.items()})
        give_head_start(self.model, pictures)

    def follow_expert(self) -> None:
        houses = self._new_houses(self.budget.expert_houses)
        episodes = expert_episodes(houses, EMBODIMENT, questions=QUESTIONS)
        for episode in self.display.track("Following the expert, caching features", episodes, len(houses)):
            self.priors.add(episode)
            self.samples.append(Sample.of(episode, self.model.encode(torch.from_numpy(episode.frames))))

    def train(self) -> None:
        budget, track = self.budget, self.display.track
        self.trainer = Trainer(self.model, steps=sum(budget.rounds), learning_rate=budget.learning_rate)
        for number, steps in enumerate(budget.rounds, start=1):
            if number > 1:
                houses = self._new_houses(budget.dagger_houses)
                walks = dagger_samples(self.model, houses, self.random)
                self.samples += track("Driving with the expert's advice (DAgger)", walks, len(houses))
            drawn = islice(batches(self.samples, budget.batch_size, self.random), steps)
            for episodes in track(f"Training, round {number} of {len(budget.rounds)}", drawn, steps):
                self._record(self.trainer.step(episodes))
            self.display.figures({name: fmean(values[-CURVE_STEPS:]) for name, values in self._history.items()})

    def test(self, saved: Lasar) -> tuple[Scores, list[Rollout]]:
        """Every seed is tested in the same houses, which no seed trains in."""
        tasks = [generate_task("test", index, EMBODIMENT) for index in range(self.budget.test_houses)]
        driven = roll_out(Stream(saved, min(STREAM_ROWS, len(tasks))), tasks)
        rollouts = list(self.display.track("Driving and answering in new houses", driven, len(tasks)))
        return compare(rollouts, tasks, self.priors), rollouts

    def curves(self) -> dict[str, list[tuple[float, float]]]:
        return {
            name.replace("_", " "): [
                (step, fmean(values[step : step + CURVE_STEPS])) for step in range(0, len(values), CURVE_STEPS)
            ]
            for name, values in self._history.items()
        }

    def _record(self, values: dict[str, float]) -> None:
        for name, value in values.items():
            self._history[name].append(value)

    def _new_houses(self, number: int) -> range:
        self._next_house += number
        return range(self._next_house - number, self._next_house)


def _next_folder() -> Path:
    Path("runs").mkdir(exist_ok=True)
    for number in count(1):
        with suppress(FileExistsError):
            (out := Path("runs", f"demo-{number}")).mkdir()
            break
    return out

"""How `tiny` goes from nothing to an agent in generated houses. The demo and the ablation both follow this."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from random import Random
from statistics import fmean
from typing import TypeVar

import torch

from lasar.embodiment import Embodiment
from lasar.evaluation import BlindPriors
from lasar.folders import write_json
from lasar.mindcraft import Task, generate_task, vocabulary_texts
from lasar.mindcraft.suites import HOUSES_PER_SEED
from lasar.mindcraft.workers import default_workers
from lasar.model import Lasar, ModelConfig, Stream, tiny
from lasar.training.budget import Budget
from lasar.training.collection import QUESTIONS, STREAM_ROWS, dagger_samples, expert_episodes
from lasar.training.head_start import give_head_start
from lasar.training.loop import Trainer
from lasar.training.samples import Sample, batches
from lasar.training.teaching import Pictures, label_pictures, teach_encoders
from lasar.worlds import Simulator

Item = TypeVar("Item")

EMBODIMENT = Embodiment(image_height=64, image_width=64)  # R2R's body, with a small camera
CURVE_POINTS = 80


class Journal:
    """Hears of each stage and keeps every step's figures. This one shows nothing."""

    def __init__(self) -> None:
        self.history: dict[str, list[float]] = defaultdict(list)

    def track(self, stage: str, items: Iterable[Item], total: int) -> Iterator[Item]:
        return iter(items)

    def end_round(self) -> None:
        pass

    def record(self, values: dict[str, float], prefix: str = "") -> None:
        for name, value in values.items():
            self.history[prefix + name].append(value)

    def latest(self) -> dict[str, float]:
        return {name: fmean(values[-25:]) for name, values in self.history.items()}

    def save(self, run: Path) -> None:
        """`lasar eval` draws its report's curves from this file."""
        write_json(run / "training.json", {"last": self.latest(), "curves": self.curves()})

    def curves(self) -> dict[str, list[tuple[float, float]]]:
        curves: dict[str, list[tuple[float, float]]] = {}
        for name, values in self.history.items():
            span = -(-len(values) // CURVE_POINTS)
            starts = range(0, len(values), span)
            curves[name.replace("_", " ")] = [(step, fmean(values[step : step + span])) for step in starts]
        return curves


def demo_config() -> ModelConfig:
    return tiny(vocabulary_texts(), EMBODIMENT)


def teach(model: Lasar, houses: range, steps: int, journal: Journal, workers: int) -> Pictures:
    """Teach the encoders of a `tiny` model, which leaves them frozen. Returns the pictures, for its head start."""
    height, width = model.semantic.preprocessing.size
    body = replace(model.config.embodiment, image_height=height, image_width=width)
    episodes = expert_episodes(houses, body, workers, questions=0, labels=True)
    episodes = journal.track("Rendering labelled pictures", episodes, len(houses))
    labelled = (label_pictures(episode, model.config.feature_grid[1]) for episode in episodes)
    pictures = Pictures(*map(torch.cat, zip(*labelled, strict=True)))
    for losses in journal.track("Teaching the encoders", teach_encoders(model, pictures, steps), steps):
        journal.record(losses, "encoders: ")
    return pictures


class Groundwork:
    """What all the agents of one seed start from: the taught encoders, and the expert's walks as they encode them.

    It holds no model, so that it can be sent to another process.
    """

    def __init__(self, budget: Budget, seed: int, device: torch.device, journal: Journal, workers: int = 1) -> None:
        self.budget, self.seed, self.device = budget, seed, device
        torch.manual_seed(seed)
        taught = Lasar(demo_config(), device=device)
        picture_houses, expert_houses, *self._dagger_houses = _houses(budget, seed)
        self._pictures = teach(taught, picture_houses, budget.encoder_steps, journal, workers)
        self._encoders = {name: getattr(taught, name).state_dict() for name in ("semantic", "geometric")}

        self.priors, self._samples = BlindPriors(), []
        episodes = expert_episodes(expert_houses, EMBODIMENT, workers, questions=QUESTIONS)
        for episode in journal.track("Following the expert, caching features", episodes, len(expert_houses)):
            self.priors.add(episode)
            self._samples.append(Sample.of(episode, taught.encode(torch.from_numpy(episode.frames))))

    def train(self, config: ModelConfig, journal: Journal) -> Trainer:
        """A new agent of `demo_config` or a variant of it, trained to the end."""
        budget, random, samples = self.budget, Random(self.seed), list(self._samples)
        torch.manual_seed(self.seed)
        model = Lasar(config, device=self.device)
        for name, weights in self._encoders.items():
            getattr(model, name).load_state_dict(weights)
        give_head_start(model, self._pictures)

        trainer = Trainer(model, steps=sum(budget.rounds), learning_rate=budget.learning_rate)
        for number, (steps, houses) in enumerate(zip(budget.rounds, [None, *self._dagger_houses], strict=True), 1):
            if houses:
                walks = dagger_samples(model, houses, random)
                samples += journal.track("Driving with the expert's advice (DAgger)", walks, len(houses))
            drawn = islice(batches(samples, budget.batch_size, random), steps)
            for episodes in journal.track(f"Training, round {number} of {len(budget.rounds)}", drawn, steps):
                journal.record(trainer.step(episodes))
            journal.end_round()
        return trainer


def unseen_tasks(budget: Budget) -> list[tuple[Simulator, Task]]:
    """Every seed is tested in these same houses, which no seed trains in."""
    return [generate_task("test", index, EMBODIMENT) for index in range(budget.test_houses)]


def stream_for(model: Lasar, tasks: int) -> Stream:
    return Stream(model, min(STREAM_ROWS, tasks))


def usable_cores() -> int:
    """Within any CPU quota, and no more than torch has threads."""
    return min(torch.get_num_threads(), default_workers())


@contextmanager
def one_thread() -> Iterator[int]:
    """Yields the number of cores. A model this small is better given a process a core: a second thread adds a third."""
    threads, cores = torch.get_num_threads(), usable_cores()
    torch.set_num_threads(1)
    try:
        yield cores
    finally:
        torch.set_num_threads(threads)


def _houses(budget: Budget, seed: int) -> Iterator[range]:
    """The seed's own training houses: for pictures, for the expert, and for each round of DAgger."""
    first = seed * HOUSES_PER_SEED
    for number in (budget.picture_houses, budget.expert_houses, *[budget.dagger_houses] * (len(budget.rounds) - 1)):
        yield range(first, first := first + number)

"""Training data from generated houses: the expert's walks, and the agent's own with the expert's advice (DAgger)."""

from collections.abc import Iterator
from random import Random

import numpy as np
import torch

from lasar.embodiment import Action, Embodiment
from lasar.mindcraft import Episode, Walk, generate_episodes, generate_task
from lasar.model import NO_ACTION, Features, Lasar, Stream
from lasar.training.pool import cancelling, starting_workers
from lasar.training.samples import Sample

QUESTIONS = 16  # of which each visit to an episode draws a few
DETOURS = 0.03
EPISODES_IN_FLIGHT = 250
STREAM_ROWS = 50
EXPERT_SHARE = 0.2  # of the steps of a DAgger walk; enough to free an agent that is stuck
MAX_DAGGER_STEPS = 100


def expert_episodes(houses: range, embodiment: Embodiment, workers: int, **options: float) -> Iterator[Episode]:
    """Walks with a few detours, one a training house. Workers render them in lots, so that frames never pile up."""
    for start in range(0, len(houses), EPISODES_IN_FLIGHT):
        lot = houses[start : start + EPISODES_IN_FLIGHT]
        with starting_workers():
            episodes = generate_episodes("train", lot, embodiment, workers=workers, detours=DETOURS, **options)
        with cancelling(episodes):
            for episode in episodes:  # noqa: UP028 (`yield from` would close them itself, with a warning)
                yield episode


def dagger_samples(model: Lasar, houses: range, random: Random) -> Iterator[Sample]:
    """The agent drives, in training houses, and the expert labels each step. Only the expert ends a walk."""
    stream, body = Stream(model, min(STREAM_ROWS, len(houses))), model.config.embodiment
    frames = np.zeros((stream.size, body.image_height, body.image_width, 3), np.uint8)
    previous = [NO_ACTION] * stream.size
    waiting = list(houses)
    running: dict[int, tuple[Walk, list[Features]]] = {}
    while waiting or running:
        for row in range(stream.size):
            if row not in running and waiting:
                simulator, task = generate_task("train", waiting.pop(), body)
                running[row] = Walk(simulator, task, questions=QUESTIONS, max_steps=MAX_DAGGER_STEPS), []
                stream.reset(row, task.instruction)
            if row in running:
                frames[row] = running[row][0].view.rgb
        choices = stream.step(torch.from_numpy(frames), previous).argmax(1).tolist()
        semantic, geometric = (part.to("cpu", torch.float16) for part in stream.features)
        for row, (walk, seen) in list(running.items()):
            seen.append(Features(semantic[row], geometric[row]))
            overruled = Action.STOP in (choices[row], walk.advice) or random.random() < EXPERT_SHARE
            previous[row] = action = walk.advice if overruled else Action(choices[row])
            walk.act(action)
            if walk.done:
                del running[row]
                yield Sample.of(walk.episode(), Features(*map(torch.stack, zip(*seen, strict=True))))

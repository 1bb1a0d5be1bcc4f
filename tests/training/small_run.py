"""A store of random episodes, and short runs on it from the pinned checkpoint or another."""

from pathlib import Path

import numpy as np
from safetensors.torch import load_file

from lasar import Action, Embodiment
from lasar.mindcraft import Query, QueryType
from lasar.mindcraft.store import Record, StoreWriter
from lasar.training.settings import read_config

BODY = Embodiment(image_height=16, image_width=16)
PINNED_CHECKPOINT = Path(__file__).parents[1] / "model" / "checkpoint-format-1"


def write_store(path, episodes=8, seed=0, body=BODY, split="train", instruction="go to the kitchen"):
    """Its questions are free-form, as imported ones are. Every fourth episode has none."""
    writer, random = StoreWriter(path, body, split, {}), np.random.default_rng(seed)
    for number in range(episodes):
        steps, colour = 2 + number % 3, ("red", "blue")[number % 2]
        labels = {"options": ("red", "blue") * (number % 3 > 0), "region": f"room {number % 2}", "fact": "sofa"}
        queries = [
            Query.free_form(step, QueryType.ATTRIBUTE_RECALL, "what colour was the sofa?", colour, **labels)
            for step in range(2 * (number % 4 < 3))
        ]
        actions = [*random.choice([Action.FORWARD, Action.LEFT], steps - 1).tolist(), Action.STOP]
        actions = list(map(Action, actions))
        frames = random.integers(256, size=(steps, body.image_height, body.image_width, 3), dtype=np.uint8)
        writer.write(number, Record(str(number), "scene", instruction, actions, actions, queries), frames)
    return writer.finish().path


def settings(*overrides, start=PINNED_CHECKPOINT):
    return read_config(None, [f"start={start}", "steps=4", "learning_rate=1e-2", "save_every=2", *overrides])


def weights(checkpoint):
    files = sorted(Path(checkpoint).rglob("*.safetensors"))
    assert files
    return {str(file.relative_to(checkpoint)): load_file(file) for file in files}


class Killed(BaseException):
    """No handler of errors sees it."""


def killed_after(updates, step):
    """A `Trainer.step` that dies once the run has made so many."""

    def dying(trainer, *batches, **options):
        if trainer.optimizer.taken == updates:
            raise Killed
        return step(trainer, *batches, **options)

    return dying

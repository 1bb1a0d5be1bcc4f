"""How closely habitat-sim agrees with our own simulator, on generated houses exported in Matterport3D's layout."""

import argparse
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from lasar.embodiment import Embodiment
from lasar.mindcraft import generate_task
from lasar.mindcraft.tasks import follow_expert
from lasar.mindcraft.vlnce import BODIES
from lasar.worlds.export import export_house
from lasar.worlds.habitat import HabitatSimulator

FRAME_EVERY, WIDTH = 5, 224


def compare(index: int, body: Embodiment, folder: Path) -> Iterator[tuple[str, float]]:
    """Samples of each difference along one route. habitat-sim replays our expert's actions from the start alone."""
    ours, task = generate_task("val", index, body)
    assert task.goal is not None
    export_house(ours.house, folder / f"{index}.glb")
    theirs = HabitatSimulator(folder / f"{index}.glb", body)
    poses, replayed = follow_expert(ours, task.start, task.goal), task.start
    for pose, following in itertools.pairwise(poses):
        replayed = theirs.move(replayed, ours.advise(pose, task.goal))
        yield "position, mm", 1000 * math.dist(replayed.position, following.position)
        if (distance := ours.distance(pose.position, task.goal)) > 1:
            yield "distance to the goal, %", 100 * abs(theirs.distance(pose.position, task.goal) / distance - 1)
    for pose in poses[::FRAME_EVERY]:
        view, truth = theirs.render(pose), ours.render(pose)
        yield "a frame's pixels of another object, %", 100 * np.mean(view.objects != truth.objects)
        yield "a frame's pixels of another room, %", 100 * np.mean(view.regions != truth.regions)
        yield "a frame's pixels over 1 cm off in depth, %", 100 * np.mean(np.abs(view.depth - truth.depth) > 0.01)
    for room, expected in zip(theirs.scene.regions, ours.scene.regions, strict=True):
        yield "rooms with other neighbours, %", 100 * (room.neighbours != expected.neighbours)
    stop = follow_expert(theirs, task.start, task.goal)[-1]
    yield "its own expert's distance at the stop, m", theirs.distance(stop.position, task.goal)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--houses", type=int, default=20)
    houses = parser.parse_args().houses
    for name, body in BODIES.items():
        body = replace(body, image_width=WIDTH, image_height=WIDTH * body.image_height // body.image_width)
        samples = defaultdict(list)
        with TemporaryDirectory() as folder:
            for index in range(houses):
                for what, value in compare(index, body, Path(folder)):
                    samples[what].append(value)
        for what, values in samples.items():
            print(f"{name}  {what:<44} mean {np.mean(values):7.3f}  worst {max(values):7.3f}  of {len(values):,}")


if __name__ == "__main__":
    main()

"""The loss curves of the run that a checkpoint came from."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from lasar.mindcraft.typed_json import from_json

MAX_POINTS = 200  # of a curve; each is the mean of the updates around it


@dataclass(frozen=True)
class _Summary:
    curves: dict[str, list[tuple[float, float]]] = field(default_factory=dict)


def read_curves(checkpoint: Path) -> dict[str, list[tuple[float, float]]]:
    """What `lasar demo` or `lasar train` logged beside it. There is nothing once a checkpoint has left its run."""
    run = (checkpoint := checkpoint.resolve()).parent
    if checkpoint.name != "checkpoint":  # another model in the run's folder, such as the demo's blind one
        return {}
    if (summary := run / "training.json").is_file():
        return from_json(_Summary, summary.read_bytes(), summary).curves
    if not ((run / "run.json").is_file() and (run / "logs").is_dir()):
        return {}
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    log = EventAccumulator(str(run / "logs"), size_guidance={"scalars": 0}).Reload()
    curves = {}
    for tag in log.Tags()["scalars"]:
        # Of an update that a resumed run repeated, the later record counts.
        points = np.array(sorted({event.step: event.value for event in log.Scalars(tag)}.items()))
        if len(points):
            means = (part.mean(0) for part in np.array_split(points, min(MAX_POINTS, len(points))))
            curves[tag.replace("_", " ").replace("/", ": ")] = [(step, value) for step, value in means]
    return curves

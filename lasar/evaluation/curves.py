"""The loss curves of the run that a checkpoint came from."""

from pathlib import Path

import numpy as np

MAX_POINTS = 200  # of a curve; each is the mean of the updates around it


def read_curves(checkpoint: Path) -> dict[str, list[tuple[float, float]]]:
    """Each series in the TensorBoard log of `lasar train`. There are none once a checkpoint has left its run."""
    run = checkpoint.resolve().parent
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

"""A run's progress: each update for TensorBoard, and the mean of several for the terminal."""

import time
from collections import defaultdict
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from statistics import fmean
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from lasar.training.optimizer import Optimizer


class RunLog:
    """Of the updates that follow the first `done`. Without a `folder`, as in all processes but one, it is silent."""

    def __init__(self, folder: Path | None, optimizer: Optimizer, done: int, print_every: int) -> None:
        self._optimizer, self._done, self._print_every = optimizer, done, print_every
        self._started = time.perf_counter()
        self._losses: dict[str, list[float]] = defaultdict(list)
        self._file = folder and folder / f"events.out.tfevents.{time.time():.6f}"
        if self._file:
            self._file.parent.mkdir(exist_ok=True)
        self._write(file_version="brain.Event:2")
        # Readers then drop what a killed job logged past its snapshot.
        self._write(step=done + 1, session_log=SessionLog(status=SessionLog.START))

    def add(self, step: int, values: Mapping[str, float]) -> None:
        """`values` are those of `Trainer.step`."""
        figures = {**values, "learning_rate": self._optimizer.rate, "gradient_norm": self._optimizer.gradient_norm}
        summary = Summary()
        for name, value in figures.items():
            if name.endswith("_loss"):
                self._losses[term := name.removesuffix("_loss")].append(value)
                name = f"loss/{term}"
            summary.value.add(tag=name, simple_value=value)
        self._write(step=step, summary=summary)

    def show(self, step: int) -> None:
        """Print what is due after that update."""
        steps = self._optimizer.steps
        if self._optimizer.skipped_in_a_row:
            self._say(f"Update {step} is skipped: its loss or gradient is not finite")
        if step % self._print_every == 0 or step == steps:
            seconds = (time.perf_counter() - self._started) / (step - self._done)
            left = timedelta(seconds=round(seconds * (steps - step)))
            losses = "  ".join(f"{name} {fmean(values):.3f}" for name, values in self._losses.items())
            self._say(f"{step:>{len(str(steps))}}/{steps}  {losses}  {seconds:.2f} s each, {left} left")
            self._losses.clear()

    def _say(self, line: str) -> None:
        if self._file:
            print(line, flush=True)

    def _write(self, **fields: Any) -> None:
        """Not through `SummaryWriter`, whose thread meets a full disk with a traceback."""
        if self._file:
            try:
                with self._file.open("ab") as file:
                    RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())
            except OSError as error:
                raise OSError(f"cannot write the log in {self._file.parent}: {error.strerror}") from error

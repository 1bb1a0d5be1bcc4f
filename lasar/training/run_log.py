"""A run's progress: each update for TensorBoard, and the mean of several for the terminal."""

import time
from collections import defaultdict
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from statistics import fmean

from torch.utils.tensorboard import SummaryWriter

from lasar.training.optimizer import Optimizer


class RunLog:
    """Of the updates that follow the first `done`. Without a `folder`, as in all processes but one, it is silent."""

    def __init__(self, folder: Path | None, optimizer: Optimizer, done: int, print_every: int) -> None:
        self._optimizer, self._done, self._print_every = optimizer, done, print_every
        self._started = time.perf_counter()
        self._losses: dict[str, list[float]] = defaultdict(list)
        # What a killed job logged past its snapshot is purged.
        self._board = SummaryWriter(folder, purge_step=done + 1) if folder else None

    def add(self, step: int, values: Mapping[str, float]) -> None:
        """`values` are those of `Trainer.step`."""
        if self._board is None:
            return
        optimizer = self._optimizer
        if not values:
            print(f"Update {step} is skipped: its loss or gradient is not finite", flush=True)
        figures = {**values, "learning_rate": optimizer.rate, "gradient_norm": optimizer.gradient_norm}
        for name, value in figures.items():
            if name.endswith("_loss"):
                self._losses[term := name.removesuffix("_loss")].append(value)
                name = f"loss/{term}"
            self._board.add_scalar(name, value, step)
        if step % self._print_every == 0 or step == optimizer.steps:
            self._print(step, optimizer.steps)

    def flush(self) -> None:
        if self._board is not None:
            self._board.flush()

    def close(self) -> None:
        if self._board is not None:
            self._board.close()

    def _print(self, step: int, steps: int) -> None:
        seconds = (time.perf_counter() - self._started) / (step - self._done)
        left = timedelta(seconds=round(seconds * (steps - step)))
        losses = "  ".join(f"{name} {fmean(values):.3f}" for name, values in self._losses.items())
        print(f"{step:>{len(str(steps))}}/{steps}  {losses}  {seconds:.2f} s each, {left} left", flush=True)
        self._losses.clear()

"""How joblib's workers start. Unlike `run_lots`, they run ahead of their caller, and need no `__main__` guard."""

import os
import time
import warnings
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from threading import Thread
from typing import cast

from joblib import parallel_config

from lasar.mindcraft.workers import ignoring_ctrl_c

WATCH_SECONDS = 0.5


@contextmanager
def starting_workers() -> Iterator[None]:
    """Those that start in here leave Ctrl-C to this process, and end with it even if it is killed."""
    with ignoring_ctrl_c(), parallel_config("loky", initializer=_end_with, initargs=(os.getpid(),)):
        yield


@contextmanager
def cancelling(results: Iterator[object]) -> Iterator[None]:
    """On leaving, stop the work that joblib's `results` still wait for."""
    try:
        yield
    finally:
        with warnings.catch_warnings(action="ignore"):  # joblib's, that it does so
            cast(Generator, results).close()


def _end_with(parent: int) -> None:
    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(WATCH_SECONDS)
        os._exit(1)

    Thread(target=watch, daemon=True).start()

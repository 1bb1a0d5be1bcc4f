"""Long jobs over a suite's tasks, shared among processes that each keep a scene or a model loaded."""

import signal
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing import current_process, get_context
from multiprocessing.connection import Connection, wait
from threading import current_thread, main_thread
from typing import Any, TypeVar, cast

import joblib
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_WORKERS, LOG_SECONDS = 8, 60
WORKERS_A_CORE = 4  # Any more would add memory and no speed, and results do not depend on their number.
_WORKER = "lasar worker "


def default_workers() -> int:
    return min(joblib.cpu_count(), MAX_WORKERS)  # joblib knows CPU quotas


def run_lots(
    work: Callable[[Sequence[Item]], Iterable[Result]], groups: Sequence[Sequence[Item]], workers: int
) -> Iterator[Result]:
    """What `work` yields for lots that cover the groups, as it comes. No lot spans two groups.

    Each worker gets one copy of `work`. It ends with its parent, at its next result, even if the parent is killed.
    """
    if workers < 1:
        raise ValueError(f"the number of workers must be at least 1, not {workers}")
    workers = min(workers, WORKERS_A_CORE * joblib.cpu_count())
    size = max(1, -(-sum(map(len, groups)) // workers))
    lots = [group[start : start + size] for group in groups for start in range(0, len(group), size)]
    if min(workers, len(lots)) <= 1:
        for lot in lots:
            yield from work(lot)
        return
    lots.sort(key=len, reverse=True)  # so that no worker is left alone with a long one
    context = get_context("spawn")  # neither CUDA nor GL survives a fork
    running: dict[Any, Any] = {}
    started = []
    try:
        for number in range(min(workers, len(lots))):
            ours, theirs = context.Pipe()
            worker = context.Process(target=_serve, name=f"{_WORKER}{number}", args=(theirs,), daemon=True)
            with ignoring_ctrl_c():
                worker.start()
                started.append(worker)
            theirs.close()
            running[ours] = worker
        for pipe in running:
            pipe.send(work)
            pipe.send(lots.pop(0))
        while running:
            for pipe in cast(list[Connection], wait(list(running))):
                kind, value = pipe.recv()
                if kind == "result":
                    yield value
                elif kind == "error":
                    raise value
                elif lots:
                    pipe.send(lots.pop(0))
                else:
                    running.pop(pipe).terminate()
    except (EOFError, ConnectionError):
        raise ChildProcessError(
            "a worker process died, perhaps for lack of memory. What is done is kept: repeat the command to resume"
        ) from None
    finally:
        for worker in started:
            worker.terminate()
            worker.join()


def worker_number() -> int:
    """Which of the processes of `run_lots` this is, from 0."""
    name = current_process().name
    return int(name.removeprefix(_WORKER)) if name.startswith(_WORKER) else 0


def with_progress(stage: str, results: Iterable[Result], total: int) -> Iterator[Result]:
    """Shows a bar in a terminal, and in a log a line a minute."""
    console, columns = Console(stderr=True), (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        logged = time.monotonic()
        for done, result in enumerate(bar.track(results, total, description=stage), start=1):
            if not console.is_terminal and time.monotonic() > logged + LOG_SECONDS:
                print(f"{stage}: {done:,} of {total:,}", flush=True)
                logged = time.monotonic()
            yield result


@contextmanager
def ignoring_ctrl_c() -> Iterator[None]:
    """Workers that start in here inherit this. They leave Ctrl-C to their parent, and print no tracebacks."""
    with ExitStack() as stack:
        if current_thread() is main_thread():  # no other may set a handler
            stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.SIG_IGN))
        yield


def _serve(pipe: Connection) -> None:
    with suppress(EOFError, ConnectionError):  # the parent is gone
        work = pipe.recv()
        while True:
            lot = pipe.recv()
            try:
                for result in work(lot):
                    pipe.send(("result", result))
            except Exception as error:
                error.add_note(f"In a worker:\n{traceback.format_exc()}")
                pipe.send(("error", error))
            pipe.send(("idle", None))

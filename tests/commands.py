"""Running `lasar` in a process of its own, to stop it as a user or a scheduler would."""

import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from functools import partial

import psutil

from lasar.cli import main

PATIENCE = 300  # seconds


@contextmanager
def running_until(is_time, *arguments):
    """Yields the command once `is_time()`. On leaving, neither it nor a worker may be left."""
    command = [sys.executable, "-m", "lasar.cli", *map(str, arguments)]
    heed_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a shell's background jobs ignore it
    options = {"stderr": subprocess.PIPE, "text": True, "start_new_session": True, "preexec_fn": heed_ctrl_c}
    with subprocess.Popen(command, **options) as process:
        workers = []
        try:
            deadline = time.monotonic() + PATIENCE
            while not is_time():
                assert process.poll() is None, process.stderr.read()
                assert time.monotonic() < deadline
                time.sleep(0.005)
            workers = psutil.Process(process.pid).children()
            yield process
            process.complaint = process.communicate(timeout=PATIENCE)[1]  # the workers hold this pipe until they end
        finally:
            for survivor in (process, *workers):
                with suppress(psutil.NoSuchProcess):
                    survivor.kill()


def contents(folder):
    """Every file's bytes, but for the lock."""
    files = (file for file in folder.rglob("*") if file.is_file() and file.name != ".lock.partial")
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}


def refusal(capsys, *arguments):
    """The one line with which the command fails."""
    capsys.readouterr()
    assert main(list(map(str, arguments))) == 1
    (line,) = capsys.readouterr().err.splitlines()
    return line

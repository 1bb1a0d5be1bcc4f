"""The `lasar` command: it finds the subcommands, and turns a user's mistake into one line."""

import argparse
import gc
import os
import signal
import sys
from collections.abc import Sequence
from concurrent.futures import BrokenExecutor
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules
from typing import Any, NoReturn

from lasar import __version__, commands

FAILED, MISUSED, SIGNALLED = 1, 2, 128  # a shell reports a signal as 128 plus its number


class _Parser(argparse.ArgumentParser):
    """Subcommands get this class too."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.register("type", Path, _path)
        # It has no default, since a subcommand's would undo the option given before the command.
        self.add_argument("--traceback", action="store_true", default=argparse.SUPPRESS, help="show an error's source")

    def error(self, message: str) -> NoReturn:
        self.exit(MISUSED, f"{self.prog}: {message} (see {self.prog} --help)\n")


def main(arguments: Sequence[str] | None = None) -> int:
    if arguments is None:
        _own_the_process()
    options = build_parser().parse_args(arguments)
    try:
        status = options.run(options)
        sys.stdout.flush()  # here, where a full disk can still be explained
        return status
    except BrokenPipeError:  # as after `| head`, which is no mistake
        return SIGNALLED + signal.SIGPIPE
    except KeyboardInterrupt:
        print(f"lasar {options.command}: interrupted", file=sys.stderr)
        return SIGNALLED + signal.SIGINT
    except Exception as error:
        if "traceback" in options or (cause := _explain(error)) is None:
            raise
        print(f"lasar {options.command}:", *map(str.strip, cause.splitlines()), file=sys.stderr)
        return FAILED
    finally:
        _drop_unwritable_output()


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="lasar", description="An embodied agent that runs on fused kernels.")
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for _, name, _ in iter_modules(commands.__path__):
        command = import_module(f"{commands.__name__}.{name}")
        subparser = subparsers.add_parser(name, help=command.SUMMARY, description=command.SUMMARY)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    return parser


def _path(text: str) -> Path:
    if not text:  # as from an unset variable, which would otherwise mean the current folder
        raise argparse.ArgumentTypeError("the path is empty")
    return Path(os.path.expanduser(text))  # noqa: PTH111  A shell leaves `--out=~/x`, and Path's method fails on `~x`.


def _own_the_process() -> None:
    # Searching torch's and Transformers' objects for cycles as they load would take a second. Skipping the search at
    # exit would save another, but Triton 3.9 then prints a page of leaks.
    gc.set_threshold(10_000)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a scheduler's stop is as clean as Ctrl-C


def _explain(error: Exception) -> str | None:
    """None for what can only be our own fault, which keeps its traceback."""
    # Python's own import errors carry the module's name. Ours carry none, and already say what to install.
    if isinstance(error, ModuleNotFoundError) and error.name:
        return f"{error.name} is not installed: pip install 'lasar-kernels[agent]'"
    if isinstance(error, BrokenExecutor):
        return "a worker process died, perhaps for lack of memory"
    if isinstance(error, getattr(sys.modules.get("torch"), "OutOfMemoryError", ())):
        return "the GPU ran out of memory: try a smaller batch, fewer workers or quantization"
    if isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error):  # torch has no class for the latter
        return "ran out of memory: try a smaller batch, smaller images or fewer workers"
    return str(error) if isinstance(error, OSError | ValueError | FloatingPointError | ModuleNotFoundError) else None


def _drop_unwritable_output() -> None:
    """Python would try to write it again as it exits, and complain a second time."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


if __name__ == "__main__":
    sys.exit(main())

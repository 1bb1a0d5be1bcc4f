"""The `lasar` command: it finds the subcommands, and turns a user's mistake into one line."""

import argparse
import sys
from collections.abc import Sequence
from concurrent.futures import BrokenExecutor
from importlib import import_module
from pkgutil import iter_modules

from lasar import commands

INTERRUPTED = 130  # what a shell reports for SIGINT


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        return options.run(options)
    except KeyboardInterrupt:
        print(f"lasar {options.command}: interrupted", file=sys.stderr)
        return INTERRUPTED
    except Exception as error:
        if options.traceback or (cause := _explain(error)) is None:
            raise
        print(f"lasar {options.command}: {cause}", file=sys.stderr)
        return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="lasar", description="An embodied agent that runs on fused kernels.")
    parser.add_argument("--traceback", action="store_true", help="show where an error came from")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for _, name, _ in iter_modules(commands.__path__):
        command = import_module(f"{commands.__name__}.{name}")
        subparser = subparsers.add_parser(name, help=command.SUMMARY, description=command.SUMMARY)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    return parser


def _explain(error: Exception) -> str | None:
    """None for what can only be our own fault, which keeps its traceback."""
    # Python's own import errors carry the module's name. Ours carry none, and already say what to install.
    if isinstance(error, ModuleNotFoundError) and error.name:
        return f"{error.name} is not installed: pip install 'lasar-kernels[agent]'"
    if isinstance(error, BrokenExecutor):
        return "a worker process died, perhaps for lack of memory"
    if isinstance(error, getattr(sys.modules.get("torch"), "OutOfMemoryError", ())):
        return "the GPU ran out of memory: try a smaller batch, fewer workers or quantization"
    return str(error) if isinstance(error, OSError | ValueError | FloatingPointError | ModuleNotFoundError) else None


if __name__ == "__main__":
    sys.exit(main())

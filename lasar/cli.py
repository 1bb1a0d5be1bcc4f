"""The `lasar` command. Each subcommand imports what it needs, so that `--help` is quick and works in any install."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

INTERRUPTED = 130  # what a shell reports for SIGINT


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        return options.run(options)
    except KeyboardInterrupt:
        print(f"lasar {options.command}: interrupted", file=sys.stderr)
        return INTERRUPTED
    except (OSError, ValueError, FloatingPointError, ModuleNotFoundError) as error:
        if options.traceback:
            raise
        print(f"lasar {options.command}: {error}", file=sys.stderr)
        return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="lasar", description="An embodied agent that runs on fused kernels.")
    parser.add_argument("--traceback", action="store_true", help="show where an error came from")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    summary = "train a small agent in generated houses, and test it in new ones"
    demo = commands.add_parser("demo", help=summary, description=f"{summary}; under 10 minutes on 2 cores")
    demo.add_argument("--out", type=Path, metavar="DIR", help="a new or empty folder (default: the next runs/demo-N)")
    demo.add_argument("--device", help="cpu, cuda or cuda:N (default: the GPU if there is one)")
    demo.add_argument("--seed", type=int, default=0, help="of the training houses and the weights (default: 0)")
    demo.set_defaults(run=_demo)

    summary = "describe this installation, and check each kernel on each device"
    commands.add_parser("doctor", help=summary, description=summary).set_defaults(run=_doctor)
    return parser


def _demo(options: argparse.Namespace) -> int:
    try:
        from lasar.training.demo import run_demo
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"{error.name} is not installed: pip install 'lasar-kernels[agent]'") from error
    run_demo(options.out, device=options.device, seed=options.seed)
    return 0


def _doctor(_: argparse.Namespace) -> int:
    from lasar.doctor import examine

    return 0 if examine() else 1


if __name__ == "__main__":
    sys.exit(main())

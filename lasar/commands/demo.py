"""`lasar demo`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

SUMMARY = "train a small agent in generated houses, and test it in new ones"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, metavar="DIR", help="a new or empty folder (default: the next runs/demo-N)")
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: the GPU if there is one)")
    parser.add_argument("--seed", type=int, default=0, help="of the training houses and the weights (default: 0)")


def run(options: Namespace) -> int:
    from lasar.training.demo import run_demo

    run_demo(options.out, device=options.device, seed=options.seed)
    return 0

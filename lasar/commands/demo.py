"""`lasar demo`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

SUMMARY = "train a small agent in generated houses, and test it in new ones"


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", type=Path, metavar="DIR", help="a new or empty folder (default: the next runs/demo-N)")
    add("--device", help="cpu, cuda or cuda:N (default: the GPU if there is one)")
    add("--seed", type=int, default=0, help="of the training houses and the weights (default: 0)")
    add("--long", action="store_true", help="train ten times as long, for a better agent")
    add("--ablation", action="store_true", help="train the paper's six rows with three seeds; repeat it to resume")


def run(options: Namespace) -> int:
    from lasar.folders import require_free
    from lasar.training.budget import LONG, check_seed

    # `run_demo` checks these too, but only after the seconds that torch takes to load.
    check_seed(options.seed)
    if options.out and not options.ablation:
        require_free(options.out)

    from lasar.training.ablation import run_ablation
    from lasar.training.demo import run_demo

    settings = {"device": options.device, "seed": options.seed, "budget": LONG if options.long else None}
    if options.ablation:
        print(run_ablation(options.out or Path("runs/ablation"), **settings), end="")
    else:
        run_demo(options.out, **settings)
    return 0

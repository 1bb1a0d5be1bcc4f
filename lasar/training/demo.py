"""`lasar demo`: from nothing to a trained `tiny` agent, scored in houses that it has never seen."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path

import torch
from joblib import Parallel, delayed
from torch import Tensor

from lasar.devices import choose_device
from lasar.doctor import describe
from lasar.evaluation import Scores, compare, roll_out, write_report
from lasar.evaluation.tables import print_scores
from lasar.folders import claim, locking, write_json
from lasar.model import Lasar, load_model, save_model
from lasar.training.budget import Budget, check_seed
from lasar.training.display import Display
from lasar.training.pool import cancelling, starting_workers
from lasar.training.recipe import Groundwork, Journal, demo_config, one_thread, stream_for, unseen_tasks


def run_demo(
    out: str | Path | None, *, device: str | None = None, seed: int = 0, budget: Budget | None = None
) -> Scores:
    """Leave checkpoints, `metrics.json` and `report.html` in `out`, a new or empty folder, and return the metrics."""
    check_seed(seed)
    started, budget, where = time.perf_counter(), budget or Budget(), choose_device(device)
    blind_budget = min(budget, Budget(), key=lambda size: sum(size.rounds))
    claim(out := Path(out or _next_folder()).expanduser())

    with locking(out), one_thread() as cores, closing(Display()) as display:
        display.console.print(f"LASAR demo, seed {seed}, on {describe(where)}\n", style="bold")
        groundwork = Groundwork(budget, seed, where, display, workers=cores)
        with _blind_agent(groundwork, blind_budget, meanwhile=cores > 1) as wait_for_blind:
            trainer = groundwork.train(demo_config(), display)
            save_model(trainer.model, out / "checkpoint")
            display.save(out)
            tasks = unseen_tasks(budget)
            saved = stream_for(load_model(out / "checkpoint", device=where), len(tasks))
            driven = roll_out(saved, tasks, without_recall=True)
            rollouts = list(display.track("Driving and answering in new houses", driven, len(tasks)))
            with display.waiting(f"Finishing the agent without images ({sum(blind_budget.rounds):,} steps)"):
                save_model(blind := wait_for_blind(), out / "blind")
        with display.waiting("Testing the blind baselines and the expert"):
            metrics = compare(rollouts, tasks, groundwork.priors, blind=stream_for(blind, len(tasks)))

        write_json(out / "metrics.json", metrics)
        facts = {
            "Device": describe(where),
            "Seed": seed,
            "Parameters": f"{sum(parameter.numel() for parameter in trainer.model.parameters()):,}",
            "Training": f"{sum(budget.rounds):,} steps of {budget.batch_size} episodes",
            "Training without images": f"{sum(blind_budget.rounds):,} steps",
            "Time": f"{time.perf_counter() - started:.0f} s",
        }
        usage = trainer.atlas_usage.tolist()
        write_report(out / "report.html", metrics, rollouts, curves=display.curves(), atlas_usage=usage, facts=facts)
        say = display.console.print
        say()
        print_scores(metrics, display.console, " in houses never seen in training")
        say(f"Done in {time.perf_counter() - started:.0f} s. Replays and curves: {out / 'report.html'}")
        say(f"The agent: lasar.Agent.from_pretrained({str(out / 'checkpoint')!r})")
    return metrics


@contextmanager
def _blind_agent(groundwork: Groundwork, budget: Budget, meanwhile: bool) -> Iterator[Callable[[], Lasar]]:
    """A way to get the agent that sees no images. It trains in another process, or else when it is asked for."""
    shared, seed, device = groundwork if groundwork.budget == budget else None, groundwork.seed, groundwork.device
    with starting_workers():
        job = Parallel(1 + meanwhile, return_as="generator")([delayed(_train_blind)(shared, budget, seed, device)])

    def wait() -> Lasar:
        (weights,) = job
        model = Lasar(replace(demo_config(), blind=True), device=device)
        model.load_state_dict(weights)
        return model

    with cancelling(job):
        yield wait


def _train_blind(groundwork: Groundwork | None, budget: Budget, seed: int, device: torch.device) -> dict[str, Tensor]:
    with one_thread():
        groundwork = groundwork or Groundwork(budget, seed, device, Journal())
        return groundwork.train(replace(demo_config(), blind=True), Journal()).model.cpu().state_dict()


def _next_folder() -> Path:
    Path("runs").mkdir(exist_ok=True)
    for number in count(1):
        with suppress(FileExistsError):
            (out := Path("runs", f"demo-{number}")).mkdir()
            break
    return out

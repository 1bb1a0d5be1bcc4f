"""`lasar demo --ablation`: the paper's rows, each trained and tested as the demo's agent is, with several seeds."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import lru_cache
from pathlib import Path
from statistics import fmean, stdev

import torch
from filelock import FileLock
from joblib import Parallel, delayed

from lasar.devices import choose_device
from lasar.evaluation import Scores, roll_out, score
from lasar.evaluation.protocol import QUESTIONS
from lasar.folders import atomically, claim_or_resume, read_json, write_json
from lasar.model import ModelConfig, load_model, save_model
from lasar.training.budget import Budget, check_seed
from lasar.training.feature_cache import digest
from lasar.training.pool import cancelling, starting_workers
from lasar.training.recipe import Groundwork, Journal, demo_config, one_thread, stream_for, unseen_tasks

SEEDS = 3
MAX_WORKERS = 4  # each holds its own episodes: 2 GB at the demo's budget
CAVEAT = "Generated houses are not Matterport3D, so these figures are not comparable with the paper's."
NAMES = {
    "full": "Full",
    "il": "IL",
    "il-qa": "IL+QA",
    "no-geo": "w/o Geo",
    "no-sem": "w/o Sem",
    "no-aux": "w/o Aux",
}
COLUMNS = {
    "sr": "SR",
    "spl": "SPL",
    "qa_acc": "QA-Acc",
    "qa_acc_held_out": "QA-Acc, held out",
    "gca": "GCA",
    "cmc": "CMC",
    "sr_at_wa": "SR@WA",
    "atlas_perplexity": "Atlas perplexity",
    "map_spread": "Map spread",
}


def row_config(row: str) -> ModelConfig:
    full = demo_config()

    def without(*terms: str) -> ModelConfig:
        return replace(full, loss=replace(full.loss, **{f"{term}_weight": 0.0 for term in terms}))  # type: ignore[arg-type]

    return {
        "full": full,
        "il": without("qa", "crl", "semantic", "episodic"),
        "il-qa": without("crl"),
        "no-geo": replace(full, uses_geometry=False),
        "no-sem": replace(without("semantic"), uses_map=False),
        "no-aux": without("semantic", "episodic"),
    }[row]


def run_ablation(out: Path, *, device: str | None = None, seed: int = 0, budget: Budget | None = None) -> str:
    """Train what `out` still lacks of each row, with three seeds from `seed` on. Returns the table, in Markdown."""
    budget, where, seeds = budget or Budget(), choose_device(device), range(seed, seed + SEEDS)
    for each in seeds:
        check_seed(each)
    configs = {row: asdict(row_config(row)) for row in NAMES}
    claim_or_resume(out / "ablation.json", {"seeds": list(seeds), **asdict(budget), "rows": digest(configs)[:12]})

    runs = {(row, each): out / f"{row}-{each}" for each in seeds for row in NAMES}
    due = {run: folder for run, folder in runs.items() if not (folder / "metrics.json").exists()}
    print(f"{len(due)} of {len(runs)} runs to do, in {out}", flush=True)
    with one_thread() as cores:
        with starting_workers():
            jobs = [delayed(_run)(folder, *run, budget, where) for run, folder in due.items()]
            finished = Parallel(min(cores, MAX_WORKERS), return_as="generator_unordered", pre_dispatch="n_jobs")(jobs)
        with cancelling(finished):
            for folder in finished:
                scores = read_json(folder / "metrics.json")
                shown = (f"{COLUMNS[key]} {scores[key]:.1%}" for key in ("sr", "qa_acc") if key in scores)
                print(f"{folder.name}: {', '.join(shown)}", flush=True)
    _groundwork.cache_clear()

    table = tabulate({row: [read_json(runs[row, each] / "metrics.json") for each in seeds] for row in NAMES})
    with atomically(out / "table.md") as partial:
        partial.write_text(table, encoding="utf-8")
    return table


def tabulate(rows: Mapping[str, Sequence[Scores]]) -> str:
    """Each metric's mean ± sample standard deviation over a row's seeds. Scores are in percent."""

    def cell(key: str, runs: Sequence[Scores]) -> str:
        if not all(key in scores for scores in runs):
            return ""
        scale, digits = {"atlas_perplexity": (1, 0), "map_spread": (1, 2)}.get(key, (100, 1))
        values = [scale * scores[key] for scores in runs]
        return f"{fmean(values):.{digits}f} ± {stdev(values):.{digits}f}"

    lines = [["", *COLUMNS.values()], ["---"] * (1 + len(COLUMNS))]
    lines += [[NAMES[row], *(cell(key, runs) for key in COLUMNS)] for row, runs in rows.items()]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines) + f"\n{CAVEAT}\n"


def _run(folder: Path, row: str, seed: int, budget: Budget, device: torch.device) -> Path:
    folder.mkdir(exist_ok=True)
    with FileLock(folder / ".lock"), one_thread():  # another command may be at this run
        config, checkpoint = row_config(row), folder / "checkpoint"
        if not checkpoint.exists():
            trainer = _groundwork(budget, seed, device).train(config, journal := Journal())
            journal.save(folder)
            save_model(trainer.model, checkpoint)
        tasks = unseen_tasks(budget)
        stream = stream_for(load_model(checkpoint, device=device), len(tasks))
        scores = score(roll_out(stream, tasks, questions=QUESTIONS if config.loss.qa_weight else 0, keep_frames=False))
        last = read_json(folder / "training.json")["last"]
        write_json(folder / "metrics.json", scores | {key: last[key] for key in COLUMNS if key in last})
    return folder


@lru_cache(maxsize=1)  # runs come seed by seed
def _groundwork(budget: Budget, seed: int, device: torch.device) -> Groundwork:
    return Groundwork(budget, seed, device, Journal())

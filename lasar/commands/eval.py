"""`lasar eval`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from lasar.commands.score import as_table
from lasar.options import SCANS, add_scan_arguments, given, open_scans, refuse

if TYPE_CHECKING:
    from lasar.evaluation import Rollout
    from lasar.evaluation.job import Evaluation

SUMMARY = "score a checkpoint against blind baselines and the expert, in generated houses or on a benchmark"

EPISODES = 200
MODEL, JOB = ("device", "quantization"), ("blind", "training_data", "questions", "max_steps", "batch_size", "workers")
ROLLOUTS = "episodes", "replay", "split", "seed", *JOB, *SCANS


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", type=Path, metavar="CHECKPOINT", help="a checkpoint folder, such as runs/demo-1/checkpoint")
    add("--out", type=Path, required=True, metavar="DIR", help="a new or empty folder, or one to resume or extend")
    add("--quantization", choices=("int8", "nf4"), help="of the reasoner (default: as it is stored)")
    add("--device", help="cpu, cuda:N, or cuda to share the GPUs among the workers (default: cuda if present)")
    add = parser.add_argument_group("rollouts").add_argument
    add("--episodes", type=int, metavar="N", help=f"how many (default: {EPISODES} houses, or all of a VLN-CE file)")
    add("--questions", type=int, metavar="N", help="at most this many an episode, each in three wordings (default: 6)")
    add("--multiple-choice", action="store_true", default=None, help="offer options (default: free answers)")
    add("--max-steps", type=int, metavar="N", help="of an episode (default: 500)")
    add("--blind", type=Path, metavar="CHECKPOINT", help="an agent trained without images, as another baseline")
    add("--training-data", type=Path, metavar="STORE", help="fit the blind baselines to it; houses need none")
    add("--batch-size", type=int, metavar="N", help="episodes that each process runs at once (default: 16)")
    add("--workers", type=int, metavar="N", help="processes, each with the model (default: 1, more for tiny)")
    add("--replay", metavar="EPISODE", help="also save this episode, such as test-7, as an animation: replay.webp")
    add = parser.add_argument_group("generated houses, the default").add_argument
    add("--split", choices=("val", "test"), help="(default: test)")
    add("--seed", type=int, help="no two share a house; the demo is tested in those of 0 (default: 0)")
    add_scan_arguments(parser)
    add = parser.add_argument_group("VSI-Bench, in place of rollouts").add_argument
    add("--vsibench", type=Path, metavar="FILE", help="its questions, as Parquet or JSON Lines")
    add("--videos", type=Path, metavar="DIR", help="the folder that holds DATASET/SCENE_NAME.mp4")
    add("--fps", type=float, help="frames to take from each second of a video (default: 2)")
    add = parser.add_argument_group("recorded episodes, in place of rollouts; takes --multiple-choice").add_argument
    add("--store", type=Path, metavar="STORE", help="ask its questions along its walks, as for the published MindCraft")


def run(options: Namespace) -> int:
    if options.vsibench:
        return _run_vsibench(options)
    refuse(options, "without --vsibench", "videos", "fps")
    if options.store:
        return _run_store(options)
    refuse(options, *(("with --vlnce", "split", "seed") if options.vlnce else ("without --vlnce", *SCANS)))

    from lasar.evaluation.job import Evaluation, require_readable
    from lasar.mindcraft import Houses
    from lasar.model import load_config

    body, episodes = load_config(options.checkpoint).embodiment, options.episodes
    scans = open_scans(options, body) if options.vlnce else None
    suite = scans or Houses(
        options.split or "test", body, EPISODES if episodes is None else episodes, options.seed or 0
    )
    job = Evaluation(options.checkpoint, suite, options.out, **given(options, *JOB, *MODEL, "multiple_choice"))
    if options.replay not in (None, *job.task_ids):
        raise ValueError(f"there is no episode {options.replay!r} to replay; the first is {job.task_ids[0]!r}")
    if scans:
        texts = {name: route.instruction.instruction_text.strip() for name, route in scans.routes.items()}
        require_readable(job.checkpoint, texts)

    with job.run() as rollouts:
        if scans:
            from lasar.evaluation.leaderboard import write_leaderboard

            walks = {rollout.episode.task.id: (rollout.episode.poses, rollout.episode.actions) for rollout in rollouts}
            print(f"For the leaderboard: {write_leaderboard(job.out, scans, walks)}")
        if suite.has_goals:
            _score(job, rollouts)
        if options.replay:
            from lasar.evaluation.animation import save_replay

            save_replay(job.out / "replay.webp", job.with_frames(rollouts[job.task_ids.index(options.replay)]))
            print(f"The replay of {options.replay}: {job.out / 'replay.webp'}")
    return 0


def _score(job: "Evaluation", rollouts: list["Rollout"]) -> None:
    from lasar.evaluation import is_success, write_report
    from lasar.evaluation.answers import write_answers
    from lasar.evaluation.curves import read_curves
    from lasar.evaluation.replays import choose_replays
    from lasar.evaluation.tables import print_scores
    from lasar.folders import write_json

    write_json(job.out / "metrics.json", metrics := job.metrics(rollouts))
    print_scores(metrics)
    if any(rollout.answers for rollout in rollouts):
        write_answers(job.out / "answers.jsonl", ((r.episode.task.id, r.answers, is_success(r)) for r in rollouts))
    replays = {rollout.episode.task.id: job.with_frames(rollout) for rollout in choose_replays(rollouts)}
    facts = {
        "Checkpoint": job.checkpoint,
        "Tasks": f"{job.suite.settings['world']}, {job.suite.split}",
        "Answers": "multiple choice" if job.multiple_choice else "free text",
        "Quantization": job.quantization or "as stored",
    }
    shown = [replays.get(rollout.episode.task.id, rollout) for rollout in rollouts]
    write_report(job.out / "report.html", metrics, shown, curves=read_curves(job.checkpoint), facts=facts)
    print(f"Intervals, question types and replays: {job.out / 'report.html'}")


def _run_vsibench(options: Namespace) -> int:
    refuse(options, "with --vsibench", "store", "multiple_choice", *ROLLOUTS)
    if options.videos is None:
        raise ValueError("--vsibench needs --videos, the folder that holds DATASET/SCENE_NAME.mp4")

    from lasar.evaluation.watching import evaluate_vsibench

    files = options.checkpoint, options.vsibench, options.videos, options.out
    print(as_table(evaluate_vsibench(*files, **given(options, *MODEL, "fps"))))
    print(f"The predictions: {options.out / 'predictions.jsonl'}")
    return 0


def _run_store(options: Namespace) -> int:
    refuse(options, "with --store", *ROLLOUTS)

    from lasar.evaluation.watching import evaluate_store

    files = options.checkpoint, options.store, options.out
    print(as_table(evaluate_store(*files, **given(options, *MODEL, "multiple_choice"))))
    print(f"The answers: {options.out / 'answers.jsonl'}")
    return 0

"""`lasar eval`: the scores of the Python interface, however the job is shared out, stopped or extended."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from torch.utils.tensorboard import SummaryWriter

from lasar import Agent
from lasar.cli import main
from lasar.evaluation import BlindPriors, compare, job, roll_out, worker
from lasar.evaluation.answers import score_files
from lasar.evaluation.curves import read_curves
from lasar.mindcraft import Houses, generate_episode, generate_task, vocabulary_texts
from lasar.mindcraft.recording import record_suite
from lasar.mindcraft.store import Store, StoreWriter
from lasar.model import Stream, load_model, save_model
from tests.commands import contents, refusal, running_until
from tests.model.small_model import small_config, small_model

BODY = small_config().embodiment
EPISODES, STEPS, QUESTIONS, ROWS = 6, 14, 3, 2


def wanderer(path, **changes):
    """Untrained, but its actions follow what it is shown, and it seldom stops."""
    config = small_config(max_instruction_tokens=128, **changes)
    model = small_model(replace(config, reasoner=replace(config.reasoner, vocabulary=tuple(vocabulary_texts()))))
    episode, stream = generate_episode("train", 0, config.embodiment, questions=0), Stream(model)
    stream.reset(0, episode.instruction)
    logits = torch.cat([stream.step(frame[None], [step % 4]) for step, frame in enumerate(episode.frames[:STEPS])])
    with torch.no_grad():  # or one action would always win
        model.action_head.bias -= logits.mean(0) + 3 * logits.std(0) * torch.tensor([1, 0, 0, 0])
    save_model(model, path)
    return path


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("inputs")
    (root / "run").mkdir()
    (root / "run" / "run.json").write_text("{}")
    with SummaryWriter(root / "run" / "logs") as log:
        for step, value in ((1, 4.0), (2, 9.0), (2, 3.0)):  # as after a kill and a restart
            log.add_scalar("loss/action", value, step)
    record_suite(Houses("train", BODY, 8), root / "store")
    checkpoints = wanderer(root / "run" / "checkpoint"), wanderer(root / "blind", blind=True)
    return SimpleNamespace(agent=checkpoints[0], blind=checkpoints[1], store=root / "store")


def command(files, out, *more):
    sizes = "--episodes", EPISODES, "--max-steps", STEPS, "--questions", QUESTIONS, "--batch-size", ROWS
    baselines = "--blind", files.blind, "--training-data", files.store
    words = "eval", files.agent, "--out", out, "--device", "cpu", "--multiple-choice", *sizes, *baselines, *more
    return list(map(str, words))


@pytest.fixture(scope="module")
def whole(files, tmp_path_factory):
    out = tmp_path_factory.mktemp("eval")
    assert main(command(files, out)) == 0
    return out


def test_the_scores_are_those_of_the_python_interface(files, whole):
    tasks = [generate_task("test", index, BODY) for index in range(EPISODES)]
    limits = {"questions": QUESTIONS, "max_steps": STEPS}
    agent, blind = (Stream(load_model(path), ROWS) for path in (files.agent, files.blind))
    rollouts = list(roll_out(agent, tasks, multiple_choice=True, without_recall=True, **limits))
    assert len({tuple(rollout.episode.actions) for rollout in rollouts}) > 1
    metrics = json.loads((whole / "metrics.json").read_text())
    assert metrics == compare(rollouts, tasks, BlindPriors(Store(files.store)), blind=blind, **limits)
    assert len(metrics["baselines"]) == 6 and "sr" not in metrics["baselines"]["no_images_same_questions"]
    assert {"ne", "os", "sr", "spl", "ndtw", "sdtw", "qa_acc_held_out", "cmc"} <= metrics["agent"]["intervals"].keys()
    rescored = score_files([whole / "answers.jsonl"])
    assert all(rescored[key] == metrics["agent"][key] for key in ("qa_acc", "qa_acc_held_out", "cmc"))


def test_the_report_has_every_part(files, whole, tmp_path):
    page = (whole / "report.html").read_text(encoding="utf-8")
    for part in ("no images same questions", "Training curves", "Atlas usage", "Cognitive maps", "Floor plan"):
        assert part in page
    assert read_curves(files.agent) == {"loss: action": [(1, 4), (2, 3)]}
    assert read_curves(tmp_path / "checkpoint") == {}
    (tmp_path / "training.json").write_text('{"last": {}, "curves": {"qa loss": [[0, 2.5]]}}')
    assert read_curves(tmp_path / "checkpoint") == {"qa loss": [(0, 2.5)]}
    assert read_curves(tmp_path / "blind") == {}


def test_a_killed_job_resumes_in_two_processes_to_the_same_bytes(files, whole, tmp_path):
    with running_until(lambda: any(tmp_path.glob("rollouts/agent/*.gz")), *command(files, tmp_path)) as process:
        process.kill()
    done = {file: file.stat().st_ino for file in tmp_path.glob("rollouts/*/*.gz")}
    assert not (tmp_path / "metrics.json").exists()
    assert main(command(files, tmp_path, "--workers", 2)) == 0
    assert contents(tmp_path) == contents(whole)
    assert all(file.stat().st_ino == inode for file, inode in done.items())


def test_a_finished_job_replays_without_a_model_and_names_a_damaged_file(files, whole, tmp_path, monkeypatch, capsys):
    out = shutil.copytree(whole, tmp_path / "eval")
    monkeypatch.setattr(worker, "load_model", None)
    assert main(command(files, out, "--replay", "test-1")) == 0
    with Image.open(out / "replay.webp") as replay:
        assert replay.n_frames > 1
    (file := out / "rollouts" / "agent" / "test-2.json.gz").write_bytes(b"")
    assert f"{file} is damaged" in refusal(capsys, *command(files, out))


def test_houses_need_no_training_data_and_generate_it_once(files, tmp_path, monkeypatch):
    monkeypatch.setattr(job, "PRIOR_HOUSES", 3)

    def evaluate(episodes):
        evaluation = job.Evaluation(files.agent, Houses("val", BODY, episodes), tmp_path, questions=1, max_steps=2)
        with evaluation.run() as rollouts:
            assert evaluation.metrics(rollouts)["baselines"]["random"]["episodes"] == episodes
        assert len(evaluation.priors) == 3

    evaluate(1)
    monkeypatch.setattr(job, "expert_records", None)
    evaluate(2)


def test_a_job_holds_its_folder_until_its_last_file_is_written(files, whole, tmp_path, monkeypatch, capsys):
    arguments, refusals = command(files, shutil.copytree(whole, tmp_path / "eval")), []
    monkeypatch.setattr("lasar.evaluation.write_report", lambda *_, **__: None)
    monkeypatch.setattr(
        "lasar.evaluation.animation.save_replay", lambda *_: refusals.append(refusal(capsys, *arguments))
    )
    assert main([*arguments, "--replay", "test-1"]) == 0
    assert "another job is writing" in refusals[0]


def test_asking_for_fewer_episodes_leaves_the_scores_alone(files, whole, capsys):
    before = contents(whole)
    assert "episodes past the first 2" in refusal(capsys, *command(files, whole, "--episodes", 2, "--replay", "test-1"))
    assert contents(whole) == before


def test_training_data_without_questions_gives_no_answering_baseline_to_beat(files, tmp_path):
    store, _ = record_suite(Houses("train", BODY, 1), tmp_path / "store", questions=0)
    evaluation = job.Evaluation(
        files.agent, Houses("val", BODY, 1), tmp_path / "out", training_data=store.path, max_steps=2
    )
    with evaluation.run() as rollouts:
        metrics = evaluation.metrics(rollouts)
    assert "qa_acc" in metrics["agent"] and metrics["baselines"].keys() == {"random", "forward"}


def test_mistakes_are_refused_before_any_work(files, whole, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(worker, "load_model", None)
    record_suite(Houses("train", replace(BODY, turn_angle=30), 1), tmp_path / "turning")
    record_suite(Houses("test", BODY, 1), tmp_path / "test")
    other_body = wanderer(tmp_path / "tall", blind=True, embodiment=replace(BODY, camera_height=1.5))
    for options, complaint in [
        (("--training-data", tmp_path / "turning"), "turn_angle is 15.0, not 30"),
        (("--training-data", tmp_path / "test"), "holds the test split"),
        (("--blind", other_body), "camera_height is 1.25, not 1.5"),
        (("--blind", files.agent), "this one sees them"),
        (("--blind", tmp_path), "not a LASAR checkpoint"),
        (("--replay", "test-99"), "no episode 'test-99'"),
        (("--batch-size", 0), "at least 1"),
        (("--max-steps", 10**6), "must be under 10,000"),
        (("--device", "tpu"), "no device 'tpu'"),
        (("--fps", 1), "--fps does not apply without --vsibench"),
    ]:
        assert complaint in refusal(capsys, *command(files, tmp_path / "new", *options))
    assert not (tmp_path / "new").exists()
    assert "whose max_steps is 14 and not 9" in refusal(capsys, *command(files, whole, "--max-steps", 9))
    with pytest.raises(ValueError, match="image_width is 16, not 32"):
        job.Evaluation(files.agent, Houses("test", replace(BODY, image_width=32), 1), tmp_path / "new")
    with pytest.raises(ValueError, match="episode 7: the instruction has 200 tokens"):
        job.require_readable(files.agent, {"6": "go left", "7": "go left " * 100})


def test_a_refusal_loads_no_torch(files, whole, tmp_path):
    (tmp_path / "notes.txt").touch()
    mistakes = [
        command(files, tmp_path),
        command(files, whole, "--max-steps", 9),
        ["eval", str(files.agent), "--store", str(files.store), "--out", str(tmp_path)],
    ]
    program = (
        f"import sys; from lasar.cli import main; assert all(map(main, {mistakes})) and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_stores_questions_are_asked_along_its_walks(files, tmp_path, monkeypatch, capsys):
    store, _ = record_suite(Houses("val", BODY, 2), tmp_path / "store", questions=3)
    seen, step = [], Agent.step

    def note(agent, frame, previous):
        seen.append((frame, previous))
        step(agent, frame, previous)

    def recite(agent, question, options):
        """The true answer in the first episode, if the latest frame and the action before it are the query's own."""
        frame, previous = seen[-1]
        for query in (record := store.record(0)).queries:
            is_there = (frame == store.frames(0, [query.step])).all()
            if query.question == question and is_there and previous == [None, *record.actions][query.step]:
                return options[options.index(query.answer)]
        return ""

    monkeypatch.setattr(Agent, "step", note)
    monkeypatch.setattr(Agent, "ask", recite)
    out = tmp_path / "out"
    arguments = list(map(str, ("eval", files.agent, "--store", store.path, "--out", out, "--multiple-choice")))
    assert main(arguments) == 0
    metrics = json.loads((out / "metrics.json").read_text())
    assert metrics["qa_acc"] == 0.5 and metrics.items() <= score_files([out / "answers.jsonl"]).items()

    before = contents(out)
    (out / "episodes" / "000000.json").unlink()
    seen.clear()
    assert main(arguments) == 0
    assert contents(out) == before and len(seen) == store.record(0).queries[-1].step + 1
    assert "holds the train split" in refusal(capsys, *arguments, "--store", files.store)


def test_episodes_that_share_an_id_are_scored_apart_with_their_intervals(files, tmp_path, capsys):
    source, writer = Store(files.store), StoreWriter(tmp_path / "store", BODY, "val", {})
    for number in range(2):
        record = source.record(number)
        writer.write(number, replace(record, id="walk", queries=record.queries[:1]), source.frames(number))
    out = tmp_path / "out"
    assert main(list(map(str, ("eval", files.agent, "--store", writer.finish().path, "--out", out)))) == 0
    scores = score_files([out / "answers.jsonl"])
    low, high = scores["intervals"]["qa_acc"]
    assert scores["episodes"] == 2 and f"{scores['qa_acc']:.1%}  ({low:.1%} to {high:.1%})" in capsys.readouterr().out


def test_a_job_never_mixes_two_checkpoints_and_a_failed_start_frees_its_folder(files, whole, tmp_path, capsys):
    damaged = SimpleNamespace(**vars(files) | {"agent": shutil.copytree(files.agent, tmp_path / "damaged")})
    save_file({}, damaged.agent / "lasar.safetensors")
    assert "whose checkpoint is" in refusal(capsys, *command(damaged, whole))
    assert "do not fit" in refusal(capsys, *command(damaged, tmp_path / "out"))
    assert contents(tmp_path / "out") == {}

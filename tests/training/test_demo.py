import json
import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import load_file

from lasar import Action, Agent
from lasar.cli import main
from lasar.evaluation.baselines import BASELINES
from lasar.folders import is_free
from lasar.model import load_config
from lasar.training import demo
from lasar.training.loop import Trainer

BUDGET = demo.Budget(
    picture_houses=4, encoder_steps=5, expert_houses=12, rounds=(12, 4), dagger_houses=3, batch_size=3, test_houses=2
)


@pytest.fixture(autouse=True)
def small_budget(monkeypatch, tmp_path):
    monkeypatch.setattr(demo, "Budget", lambda: BUDGET)
    monkeypatch.setitem(demo.roll_out.__kwdefaults__, "max_steps", 100)  # enough for the expert; the others never stop
    monkeypatch.chdir(tmp_path)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def weights(run):
    return {
        (file.relative_to(run), key): value
        for file in run.rglob("*.safetensors")
        for key, value in load_file(file).items()
    }


def test_demo_leaves_a_working_run_and_repeats_it_in_a_fresh_folder(tmp_path, monkeypatch, capsys):
    assert main(["demo", "--device", "cpu"]) == 0
    printed, run = capsys.readouterr().out, tmp_path / "runs/demo-1"
    for words in ("native back end", "ST-CRL filled", "atlas perplexity", "blind: common answer", "expert"):
        assert words in printed
    assert sorted(path.name for path in run.iterdir() if path.name != ".lock.partial") == [
        "blind",
        "checkpoint",
        "metrics.json",
        "report.html",
        "training.json",
    ]

    metrics = json.loads((run / "metrics.json").read_text())
    assert all(0 <= metrics["agent"][key] <= 1 for key in ("sr", "spl", "ndtw", "qa_acc", "cmc"))
    assert metrics["baselines"].keys() == set(BASELINES)
    assert "qa_acc_L1.1_no_recall" in metrics["agent"]
    assert load_config(run / "blind").blind
    assert metrics["expert"]["sr"] == 1

    agent, frame = Agent.from_pretrained(run / "checkpoint", device="cpu"), np.zeros((48, 80, 3), np.uint8)
    agent.reset("Turn left and enter the kitchen.")
    assert isinstance(agent.step(frame), Action)
    agent.observe(frame)
    assert agent.ask("Which room are you in?", ["gym", "office"]) in ("gym", "office")

    torch.set_num_threads(2)  # other processes now render the houses and train the blind agent
    monkeypatch.setattr(demo, "write_report", Mock())
    assert main(["demo", "--device", "cpu"]) == 0
    torch.testing.assert_close(weights(tmp_path / "runs/demo-2"), weights(run), rtol=0, atol=0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_demo_runs_on_cuda(tmp_path):
    demo.run_demo(tmp_path, device="cuda")
    assert all(value.isfinite().all() for value in weights(tmp_path).values())
    assert (tmp_path / "report.html").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--out", "old"], "nothing is written over"),
        (["--out", "old/metrics.json"], "nothing is written over"),
        (["--out", "old/metrics.json/below"], "Not a directory"),
        (["--device", "tpu"], "no device 'tpu'"),
        (["--device", "cuda:99"], "no device 'cuda:99'"),
        (["--seed", "-1"], "seed"),
    ],
)
def test_a_mistake_gives_one_line_and_touches_nothing(arguments, cause, tmp_path, capsys):
    (tmp_path / "old").mkdir()
    (kept := tmp_path / "old/metrics.json").write_text("precious")
    assert main(["demo", *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert sorted(tmp_path.rglob("*")) == [kept.parent, kept]
    assert kept.read_text() == "precious"


def test_ctrl_c_gives_one_line_and_leaves_the_folder_usable(tmp_path, monkeypatch, capsys):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Trainer, "step", interrupt)
    assert main(["demo", "--out", "run"]) == 130
    assert capsys.readouterr().err == "lasar demo: interrupted\n"
    assert is_free(tmp_path / "run")


def test_a_second_demo_in_one_folder_is_refused_before_it_trains(tmp_path, monkeypatch):
    def second_demo(*_, **__):
        monkeypatch.delattr(demo, "Groundwork")
        demo.run_demo(tmp_path)

    monkeypatch.setattr(demo, "Groundwork", second_demo)
    with pytest.raises(FileExistsError, match="another job is writing"):
        demo.run_demo(tmp_path)


@pytest.mark.parametrize("changes", [{"rounds": ()}, {"rounds": (5, 0)}, {"test_houses": 0}, {"learning_rate": np.nan}])
def test_a_budget_that_cannot_work_is_refused(changes):
    with pytest.raises(ValueError, match=f"{next(iter(changes))} cannot be"):
        type(BUDGET)(**changes)


def test_busy_workers_end_with_a_parent_that_is_killed():
    script = """
import os, time
from joblib import Parallel, delayed
from lasar.training.pool import starting_workers
with starting_workers():
    Parallel(2)([delayed(lambda: print(os.getpid(), flush=True) or time.sleep(600))()])
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as parent:
        worker = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
        try:
            parent.communicate(timeout=120)  # every worker holds this pipe until it ends
        except subprocess.TimeoutExpired:
            worker.kill()
            raise

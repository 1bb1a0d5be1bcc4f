"""From a split's files to a leaderboard's, through the commands, in habitat-sim."""

import json

import pytest

from lasar.cli import main
from lasar.mindcraft.store import Store
from lasar.records import read_document
from tests.scans import needs_habitat


@needs_habitat
@pytest.mark.parametrize(
    ("body", "split", "leaderboard"),
    [("r2r", "train", "predictions.json"), ("rxr", "train_guide", "predictions.jsonl")],
)
def test_data_train_eval_and_score(tmp_path, monkeypatch, capsys, body, split, leaderboard):
    def lasar(command):
        capsys.readouterr()
        assert main(["--traceback", *command.split()]) == 0
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    episodes = tmp_path / "train" / f"{split}.json.gz"
    scans = f"train/{episodes.name} --scenes scenes"
    lasar(f"data --as-vlnce --body {body} --episodes 2 --out .")
    lasar(f"data --vlnce {scans} --image-size 64 --workers 1 --out store")
    assert [len(record.queries) > 4 for record in Store("store")] == [True, True]
    lasar("train store --preset tiny --set steps=2 teaching_steps=2 batch_size=2 --out run")
    evaluate = f"eval run/checkpoint --vlnce {scans} --max-steps 12"
    lasar(f"{evaluate} --questions 2 --out eval")
    metrics = read_document(tmp_path / "eval" / "metrics.json")
    scores = json.loads(lasar(f"score vlnce --episodes {scans} --predictions eval/{leaderboard} --json"))
    for name in ("ne", "os", "sr", "spl", "ndtw", "path_length"):
        assert scores[name] == pytest.approx(metrics["agent"][name], abs=1e-5)

    # As a test split: no goals, ground truth or labels. Questions change no action, so the file is the same.
    document = read_document(episodes)
    for episode in document["episodes"]:
        del episode["goals"], episode["reference_path"], episode["info"]
    for file in (*tmp_path.glob("train/*_gt.*"), *tmp_path.glob("scenes/*/*/*.house")):
        file.unlink()
    episodes.write_text(json.dumps(document))
    lasar(f"{evaluate} --out test")
    assert (tmp_path / "test" / leaderboard).read_bytes() == (tmp_path / "eval" / leaderboard).read_bytes()
    assert not (tmp_path / "test" / "metrics.json").exists()

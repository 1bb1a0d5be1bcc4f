import json
import shutil

import pytest

from lasar.cli import main
from lasar.model import load_config
from lasar.training import ablation
from lasar.training.budget import Budget

BUDGET = Budget(2, 2, 4, (2, 1), dagger_houses=1, batch_size=2, test_houses=1)


@pytest.fixture(autouse=True)
def small_budget(monkeypatch):
    monkeypatch.setattr(ablation, "Budget", lambda: BUDGET)
    monkeypatch.setattr(ablation, "SEEDS", 2)
    monkeypatch.setattr("joblib.cpu_count", lambda: 1)
    monkeypatch.setattr("lasar.training.collection.MAX_DAGGER_STEPS", 5)
    monkeypatch.setattr("lasar.training.head_start.PICTURES", 64)
    monkeypatch.setitem(ablation.roll_out.__kwdefaults__, "max_steps", 6)


def test_each_row_trains_its_own_terms_and_a_cut_run_resumes_to_the_same_table(tmp_path, capsys):
    command = ["demo", "--ablation", "--device", "cpu", "--out", str(tmp_path)]
    assert main(command) == 0
    table = (tmp_path / "table.md").read_text()
    assert capsys.readouterr().out.endswith(table)

    def trained(row):
        last = json.loads((tmp_path / f"{row}-1/training.json").read_text())["last"]
        return {name.removesuffix("_loss") for name in last if name.endswith("_loss")}

    full = {"action", "qa", "crl", "semantic", "episodic"}
    assert {row: full - trained(row) for row in ablation.NAMES} == {
        "full": set(),
        "il": full - {"action"},
        "il-qa": {"crl"},
        "no-geo": set(),
        "no-sem": {"semantic"},
        "no-aux": {"semantic", "episodic"},
    }
    assert not load_config(tmp_path / "no-geo-0/checkpoint").uses_geometry
    assert not load_config(tmp_path / "no-sem-0/checkpoint").uses_map

    weights = tmp_path / "no-geo-1/checkpoint/lasar.safetensors"
    before = weights.read_bytes()
    shutil.rmtree(tmp_path / "no-geo-1")
    (tmp_path / "full-0/metrics.json").unlink()
    assert main(command) == 0
    assert "2 of 12 runs to do" in capsys.readouterr().out
    assert weights.read_bytes() == before
    assert (tmp_path / "table.md").read_text() == table

    assert main([*command, "--seed", "5"]) == 1
    assert "whose seeds is [0, 1]" in capsys.readouterr().err


def test_the_table_gives_means_and_spreads_and_leaves_blank_what_a_row_lacks():
    table = ablation.tabulate({"il": [{"sr": sr, "atlas_perplexity": 100 * sr} for sr in (0.4, 0.5, 0.6)]})
    assert table.splitlines()[2] == "| IL | 50.0 ± 10.0 |  |  |  |  |  |  | 50 ± 10 |  |"

import subprocess
import sys
from pathlib import Path

import pytest
from small_run import BODY, PINNED_CHECKPOINT, write_store

from lasar.cli import main
from lasar.model import PAPER
from lasar.training.corpus import Corpus
from lasar.training.settings import model_config, read_config

CONFIGS = Path(__file__).parents[2] / "configs"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_overrides_beat_the_file_which_beats_the_preset(tmp_path, encoding):
    file = tmp_path / "run.toml"
    text = 'start = "tiny"\r\nbatch_size = 3\r\nepochs = 5\r\n[model.loss]\r\ncrl_weight = 0\r\nqa_weight = 2\r\n'
    file.write_bytes(text.encode(encoding))
    config = read_config(
        file, ["epochs=7", "model.loss.qa_weight = 3e-1", "model.detail_grid=[1, 2]", "cache_folder=a/b"]
    )
    assert (config.optimizer, config.batch_size, config.epochs, config.cache_folder) == ("muon", 3, 7, "a/b")
    model = model_config(config, BODY)
    assert (model.loss.crl_weight, model.loss.qa_weight, model.detail_grid) == (0, 0.3, (1, 2))
    assert (model.dtype, model.embodiment) == ("float32", BODY)


@pytest.mark.parametrize(("data", "message"), [(b"", "no settings"), ("seed = 1".encode("utf-16"), "TOML in UTF-8")])
def test_a_file_that_says_nothing_is_refused(tmp_path, data, message):
    (file := tmp_path / "run.toml").write_bytes(data)
    with pytest.raises(ValueError, match=message):
        read_config(file)


def test_a_folder_may_be_named_like_a_number():
    assert read_config(None, ["cache_folder=2024_01"]).cache_folder == "2024_01"


def test_a_store_that_follows_the_settings_is_named(capsys):
    with pytest.raises(SystemExit):
        main(["train", "--set", "steps=1", "data/train", "--out", "run"])
    assert "got 'data/train'; the stores go before --set" in capsys.readouterr().err


def test_values_may_be_spelled_as_in_toml_or_python():
    config = read_config(None, ["fsdp=True", "cache_features=FALSE", "learning_rate=.001", "cache_folder='2027'"])
    assert (config.fsdp, config.cache_features, config.learning_rate, config.cache_folder) == (
        True,
        False,
        1e-3,
        "2027",
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("epoch=1", "unknown key epoch"),
        ("draws.question=1", "unknown key draws.question"),
        ("model.reasoner.lora=1", "unknown key model.reasoner.lora"),
        ("model.reasoner=gpt2", "^model.reasoner must be ReasonerConfig"),
        ("epochs=1.5", "^epochs must be int"),
        ("fsdp=yes", "^fsdp must be bool"),
        ("learning_rate=nan", "^learning_rate must be float"),
        ("learning_rate=0", "learning_rate must be above 0"),
        ("learning_rate=1e4", "learning_rate must be at most 1"),
        ("model.loss.qa_weight=-1", "model.loss.qa_weight cannot be -1"),
        ("model.loss.queue_size=-1", "model.loss.queue_size cannot be -1"),
        ("model.loss.negatives=[8,-1,8]", "model.loss.negatives cannot be"),
        ("seed=-1", "seed must be 0 or more"),
        (f"seed={2**64}", "seed must fit in 64 bits"),
        ("start=tiny quantization=nf4", "only through adapters"),
        ("fsdp=true quantization=nf4", "cannot be sharded"),
        ("draws.video_share=4", "video_share must be from 0 to 1"),
        ("quantization=4bit", "must be one of .*'nf4'"),
        ("epochs", "KEY=VALUE"),
        ("start=tiny fsdp=true", "Muon needs whole matrices"),
        ("start=slimm", "slimm is neither a checkpoint nor one of the presets"),
        ("model.embodiment.turn_angle=30", "takes that of its episodes"),
        (f"start={PINNED_CHECKPOINT} model.reasoner.name=gpt2", "only for the presets slim and paper"),
    ],
)
def test_a_mistake_is_named(overrides, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        model_config(read_config(None, overrides.split()), BODY)


def test_every_ready_config_reads_and_one_is_the_papers_recipe():
    configs = {file.stem: read_config(file) for file in CONFIGS.glob("*.toml")}
    models = {name: model_config(config, BODY) for name, config in configs.items()}
    paper, model = configs["paper-8xa100"], models["paper-8xa100"]
    assert (paper.optimizer, paper.learning_rate, paper.epochs, paper.fsdp) == ("adamw", 1e-4, 2, True)
    assert (model.reasoner, model.loss, model.dtype) == (PAPER.reasoner, PAPER.loss, "bfloat16")


def test_an_epoch_visits_no_episode_twice_and_the_remainder_changes(tmp_path):
    updates = Corpus([write_store(tmp_path, episodes=11)]).updates(3, seed=0)
    epochs = [[number for _ in range(3) for number in next(updates)] for _ in range(6)]
    assert all(len(set(epoch)) == 9 for epoch in epochs)
    assert set().union(*epochs) == set(range(11))


def test_a_checkpoint_may_be_named_from_the_home_folder(monkeypatch):
    monkeypatch.setenv("HOME", str(PINNED_CHECKPOINT.parent))
    assert read_config(None, [f"start=~/{PINNED_CHECKPOINT.name}"]).start == str(PINNED_CHECKPOINT)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("train store --out run --preset tiny --set model.head=4", "unknown key model.head"),
        ("train store --out store", "not an empty folder"),
        ("demo --out store", "not an empty folder"),
    ],
)
def test_a_mistake_is_named_before_torch_loads(tmp_path, command, cause):
    write_store(tmp_path / "store", 2)
    script = "import sys; sys.modules['torch'] = None; from lasar.cli import main; sys.exit(main())"
    result = subprocess.run([sys.executable, "-c", script, *command.split()], cwd=tmp_path, capture_output=True)
    assert result.returncode == 1 and cause in result.stderr.decode()

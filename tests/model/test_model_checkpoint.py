import json
import shutil
from dataclasses import asdict, replace
from itertools import count
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from small_model import COLOURS, random_episode, random_frames, small_config, small_model, streamed_logits
from torch.testing import assert_close

from lasar import Agent
from lasar.model import PAPER, ModelConfig, Objective, Stream, checkpoint, load_model, save_model
from lasar.model.manifest import checkpoint_digest


def train_briefly(model, steps=3):
    objective, optimizer = Objective(model.train()), torch.optim.Adam(model.parameters(), 1e-3)
    episodes, losses = [random_episode(model, 4, seed) for seed in range(2)], []
    for _ in range(steps):
        optimizer.zero_grad()
        total, terms, _ = objective(model(episodes))
        total.backward()
        optimizer.step()
        losses.append(terms["action"].item())
    assert losses[-1] < losses[0]
    return model


@pytest.fixture
def saved(tmp_path):
    save_model(small_model(), tmp_path / "saved")
    return tmp_path / "saved"


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("lora_rank", [0, 4])
def test_a_moved_checkpoint_gives_the_same_model(tmp_path, lora_rank, tied):
    model = train_briefly(small_model(small_config(lora_rank, {"tie_word_embeddings": tied})))
    save_model(model, tmp_path / "first")
    moved = (tmp_path / "first").rename(tmp_path / "moved")
    assert {file.suffix for file in moved.rglob("*.*")} == {".json", ".safetensors"}
    assert len({file.stat().st_mode for file in moved.rglob("*.*")}) == 1

    resumed = load_model(moved, trainable=True)
    assert_close(resumed.state_dict(), model.state_dict(), atol=0, rtol=0)
    assert [value.requires_grad for value in resumed.parameters()] == [v.requires_grad for v in model.parameters()]
    assert resumed.text.question("Which room, <end>?", ["a"]) == model.text.question("Which room, <end>?", ["a"])
    assert Agent.from_pretrained(moved, "cpu").embodiment == model.config.embodiment
    save_model(load_model(moved), tmp_path / "again")  # adapters are merged by now, and must not count twice
    assert_close(streamed_logits(load_model(tmp_path / "again")), streamed_logits(model))


def test_lora_trains_adapters_and_leaves_the_reasoner_frozen():
    model = small_model(small_config(4, dtype="bfloat16"))
    before = {key: value.clone() for key, value in model.reasoner.state_dict().items()}
    changed = {key for key, value in train_briefly(model).reasoner.state_dict().items() if (value != before[key]).any()}
    assert changed == {key for key in before if ".lora_" in key} != set()


@pytest.mark.parametrize(("quantization", "tolerance"), [("int8", 0.05), ("nf4", 0.4)])
def test_quantized_act_then_save_then_reload(saved, tmp_path, quantization, tolerance):
    model = load_model(saved, quantization=quantization)
    assert model.reasoner.lm.model.layers[0].mlp.up_proj.weight.element_size() == 1
    logits, exact = streamed_logits(model), streamed_logits(load_model(saved))
    assert 0 < (logits - exact).norm() / exact.norm() < tolerance

    save_model(model, tmp_path / "exported")
    assert torch.equal(streamed_logits(model), logits)
    assert torch.equal(streamed_logits(load_model(tmp_path / "exported")), logits)
    with pytest.raises(ValueError, match=f"stored in {quantization}"):
        load_model(tmp_path / "exported", quantization="nf4" if quantization == "int8" else "int8")


def test_qlora_trains_after_acting_and_reloads(tmp_path):
    model = small_model(small_config(4), quantization="nf4")
    model.reasoner.enable_gradient_checkpointing()
    streamed_logits(model)
    save_model(train_briefly(model), tmp_path / "qlora")
    assert_close(streamed_logits(load_model(tmp_path / "qlora")), streamed_logits(model))
    with pytest.raises(ValueError, match="lora_rank"):
        small_model(quantization="nf4")


def test_saving_never_overwrites_and_a_failure_leaves_nothing(saved, tmp_path, monkeypatch):
    with pytest.raises(FileExistsError):
        save_model(small_model(), saved)

    def disk_full(*_):
        raise OSError("no space left")

    monkeypatch.setattr(checkpoint, "save_file", disk_full)
    with pytest.raises(OSError, match="no space"):
        save_model(small_model(), tmp_path / "second")
    assert list(tmp_path.iterdir()) == [saved]


def test_an_empty_folder_is_filled_and_not_replaced(tmp_path):
    """It may be a mount point. This one also holds what a killed process left."""
    (tmp_path / ".draft.1234.partial" / "draft").mkdir(parents=True)
    before = tmp_path.stat().st_ino
    save_model(model := small_model(), tmp_path)
    assert tmp_path.stat().st_ino == before
    assert {entry.name for entry in tmp_path.iterdir()} == {"lasar.json", "lasar.safetensors", "reasoner"}
    assert_close(streamed_logits(load_model(tmp_path), 1), streamed_logits(model, 1))


@pytest.mark.parametrize("moves", range(3))
def test_ctrl_c_while_a_folder_is_filled_leaves_it_empty(tmp_path, monkeypatch, moves):
    rename, calls = Path.rename, count()

    def interrupted(source, target):
        assert not (tmp_path / "lasar.json").exists()
        if next(calls) == moves:
            raise KeyboardInterrupt
        return rename(source, target)

    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt):
        save_model(small_model(), tmp_path)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("value", "message"),
    [(8, r"do not fit its config\.json, starting with .*mlp"), ("8", "wrong setting.*intermediate")],
)
def test_an_edited_reasoner_is_refused_by_name(saved, value, message):
    file = saved / "reasoner/config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"intermediate_size": value}))
    with pytest.raises(ValueError, match=message):
        load_model(saved)


def test_the_digest_that_jobs_resume_by_never_changes():
    assert checkpoint_digest(Path(__file__).with_name("checkpoint-format-1")) == "82d282f8ad1a58ef"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format_version": 2', '"format_version": 3', "format 3 .* upgrade"),
        ('"trunk_steps"', '"trunk_step"', "unknown key config.trunk_step"),
        ('"trunk_steps": 5', '"trunk_steps": "5"', "config.trunk_steps must be int"),
        ('"trunk_steps": 5', '"trunk_steps": 0', "trunk_steps must be positive"),
        ('"qa_weight": 1.0', '"qa_weight": NaN', "config.loss.qa_weight must be float"),
        ('"dtype": "float32"', '"dtype": "fp32"', "config.dtype must be one of .*'bfloat16'"),
        ('"atlas_codes": 8', '"atlas_codes": 9', "do not fit .* memory.atlas"),
        ("}\n", "", r"cannot read .*lasar\.json"),
    ],
)
def test_an_edited_checkpoint_is_refused_by_name(saved, old, new, message):
    file = saved / "lasar.json"
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(ValueError, match=message):
        load_model(saved)


@pytest.mark.parametrize("part", ["semantic", "reasoner"])
def test_a_checkpoint_cannot_ask_for_kernels_from_the_hub(tmp_path, monkeypatch, part):
    copy = shutil.copytree(Path(__file__).with_name("checkpoint-format-1"), tmp_path / "copy")
    file = copy / part / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"attn_implementation": "example/kernel"}))
    monkeypatch.setattr("transformers.integrations.hub_kernels.get_kernel", download := Mock())
    load_model(copy)
    download.assert_not_called()


@pytest.mark.parametrize("name", ["lasar.safetensors", "reasoner/model.safetensors", "reasoner/tokenizer.json"])
def test_cut_files_are_refused(saved, name):
    (saved / name).write_bytes((saved / name).read_bytes()[:-100])
    with pytest.raises(ValueError, match="damaged"):
        load_model(saved)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"])
def test_a_missing_file_is_named(saved, name):
    (saved / "reasoner" / name).unlink()
    with pytest.raises((OSError, ValueError), match=name):
        load_model(saved)


def test_an_agent_loaded_in_inference_mode_works_outside_it(saved):
    with torch.inference_mode():
        inside = Agent.from_pretrained(saved, "cpu")
    outside, frame = Agent.from_pretrained(saved, "cpu"), random_frames(1)[0]
    assert inside.step(frame) == outside.step(frame)
    assert torch.equal(inside.cognitive_map, outside.cognitive_map)


def test_any_device_that_torch_has_is_taken_and_another_is_named(saved):
    assert Agent.from_pretrained(saved, "cpu:0").cognitive_map is None
    for load in (Agent.from_pretrained, load_model):
        for device in ("gpu", "cuda:99"):
            with pytest.raises(ValueError, match=f"cannot use the device '{device}'"):
                load(saved, device=device)


def test_saving_and_loading_draw_no_progress_bars(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("transformers.utils.logging._tqdm_active", True)  # a command may have turned them off
    save_model(small_model(), tmp_path)
    load_model(tmp_path)
    assert capsys.readouterr() == ("", "")


def test_a_path_may_start_at_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    save_model(small_model(), "~/saved")
    assert load_model("~/saved").config.reasoner.name == str(tmp_path / "saved" / "reasoner")


def test_wrong_paths_and_quantizations_are_named(saved, tmp_path):
    shutil.copytree(saved, tmp_path / "checkpoint")
    for path, message in [(tmp_path, "checkpoint does"), (saved / "lasar.json", "is a file"), ("a/b", "hub name")]:
        with pytest.raises(FileNotFoundError, match=f"not a LASAR checkpoint: .*{message}"):
            load_model(path)
    with pytest.raises(ValueError, match="'int8' or 'nf4', got 'fp4'"):
        load_model(saved, quantization="fp4")


@pytest.mark.parametrize("config", [PAPER, replace(small_config(2), dtype="bfloat16")])
def test_configs_survive_json(config):
    assert ModelConfig.from_dict(json.loads(json.dumps(asdict(config)))) == config


@pytest.mark.parametrize(
    ("version", "actions", "answers"),
    [
        (1, [1.344, -0.4446, 0.0734, -0.6742], [-11.058, -11.0489, -6.9009]),
        (2, [-2.0945, -1.227, 0.6702, 0.081], [-8.4141, -8.2621, -8.6945]),
    ],
)
@pytest.mark.parametrize("saved_again", [False, True])
def test_a_checkpoint_of_each_format_still_means_the_same(version, actions, answers, saved_again, tmp_path):
    path = Path(__file__).with_name(f"checkpoint-format-{version}")
    if saved_again:
        save_model(load_model(path, trainable=True), path := tmp_path / "again")
    stream = Stream(load_model(path))
    stream.reset(0, "go to the kitchen")
    for step in range(7):
        logits = stream.step(torch.arange(step, step + 768).byte().view(1, 16, 16, 3), [step % 4])
    # What the release that wrote the checkpoint computed. Never regenerate either: add a format instead.
    assert logits[0].tolist() == pytest.approx(actions, abs=1e-3)
    assert stream.score(0, "what colour?", COLOURS).tolist() == pytest.approx(answers, abs=1e-3)

import errno
import os
import resource
import shlex
import shutil
import signal
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from unittest.mock import Mock

import pytest
import torch
from model.small_model import random_episode, small_config, small_model
from small_run import BODY, PINNED_CHECKPOINT, Killed, killed_after, settings, weights, write_store
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.testing import assert_close

from lasar import Agent, cli
from lasar.evaluation.curves import read_curves
from lasar.model import Lasar, LossConfig, Preprocessing, load_model, save_model
from lasar.training.corpus import Corpus
from lasar.training.feature_cache import FeatureCache
from lasar.training.loop import Trainer
from lasar.training.run import train


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return write_store(tmp_path_factory.mktemp("store"))


@pytest.fixture(scope="module")
def whole_model(tmp_path_factory):
    """A checkpoint without adapters, whose atlas has yet to start, and whose attention draws random numbers."""
    path = tmp_path_factory.mktemp("whole")
    save_model(small_model(small_config(reasoner={"attention_dropout": 0.1})), path)
    return path


@pytest.fixture(scope="module")
def uninterrupted(store, tmp_path_factory):
    return train([store], tmp_path_factory.mktemp("run"), settings())


def interrupt(store, out, config, monkeypatch, updates=3):
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Trainer, "step", killed_after(updates, Trainer.step))
        train([store], out, config)


def assert_same(first, second):
    assert_close(weights(first), weights(second), atol=0, rtol=0)


def test_a_run_killed_at_any_moment_resumes_to_the_same_weights(store, whole_model, tmp_path, monkeypatch):
    """A copy of the folder, taken just before a file is synced, moved or deleted, is what a SIGKILL would leave."""
    config, out, moments = settings("optimizer=muon", "keep_every=2", start=whole_model), tmp_path / "run", []

    def watched(call):
        def copy_first(*arguments, **options):
            moments.append(shutil.copytree(out, tmp_path / str(len(moments))))
            return call(*arguments, **options)

        return copy_first

    with monkeypatch.context() as patch:
        for name in ("fsync", "rename", "replace", "unlink", "rmdir"):
            patch.setattr(os, name, watched(getattr(os, name)))
        expected = train([store], out, config)

    def outline(folder):
        parts = (*folder.glob("*"), *folder.glob("snapshots/*"), *folder.glob("snapshots/0*/*"))
        return frozenset(path.relative_to(folder) for path in parts if ".lock" not in path.name)

    distinct = {outline(moment): moment for moment in moments}
    assert len(distinct) > 12
    for moment in distinct.values():
        assert_same(train([store], moment, config), expected)
        assert_same(moment / "checkpoint-2", out / "checkpoint-2")
        assert outline(moment) - {path for path in outline(moment) if path.name.startswith(".run")} == outline(out)
    stored = {file.suffix for moment in moments for file in moment.glob("snapshots/0*/*")}
    assert stored == {".json", ".safetensors"}


@pytest.mark.parametrize("method", ["model.dtype=bfloat16", "quantization=nf4"])
def test_adapters_are_added_to_a_checkpoint_and_resume(store, whole_model, tmp_path, monkeypatch, method):
    config = settings("model.reasoner.lora_rank=2", "accumulation=2", method, start=whole_model)
    expected = train([store], tmp_path / "whole", config)
    interrupt(store, tmp_path / "cut", config, monkeypatch)
    assert_same(train([store], tmp_path / "cut", replace(config, cache_features=False)), expected)
    assert all(value.any() for key, value in weights(expected)["lasar.safetensors"].items() if "lora_B" in key)

    log = EventAccumulator(str(tmp_path / "cut" / "logs")).Reload()
    assert [event.step for event in log.Scalars("loss/action")] == [1, 2, 3, 4]
    agent = Agent.from_pretrained(expected, "cpu")
    agent.reset("go to the kitchen")
    assert agent.step(torch.zeros(16, 16, 3, dtype=torch.uint8).numpy()) in BODY.actions


def test_the_command_teaches_tiny_and_lowers_its_losses(store, tmp_path, capsys):
    out = tmp_path / "run"
    command = ["train", str(store), "--out", str(out), "--preset", "tiny", "--set", "teaching_steps=2", "steps=30"]
    assert cli.main(command) == 0
    log = EventAccumulator(str(out / "logs")).Reload()
    for name in ("loss/action", "loss/qa"):
        losses = [event.value for event in log.Scalars(name)]
        assert fmean(losses[-10:]) < 0.8 * losses[0]
    assert load_model(out / "checkpoint").config.embodiment == BODY

    before = {file: file.stat().st_mtime_ns for file in (out / "checkpoint").rglob("*")}
    assert cli.main(command) == 0 and "already ended" in capsys.readouterr().out
    assert cli.main([*command, "learning_rate=1"]) == 1 and "whose learning_rate is" in capsys.readouterr().err
    assert before == {file: file.stat().st_mtime_ns for file in (out / "checkpoint").rglob("*")}


def test_a_checkpoint_keeps_its_actions_and_gains_those_of_the_store(tmp_path):
    body = replace(BODY, can_look=True, turn_angle=30.0)
    stores = [write_store(tmp_path / str(seed), 1, seed, body) for seed in range(2)]
    model = load_model(train(stores, tmp_path / "run", settings("steps=1", "learning_rate=1e-9")))
    assert model.config.embodiment == body and len(model.action_head.weight) == 6
    assert_close(model.action_head.weight[:4], load_model(PINNED_CHECKPOINT).action_head.weight)


def test_a_run_of_format_1_resumes_as_the_release_that_wrote_it_went_on(tmp_path):
    tests = Path(__file__).parents[1]
    out = shutil.copytree(tests / "training" / "run-format-1", tmp_path / "run")
    limits = "model.loss.queue_size=4", "model.max_instruction_tokens=99", "model.max_question_tokens=99"
    checkpoint = train([tests / "mindcraft" / "store-format-1"], out, settings("steps=3", "optimizer=muon", *limits))
    assert read_curves(checkpoint)["loss: action"] == [(3, pytest.approx(0.43591, abs=1e-4))]
    bias = weights(checkpoint)["lasar.safetensors"]["action_head.bias"]
    assert bias.tolist() == pytest.approx([0.094121, -0.140839, -0.041242, -0.247540], abs=1e-5)


def test_a_run_that_saved_nothing_starts_again_with_other_settings(store, uninterrupted, tmp_path, monkeypatch):
    interrupt(store, tmp_path, settings("batch_size=4", "steps=9", "save_every=9"), monkeypatch, updates=6)
    assert_same(checkpoint := train([store], tmp_path, settings()), uninterrupted)
    assert read_curves(checkpoint) == read_curves(uninterrupted)

    shutil.rmtree(checkpoint)  # as if moved away: run.json still says how it was made
    with pytest.raises(FileExistsError, match="whose seed is"):
        train([store], tmp_path, settings("seed=1"))


def test_a_run_with_other_settings_is_told_what_to_type(store, tmp_path, monkeypatch):
    """As when a release changes a default."""
    config = settings("epochs=2", "optimizer=muon", "model.loss.negatives=[2, 1, 1]")
    interrupt(store, tmp_path, config, monkeypatch)
    with pytest.raises(FileExistsError, match="whose epochs is 2 and not 8: add --set epochs=2 ") as refused:
        train([store], tmp_path, settings("epochs=8"))
    typed = shlex.split(str(refused.value).partition("--set")[2].partition("to resume")[0])
    assert settings("epochs=8", *typed) == config
    for change in ("accumulation=2", "model.loss.queue_size=4"):  # which no override of the record's can undo
        with pytest.raises(FileExistsError, match="repeat its settings"):
            train([store], tmp_path, settings(*typed, change))


def test_tiny_is_taught_again_only_for_settings_that_bear_on_it(store, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("lasar.training.head_start.PICTURES", 16)
    monkeypatch.setattr("lasar.training.start.usable_cores", lambda: 1)

    def teaches(*overrides):
        interrupt(store, tmp_path, settings("teaching_steps=1", *overrides, start="tiny"), monkeypatch, updates=0)
        return "Teaching" in capsys.readouterr().out

    assert [teaches(), teaches("batch_size=2"), teaches("model.atlas_codes=8")] == [True, False, True]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.reasoner.architecture.hiden_size=32", "unknown key model.reasoner.architecture.hiden_size"),
        ("model.semantic.architecture.width=32", "unknown key model.semantic.architecture.width"),
        ("model.reasoner.architecture.num_attention_heads=4", "got 2, 4 and 64"),
        ("model.feature_grid=[2,8] model.recall_grid=[2,8]", "has 1 row"),
    ],
)
def test_a_tiny_that_cannot_be_taught_is_refused_before_teaching(store, tmp_path, monkeypatch, override, message):
    monkeypatch.delattr("lasar.training.start.teach")
    with pytest.raises(ValueError, match=message):
        train([store], tmp_path, settings(*override.split(), start="tiny"))


def test_stores_for_two_bodies_are_refused_by_their_difference(store, tmp_path):
    with pytest.raises(ValueError, match=r"its turn_angle is 30\.0, not 15\.0$"):
        Corpus([store, write_store(tmp_path, 1, body=replace(BODY, turn_angle=30.0))])


def test_another_programs_run_json_is_left_alone(store, tmp_path):
    (record := tmp_path / "run.json").write_text('{"format_version": 1}')
    with pytest.raises(FileExistsError, match="other work"):
        train([store], tmp_path, settings())
    assert record.read_text() == '{"format_version": 1}'


def test_other_work_is_never_written_over(store, tmp_path, monkeypatch):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="not an empty folder"):
        train([store], tmp_path, settings())
    assert [file.name for file in tmp_path.iterdir()] == ["notes.txt"]

    out, start = tmp_path / "run", shutil.copytree(PINNED_CHECKPOINT, tmp_path / "start")
    interrupt(store, out, settings(), monkeypatch)
    with pytest.raises(FileExistsError, match="whose episodes is"):
        train([write_store(tmp_path / "other", seed=1)], out, settings())
    with pytest.raises(FileExistsError, match="episodes_an_update is 2 and not 4"):
        train([store], out, settings("accumulation=2"))
    file = start / "reasoner" / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-4] + bytes(4))
    with pytest.raises(ValueError, match="have changed since"):
        train([store], out, settings(start=start))

    def second_job(*_, **__):
        with pytest.raises(FileExistsError, match="another job is writing"):
            train([store], out, settings())
        raise Killed

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Trainer, "step", second_job)
        train([store], out, settings())
    assert train([store], out, settings("batch_size=1", "accumulation=2")).is_dir()


@pytest.mark.parametrize(
    ("options", "override", "message"),
    [
        ({"instruction": "go " * 13}, "seed=0", "episode 0 of .* has 13 tokens"),
        ({"instruction": "go " * 600}, "start=tiny batch_size=2", "episode 0 of .* has 600 tokens"),
        ({"split": "val_unseen"}, "seed=0", "allow_held_out"),
        ({}, "batch_size=3", "takes 3 episodes, and there are only 2"),
        ({}, "fsdp=true", "several processes"),
        ({}, "model.reasoner.lora_rank=3", "do not fit the changed model"),
    ],
)
def test_a_run_that_cannot_work_is_refused_before_it_claims_its_folder(tmp_path, options, override, message):
    with pytest.raises(ValueError, match=message):
        train([write_store(tmp_path / "store", 2, **options)], tmp_path / "run", settings(*override.split()))
    assert not (tmp_path / "run" / "run.json").exists()


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("000.safetensors", lambda data: data[:-1], "is damaged"),
        ("000.safetensors", lambda data: data.replace(b"atlas_usage", b"atlas_usagx"), "lacks atlas_usage"),
        ("snapshot.json", lambda data: data.replace(b'version": 1', b'version": 2'), "has format 2"),
    ],
)
def test_a_damaged_snapshot_is_refused_and_kept(store, tmp_path, monkeypatch, name, damage, message):
    interrupt(store, tmp_path, settings(), monkeypatch, updates=2)
    file = tmp_path / "snapshots" / "000002" / name
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(ValueError, match=message):
        train([store], tmp_path, settings())
    assert file.exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_update_and_saves_it(store, uninterrupted, tmp_path, monkeypatch, number):
    step, handler = Trainer.step, signal.getsignal(number)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "step", lambda *some, **more: signal.raise_signal(number) or step(*some, **more))
        train([store], tmp_path, settings())
    assert [path.name for path in tmp_path.glob("snapshots/*")] == ["000001"]
    assert signal.getsignal(number) == handler
    assert_same(train([store], tmp_path, settings()), uninterrupted)


def test_ctrl_c_saves_even_if_it_has_ended_the_reader_of_the_output(store, tmp_path, monkeypatch):
    step = Trainer.step
    monkeypatch.setattr(
        Trainer, "step", lambda *some, **more: signal.raise_signal(signal.SIGINT) or step(*some, **more)
    )
    monkeypatch.setattr("lasar.training.run_log.print", Mock(side_effect=BrokenPipeError), raising=False)
    with pytest.raises(BrokenPipeError):
        train([store], tmp_path, settings("log_every=1"))
    assert (tmp_path / "snapshots" / "000001").is_dir()


@pytest.mark.parametrize(("size", "cause"), [(50_000, "cannot write .*000004"), (500, "cannot write the log in")])
def test_a_full_disk_is_an_error_that_loses_nothing(store, uninterrupted, tmp_path, monkeypatch, size, cause):
    interrupt(store, tmp_path, settings(), monkeypatch)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match=cause):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
        try:
            train([store], tmp_path, settings())
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.name for path in tmp_path.glob("snapshots/*")] == ["000002"]
    assert_same(train([store], tmp_path, settings()), uninterrupted)


def test_a_cache_that_meets_a_quota_is_named_and_the_run_resumes_without(store, uninterrupted, tmp_path, monkeypatch):
    with (
        monkeypatch.context() as patch,
        pytest.raises(OSError, match=r"features: Quota exceeded.*cache_features=false"),
    ):
        patch.setattr("pathlib.Path.write_bytes", Mock(side_effect=OSError(errno.EDQUOT, "Quota exceeded")))
        train([store], tmp_path, settings())
    assert_same(train([store], tmp_path, settings("cache_features=false")), uninterrupted)


def test_a_loss_that_is_not_finite_changes_no_weight_and_a_diverged_run_leaves_its_work(store, tmp_path, monkeypatch):
    step, calls = Trainer.step, []

    def spoiled(trainer, episodes, **options):
        """The second update, and all after the fifth."""
        calls.append(before := [parameter.clone() for parameter in trainer.optimizer.parameters])
        if len(calls) in (1, 3, 4, 5):
            return step(trainer, episodes, **options)
        overflowed = episodes[0].features._replace(semantic=episodes[0].features.semantic * torch.inf)
        assert step(trainer, [replace(episodes[0], features=overflowed), episodes[1]], **options) == {}
        assert_close(trainer.optimizer.parameters, before, rtol=0, atol=0)
        return {}

    with monkeypatch.context() as patch, pytest.raises(FloatingPointError, match=r"--from .*checkpoint-12"):
        patch.setattr(Trainer, "step", spoiled)
        train([store], tmp_path / "run", settings("steps=99", "save_every=12"))
    kept = load_model(tmp_path / "run" / "checkpoint-12", trainable=True)
    assert_close([value for value in kept.parameters() if value.requires_grad], calls[12], rtol=0, atol=0)
    assert all(value.isfinite().all() for value in kept.parameters())
    assert not torch.equal(calls[2][0], calls[5][0])


def test_features_are_encoded_once_where_they_fit_and_give_the_same_weights(store, tmp_path, monkeypatch):
    encoded, encode = [], Lasar.encode
    monkeypatch.setattr(Lasar, "encode", lambda model, frames: encoded.append(len(frames)) or encode(model, frames))
    frames = sum(Corpus([store]).lengths)
    shared = settings(f"cache_folder={tmp_path / 'features'}")
    first, second = (train([store], tmp_path / name, shared) for name in ("first", "second"))
    assert sum(encoded) == frames

    monkeypatch.setattr(shutil, "disk_usage", lambda _: Mock(free=1000))
    third = train([store], tmp_path / "third", settings())
    assert sum(encoded) == 2 * frames and not list(tmp_path.glob("third/features/*"))
    assert_same(second, first)
    assert_same(third, first)


def test_the_cache_is_not_reused_after_anything_that_shapes_features_changes(store, tmp_path):
    def cache_of(model, store=store):
        return FeatureCache(model, Corpus([store]), tmp_path / "features")

    def is_cached(*arguments):
        return not isinstance(cache_of(*arguments).read(0), torch.Tensor)

    cache, config = cache_of(small_model()), small_config()
    missing = cache.missing_bytes()
    features = cache.encode(0, cache.read(0))
    assert missing - cache.missing_bytes() == sum(part.nbytes for part in features)
    assert is_cached(small_model(small_config(trunk_steps=9)), shutil.copytree(store, tmp_path / "moved"))

    retrained, brighter = small_model(), replace(config.geometric, preprocessing=Preprocessing((16, 16), (0.1, 0, 0)))
    retrained.semantic.backbone[1].running_mean[0] += 1e-3
    assert not is_cached(retrained)
    for changes in ({"geometric": brighter}, {"feature_grid": (4, 5)}, {"dtype": "bfloat16"}):
        model = small_model(replace(config, **changes))
        for name in ("semantic", "geometric"):
            getattr(model, name).load_state_dict(getattr(cache.model, name).state_dict())
        assert not is_cached(model)
    assert not is_cached(small_model(), write_store(tmp_path / "other", seed=1))


def test_accumulated_batches_count_by_their_frames():
    loss = LossConfig(crl_weight=0, semantic_weight=0, episodic_weight=0)
    gradients = []
    for split in (lambda episodes: [episodes], lambda episodes: [episodes[:1], episodes[1:]]):
        model = small_model(small_config(loss=loss))
        model.memory.atlas.set_codes(model.memory.atlas.codes)
        episodes = [random_episode(model, steps, seed=steps) for steps in (2, 5, 7)]
        values = Trainer(model, steps=1, learning_rate=1e-3).step(*split(episodes))
        assert {name for name in values if name.endswith("_loss")} == {"action_loss", "qa_loss"}
        gradients.append({name: value.grad for name, value in model.named_parameters()})
    assert_close(*gradients)

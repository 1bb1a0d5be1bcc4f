from dataclasses import replace

import pytest
import torch
from small_model import random_frames, small_config, small_model, streamed_logits

from benchmarks import model_agreement
from lasar import Action
from lasar.cli import main
from lasar.mindcraft.queries import Query, QueryType
from lasar.mindcraft.store import Record, StoreWriter
from lasar.model import load_model, save_model


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    writer = StoreWriter(tmp_path_factory.mktemp("store"), small_config().embodiment, "train", {})
    labels = {"options": ("red", "blue"), "region": "hall", "fact": "sofa"}
    query = Query.free_form(3, QueryType.ATTRIBUTE_RECALL, "what colour was the sofa?", "red", **labels)
    actions = [Action(step % 4) for step in range(10)]
    record = Record("0", "house", "go to the kitchen", actions, actions, [query])
    for number in range(2):
        writer.write(number, replace(record, id=str(number)), random_frames(10, seed=1 + number).numpy())
    return writer.finish().path


def export(checkpoint, out, *arguments):
    return main(["export", *map(str, (checkpoint, "--out", out, *arguments)), "--device", "cpu"])


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_a_calibrated_export_is_closer_on_other_frames(store, tmp_path, lora_rank):
    model = small_model(small_config(lora_rank))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.05)
    save_model(model, whole := tmp_path / "whole")
    assert export(whole, tmp_path / "out", "--quantization", "nf4", "--calibrate", store) == 0
    plain, calibrated = load_model(whole, quantization="nf4"), load_model(tmp_path / "out")
    before, after = ((streamed_logits(one) - streamed_logits(model)).norm() for one in (plain, calibrated))
    assert calibrated.reasoner.quantization == "nf4"
    assert after < 0.7 * before


def test_calibration_needs_nf4_and_an_unquantized_checkpoint(store, tmp_path, capsys):
    save_model(small_model(quantization="nf4", trainable=False), tmp_path / "nf4")
    assert export(tmp_path / "nf4", tmp_path / "out", "--calibrate", store) == 1
    assert "needs --quantization nf4" in capsys.readouterr().err
    assert export(tmp_path / "nf4", tmp_path / "out", "--quantization", "nf4", "--calibrate", store) == 1
    assert "is stored quantized" in capsys.readouterr().err


@pytest.mark.parametrize(("change", "is_refused"), [({"turn_angle": 30.0}, True), ({"image_width": 32}, False)])
def test_calibration_needs_episodes_of_the_agents_own_body(store, tmp_path, capsys, change, is_refused):
    save_model(small_model(small_config(embodiment=replace(small_config().embodiment, **change))), tmp_path / "other")
    assert export(tmp_path / "other", tmp_path / "out", "--quantization", "nf4", "--calibrate", store) == is_refused
    assert ("embodiment is not that of" in capsys.readouterr().err) == is_refused
    assert (tmp_path / "out").exists() != is_refused


def test_the_agreement_benchmark_finds_a_checkpoint_equal_to_itself(store, tmp_path, capsys):
    save_model(small_model(), whole := tmp_path / "whole")
    model_agreement.main([str(whole), str(store), "--quantization", "--exported", str(whole), "--device", "cpu"])
    printed = capsys.readouterr().out
    assert "agrees on 20 of 20 actions" in printed and "agrees on 2 of 2 free answers" in printed

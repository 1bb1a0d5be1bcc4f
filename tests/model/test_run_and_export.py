import json
import shutil
import subprocess
import sys

import pytest
import torch
from films import film
from PIL import Image
from small_model import COLOURS, random_episode, random_frames, small_config, small_model, streamed_logits

from lasar import Action, Agent
from lasar.cli import main
from lasar.model import Objective, load_model, save_model


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    model = small_model(small_config(lora_rank=4))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.05)
    save_model(model, path := tmp_path_factory.mktemp("deployed") / "checkpoint")
    return path


def lasar(*arguments):
    return main([*map(str, arguments), "--device", "cpu"])


@pytest.mark.parametrize("quantization", [None, "int8", "nf4"])
def test_an_export_stands_alone_and_acts_the_same(checkpoint, tmp_path, monkeypatch, capsys, quantization):
    source, out = shutil.copytree(checkpoint, tmp_path / "source"), tmp_path / "new" / "exported"
    assert lasar("export", source, "--out", out, *(["--quantization", quantization] if quantization else [])) == 0
    assert (quantization or "float32") in capsys.readouterr().out
    shutil.rmtree(source)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    model = load_model(out)
    assert model.reasoner.quantization == quantization
    assert torch.equal(streamed_logits(model), streamed_logits(load_model(checkpoint, quantization=quantization)))


def test_a_new_process_runs_an_export_without_trying_the_network(checkpoint, tmp_path):
    lasar("export", checkpoint, "--quantization", "nf4", "--out", tmp_path / "nf4")
    Image.new("RGB", (1, 1)).save(tmp_path / "one.png")
    program = (
        "import os, sys; from lasar.cli import main;"
        "sys.addaudithook(lambda event, _: event in ('socket.getaddrinfo', 'socket.connect') and os._exit(9));"
        "sys.exit(main(sys.argv[1:]))"
    )
    command = ["run", tmp_path / "nf4", tmp_path / "one.png", "--ask", "what colour?", "--options", *COLOURS]
    result = subprocess.run([sys.executable, "-c", program, *command], capture_output=True, text=True)
    agent = Agent.from_pretrained(tmp_path / "nf4")
    agent.observe(Image.new("RGB", (1, 1)))
    expected = f"Q: what colour?\nA: {agent.ask('what colour?', COLOURS)}\n"
    assert (result.returncode, result.stdout) == (0, expected), result.stderr


def test_an_export_acts_and_then_trains(checkpoint, tmp_path):
    lasar("export", checkpoint, "--quantization", "nf4", "--out", tmp_path / "nf4")
    model = load_model(tmp_path / "nf4", trainable=True)
    before = streamed_logits(model)
    optimizer = torch.optim.SGD([value for name, value in model.named_parameters() if ".lora_" in name], 0.1)
    Objective(model.train())(model([random_episode(model, 4)])).total.backward()
    optimizer.step()
    after = streamed_logits(model)
    save_model(model, tmp_path / "tuned")
    assert not torch.allclose(after, before)
    torch.testing.assert_close(streamed_logits(load_model(tmp_path / "tuned")), after)


def test_export_writes_over_nothing(checkpoint, tmp_path, capsys):
    assert lasar("export", checkpoint, "--out", checkpoint) == 1
    assert "nothing is written over" in capsys.readouterr().err
    assert lasar("export", tmp_path, "--out", tmp_path / "out") == 1
    assert "not a LASAR checkpoint" in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


def test_run_gives_the_agents_actions_and_answers(checkpoint, tmp_path, capsys):
    frames, agent = random_frames(11).numpy(), Agent.from_pretrained(checkpoint, "cpu")
    agent.reset("go to the kitchen")
    expected = []
    for step, frame in enumerate(frames):
        Image.fromarray(frame).save(tmp_path / f"{step}.PNG")
        expected.append({"step": step, "frame": f"{step}.PNG", "action": agent.step(frame).name.lower()})
    for question, options in (("which room?", None), ("what colour?", COLOURS)):
        expected.append({"question": question, "answer": agent.ask(question, options)})

    questions = ["--ask", "which room?", "--ask", "what colour?", "--options", *COLOURS]
    assert lasar("run", checkpoint, tmp_path, "--instruction", "go to the kitchen", *questions, "--json") == 0
    assert [json.loads(line) for line in capsys.readouterr().out.splitlines()] == expected


def test_run_watches_a_phones_video(checkpoint, tmp_path, capsys):
    pictures = random_frames(61).numpy().repeat(2, 1).repeat(4, 2)
    video = film(tmp_path / "IMG_0001.MOV", pictures, rate=60, rotation=-90)
    assert lasar("run", checkpoint, video, "--instruction", "go") == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert [line[1] for line in lines] == ["0.000", "0.500", "1.000"]
    assert all(line[-1].upper() in Action.__members__ for line in lines)
    assert lasar("run", checkpoint, video, "--ask", "what colour?", "--options", *COLOURS) == 0
    assert capsys.readouterr().out in [f"Q: what colour?\nA: {colour}\n" for colour in COLOURS]
    assert lasar("run", checkpoint, video, "--instruction", "go", "--ask", "what colour?", "--fps", "0.1") == 0
    assert [line.split()[1] for line in capsys.readouterr().out.splitlines()[:2]] == ["0.000", "1.000"]


def test_an_export_inside_its_source_does_not_count_towards_it(checkpoint, tmp_path, capsys):
    source = shutil.copytree(checkpoint, tmp_path / "source")
    for out in (tmp_path / "beside", source / "inside"):
        assert lasar("export", source, "--out", out) == 0
    assert len({line.partition(": ")[2] for line in capsys.readouterr().out.splitlines()}) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["one.png"], "give an --instruction"),
        (["absent.mp4", "--ask", "what?"], "no video or folder at absent.mp4"),
        (["one.png", "--ask", "what?", "--fps", "0"], "fps must be a positive number"),
        (["one.png", "--instruction", "go", "--ask", "what " * 600], "the question has 600 tokens"),
    ],
)
def test_run_names_a_mistake_in_one_line_before_any_work(checkpoint, tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (1, 1)).save("one.png")
    assert lasar("run", checkpoint, *arguments) == 1
    out, error = capsys.readouterr()
    assert not out and message in error and error.count("\n") == 1


def test_mistakes_are_refused_before_torch_is_imported(checkpoint, tmp_path):
    mistakes = [
        ["run", "absent", "absent.mp4", "--ask", "what?"],
        ["run", str(checkpoint), "absent.mp4", "--ask", "what?"],
        ["run", str(checkpoint), "absent.mp4", "--ask", " "],
        ["export", "absent", "--out", "out"],
        ["export", str(checkpoint), "--out", str(checkpoint)],
    ]
    program = (
        f"import sys; from lasar.cli import main; assert all(map(main, {mistakes})); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


def test_run_names_the_words_that_a_small_vocabulary_lacks(checkpoint, tmp_path, capsys):
    Image.new("RGB", (1, 1)).save(tmp_path / "one.png")
    assert lasar("run", checkpoint, tmp_path, "--ask", "what colour was the couch?") == 0
    out, error = capsys.readouterr()
    assert "\nA: " in out and error.startswith("lasar run: this checkpoint does not know 'couch'")


def test_options_joined_by_commas_are_not_taken_for_one(capsys):
    with pytest.raises(SystemExit):
        lasar("run", "checkpoint", "video", "--ask", "what colour?", "--options", "red,blue")
    assert "two or more, with spaces between them" in capsys.readouterr().err


def test_options_need_their_question(capsys):
    with pytest.raises(SystemExit):
        lasar("run", "checkpoint", "video", "--options", "red", "blue", "--ask", "what colour?")
    assert "must follow an --ask" in capsys.readouterr().err

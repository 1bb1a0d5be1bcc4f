import gc
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from small_model import COLOURS, SIDE, random_frames, small_model
from torch.testing import assert_close

import lasar
from lasar.agent import UnknownWordWarning
from lasar.model import NO_ACTION, Stream, save_model


@pytest.fixture(scope="module")
def model():
    return small_model()


def test_importing_lasar_loads_no_torch():
    subprocess.run([sys.executable, "-c", "import sys, lasar; assert 'torch' not in sys.modules"], check=True)


def test_public_names():
    names = {"from_pretrained", "reset", "step", "observe", "ask", "cognitive_map", "embodiment"}
    assert {name for name in dir(lasar.Agent) if not name.startswith("_")} == names


def test_asking_changes_nothing_that_follows(model):
    quiet, questioned = Stream(model), Stream(model)
    for frame in random_frames(8):
        assert torch.equal(questioned.step(frame[None], [1]), quiet.step(frame[None], [1]))
        questioned.ask(0, "which room is this?")
        questioned.ask(0, "what colour?", COLOURS)
    assert torch.equal(questioned.score(0, "what colour?", COLOURS), quiet.score(0, "what colour?", COLOURS))


def test_the_agent_remembers_what_was_really_done(model):
    agent, stream, frames = lasar.Agent(model), Stream(model), random_frames(5)
    agent.reset("go to the kitchen")
    first = agent.step(frames[0].numpy())
    overruled = (agent.step(frames[1]) + 1) % 4
    third = agent.step(frames[2], previous_action=overruled)
    agent.observe(frames[3])
    last = agent.step(frames[4])

    stream.reset(0, "go to the kitchen")
    for frame, action in zip(frames, [NO_ACTION, first, overruled, third, NO_ACTION], strict=True):
        logits = stream.step(frame[None], [action])
    assert last is lasar.Action(int(logits.argmax()))
    assert_close(agent._stream.score(0, "what colour?", COLOURS), stream.score(0, "what colour?", COLOURS))
    assert_close(agent.cognitive_map, stream.cognitive_maps[0])


def map_of(model, frame):
    agent = lasar.Agent(model)
    assert agent.cognitive_map is None
    agent.observe(frame)
    return agent.cognitive_map


@pytest.mark.parametrize("size", [(1, 1), (SIDE, SIDE), (37, 91)])
def test_frames_of_any_size_and_kind(model, size):
    rgba = np.random.default_rng(0).integers(256, size=(*size, 4), dtype=np.uint8)
    rgb, grey = rgba[..., :3].copy(), rgba[..., 0]
    sideways = Image.fromarray(rgb).transpose(Image.Transpose.ROTATE_90)
    sideways.getexif()[ExifTags.Base.Orientation] = 6
    floats, deep = torch.tensor(rgb / 255, requires_grad=True), grey.astype(np.uint16) * 257
    for plain, others in [
        (rgb, [rgba, Image.fromarray(rgba), rgb[::-1].copy()[::-1], torch.tensor(rgb), sideways, floats]),
        (rgb, [rgb / 255, (rgba / 255).astype(np.float16), floats.bfloat16()]),
        (np.dstack([grey] * 3), [grey, grey[..., None], deep, *map(Image.fromarray, (grey, deep, grey / 255))]),
    ]:
        expected = map_of(model, plain)
        assert all(torch.equal(map_of(model, other), expected) for other in others)


def test_frames_are_resized_as_pillow_would(model):
    agent, rgb = lasar.Agent(model), np.random.default_rng(0).integers(256, size=(37, 91, 3), dtype=np.uint8)
    expected = np.asarray(Image.fromarray(rgb).resize((SIDE, SIDE), Image.Resampling.BICUBIC))
    assert np.abs(agent._to_camera(rgb)[0].numpy().astype(int) - expected).max() <= 1


@pytest.mark.filterwarnings("ignore::lasar.agent.UnknownWordWarning")
@pytest.mark.parametrize("text", ["", " \n", "走到厨房然后停下", "रसोई में जाओ", "اذهب إلى المطبخ", "go\0"])
def test_empty_and_non_latin_texts_work(model, text):
    agent = lasar.Agent(model)
    agent.reset(text)
    assert agent.step(random_frames(1)[0]) in agent.embodiment.actions
    assert agent._stream.score(0, text, [text, "red"]).isfinite().all()
    assert isinstance(agent.ask(f"{text}?"), str)


def test_unknown_words_and_special_tokens_are_just_text(model):
    agent = lasar.Agent(model)
    with pytest.warns(UnknownWordWarning, match="does not know 'Küche', '🚪':"):
        agent.reset("Go to the Küche 🚪")
    agent.observe(random_frames(1)[0])
    with pytest.warns(UnknownWordWarning, match="does not know 'Flur':"):  # each word once
        assert agent.ask("which room?", iter(["Küche", "Flur"])) in ("Küche", "Flur")
    assert agent.ask("what colour?", dict.fromkeys(COLOURS).keys()) == agent.ask("what colour?", COLOURS)
    assert model.text.end not in model.text.question("<end> [MAP]", None)


def test_a_row_that_a_stream_lacks_is_named(model):
    stream = Stream(model, 2)
    for call in (stream.reset, stream.answers, lambda row: stream.ask(row, "which room?")):
        with pytest.raises(IndexError, match="no row 2 in a stream of size 2"):
            call(2)


def test_misuse_is_named_and_loses_nothing(model):
    agent, frame = lasar.Agent(model), random_frames(1)[0].numpy()
    with pytest.raises(RuntimeError, match="frame first"):
        agent.ask("which room?")
    agent.step(frame)
    cognitive_map, answer = agent.cognitive_map, agent.ask("which room?")
    for call, message in [
        (lambda: agent.step(frame.astype(float)), r"must lie in \[0, 1\], and this one runs from 0 to 255"),
        (lambda: agent.step(frame / 127.5 - 1), "runs from -1 to 1"),
        (lambda: agent.step(frame * np.nan), "runs from nan"),
        (lambda: agent.step(frame.astype(np.int64)), "uint8, uint16 or float, got int64"),
        (lambda: agent.step(frame.transpose(2, 0, 1)), r"\[3, 16, 16\]"),
        (lambda: agent.step(frame[None]), r"\[1, 16, 16, 3\]"),
        (lambda: agent.step(frame[:0]), r"\[0, 16, 3\]"),
        (lambda: agent.step("frame.png"), "a frame must be a PIL image or an array.*got str"),
        (lambda: lasar.Agent("checkpoint"), "must be a Lasar.*got str"),
        (lambda: save_model(agent, "checkpoint"), "must be a Lasar, got Agent"),
        (lambda: Stream(model).ask_later(0, ["which room?"]), "list of pairs"),
        (lambda: agent.step(frame, previous_action=6), "6 is not a valid Action"),
        (lambda: agent.ask("which room?", "kitchen"), "list of one or more"),
        (lambda: agent.ask("which room?", []), "list of one or more"),
        (lambda: agent.ask("which room?", {"A": "kitchen"}), "list of one or more"),
        (lambda: agent.ask("how many?", [1, 2]), "an option must be a str, got int"),
        (lambda: agent.ask(" "), "the question is empty"),
        (lambda: agent.ask(None), "the question must be a str"),
        (lambda: agent.reset(b"go"), "the instruction must be a str"),
        (lambda: agent.reset("caf\udce9"), "the instruction is not valid Unicode"),
        (lambda: agent.reset(0), "the instruction must be a str"),
        (lambda: agent.ask("which?", ["red"] * 600), "the question with its options has 1202 tokens"),
        (lambda: agent.reset("go " * 13), "at most 12"),
        (lambda: agent.reset("go " * 10**6), "3000000 characters"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()
    assert torch.equal(agent.cognitive_map, cognitive_map)
    assert agent.ask("which room?") == answer


def test_memory_stays_bounded(model):
    agent, frame = lasar.Agent(model), random_frames(1)[0]

    def elements_after(steps):
        for _ in range(steps):
            agent.step(frame)
        gc.collect()
        return sum(item.numel() for item in gc.get_objects() if type(item) is torch.Tensor)

    assert elements_after(10) == elements_after(100)

import gc
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from small_model import COLOURS, random_frames, small_model
from torch.testing import assert_close

import lasar
from lasar.model import NO_ACTION, Stream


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


def test_frames_of_any_size_and_kind(model):
    agent = lasar.Agent(model)

    def map_of(frame):
        agent.reset()
        assert agent.cognitive_map is None
        agent.observe(frame)
        return agent.cognitive_map

    pixels = np.random.default_rng(0).integers(256, size=(37, 91, 3), dtype=np.uint8)
    sideways = Image.fromarray(pixels).transpose(Image.Transpose.ROTATE_90)
    sideways.getexif()[ExifTags.Base.Orientation] = 6
    for same in (Image.fromarray(pixels).convert("RGBA"), pixels[::-1].copy()[::-1], torch.tensor(pixels), sideways):
        assert torch.equal(map_of(same), map_of(pixels))


def test_unknown_words_and_special_tokens_are_just_text(model):
    agent = lasar.Agent(model)
    agent.reset("Géh zur Küche 🚪")
    agent.observe(random_frames(1)[0])
    assert agent.ask("Wie spät ist es?", ["Früh", "Spät"]) in ("Früh", "Spät")
    assert agent.ask("what colour?", dict.fromkeys(COLOURS).keys()) == agent.ask("what colour?", COLOURS)
    assert isinstance(agent.ask(""), str)
    assert model.text.end not in model.text.question("<end> [MAP]", None)


def test_misuse_is_named_and_loses_nothing(model):
    agent, frame = lasar.Agent(model), random_frames(1)[0].numpy()
    with pytest.raises(RuntimeError, match="frame first"):
        agent.ask("which room?")
    agent.step(frame)
    cognitive_map, answer = agent.cognitive_map, agent.ask("which room?")
    for call, message in [
        (lambda: agent.step(frame / 255), "uint8 .* got float64"),
        (lambda: agent.step(frame.transpose(2, 0, 1)), r"\[3, 16, 16\]"),
        (lambda: agent.step(torch.rand(4, 4, 3, requires_grad=True).bfloat16()), "uint8 .* got torch.bfloat16"),
        (lambda: agent.step(frame[..., 0]), r"got uint8 \[16, 16\]"),
        (lambda: agent.step(Image.fromarray(frame[..., 0].astype(np.uint16))), "8 bits a channel, got mode I;16"),
        (lambda: agent.step(Image.fromarray(frame[..., 0] / 255)), "8 bits a channel, got mode F"),
        (lambda: agent.step(frame, previous_action=6), "6 is not a valid Action"),
        (lambda: agent.ask("which room?", "kitchen"), "list of one or more"),
        (lambda: agent.ask("which room?", []), "list of one or more"),
        (lambda: agent.ask("which room?", {"A": "kitchen"}), "list of one or more"),
        (lambda: agent.ask("how many?", [1, 2]), "an option must be a str, got int"),
        (lambda: agent.ask(None), "the question must be a str"),
        (lambda: agent.reset(b"go"), "the instruction must be a str"),
        (lambda: agent.reset("caf\udce9"), "surrogates"),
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

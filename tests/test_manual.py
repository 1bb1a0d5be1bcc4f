"""What the README and docs/ show: their Python runs, their commands parse, and their links lead somewhere."""

import re
import shlex
from contextlib import suppress
from pathlib import Path
from unittest.mock import Mock, create_autospec

import pytest
import torch

import lasar.model
from lasar.cli import build_parser, main
from lasar.training import demo
from lasar.training.settings import read_config
from tests.films import film

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)

# Added to the README's commands, where the last of an option wins.
BRIEF = {
    "data": "--episodes 8 --workers 1",
    "train": "--set steps=2 teaching_steps=2 --device cpu",
    "eval": "--episodes 2 --max-steps 8 --workers 1 --device cpu",
}
# By page, what its Python has replaced, so that it runs in a moment and without a GPU or a download.
SMALLER = {
    "data": {"range(200)": "range(1)", "range(1000)": "range(4)", "workers=2": "workers=1"},
    "deployment": {"range(500)": "range(3)", '"cuda"': '"cpu"'},
    "model": {
        'Lasar(SLIM, device="cuda")': 'Lasar(lasar.model.load_config("checkpoint"))',
        'save_model(model, "checkpoint")': 'save_model(model, "trained")',
    },
}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def commands(page):
    """The arguments of each `lasar` command, bar synopses with their [brackets]."""
    lines = "".join(blocks(page, "sh")).replace("\\\n", "")
    found = re.findall(r"(?:^lasar|&& lasar|-m lasar\.cli) +([^&\n]*)", lines, re.MULTILINE)
    return [shlex.split(text, comments=True) for text in found if "[--" not in text]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A user's folder after the README's commands."""
    folder = tmp_path_factory.mktemp("home")
    video = film(folder / "walk.mp4", random_frames(30))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for arguments in commands(ROOT / "README.md"):
            arguments = [str(video) if word == "VIDEO_OR_FOLDER" else word for word in arguments]
            assert main([*arguments, *BRIEF.get(arguments[0], "").split()]) == 0
    (folder / "checkpoint").symlink_to("runs/tiny/checkpoint")
    return folder


def random_frames(count):
    return torch.randint(256, (count, 64, 64, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)).numpy()


def test_the_readme_leads_from_nothing_to_a_report_and_a_quantized_agent(home):
    assert (home / "runs/eval/report.html").stat().st_size
    assert list((home / "runs/nf4").rglob("*.safetensors"))


@each_page
def test_commands_parse(page):
    for arguments in commands(page):
        options = build_parser().parse_args(arguments)
        if options.command == "train":
            read_config(options.config and ROOT / options.config, options.set)


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]


@each_page
def test_python_runs(page, home, monkeypatch):
    monkeypatch.chdir(home)
    monkeypatch.setattr(demo, "run_demo", create_autospec(demo.run_demo))  # it takes an hour, and has tests of its own
    names = readers_own(page.stem)
    for block in blocks(page, "python"):
        for shown, used in SMALLER.get(page.stem, {}).items():
            block = block.replace(shown, used)
        with suppress(OutOfFrames):
            exec(block, names)


class OutOfFrames(Exception):
    """Ends the walk of an untrained agent, which may never stop."""


def readers_own(page):
    """What a page leaves to its reader, such as their tensors or their robot."""
    torch.manual_seed(0)
    frames, actions = torch.from_numpy(random_frames(16)), torch.arange(16) % 4
    if page == "README":
        return {"frame": frames[0].numpy()}
    if page == "deployment":
        return {
            "robot": Mock(camera=Mock(side_effect=[*frames.numpy(), OutOfFrames])),
            "environments": Mock(step=Mock(return_value=frames[:8])),
            "instructions": ["Go to the kitchen."] * 8,
            "frames": frames[:8],
        }
    if page == "model":
        features = lasar.model.load_model("checkpoint").encode(frames)
        another = lasar.model.Episode(features, actions, actions, "Go to the kitchen.")
        return {
            "lasar": lasar,
            "frames": frames,
            "actions": actions,
            "expert_actions": actions,
            "another_episode": another,
        }
    return {}

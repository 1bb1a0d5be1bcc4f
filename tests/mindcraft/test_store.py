"""The episode store. `store-format-1` is never written again: every later release must read it."""

import json
import pickle
import re
import shutil
from dataclasses import replace
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lasar.embodiment import Action, Embodiment
from lasar.mindcraft import Query, QueryType
from lasar.mindcraft.store import Record, Store, StoreWriter
from lasar.worlds import Pose

PINNED = Path(__file__).with_name("store-format-1")
BODY = Embodiment(image_height=2, image_width=3)
FRAMES = np.arange(36, dtype=np.uint8).reshape(2, 2, 3, 3)
FIRST = Record(
    "first",
    "house",
    "Walk to the sofa.",
    [Action.FORWARD, Action.STOP],
    [Action.LEFT, Action.STOP],
    [Query(1, "colour", ("sofa",), "What colour was the sofa?", "red", ("blue", "red"), "house/0", "house/L1.1/4/red")],
    [Pose((0, 0, 0), 0), Pose((0, 0, -0.25), 0), Pose((0, 0, -0.25), 0)],
)


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(PINNED, tmp_path / "store")


def test_a_store_of_format_1_opens_whole():
    store = pickle.loads(pickle.dumps(Store(PINNED)))  # as a worker gets it
    first, second = store
    assert (store.embodiment, store.split, first) == (BODY, "train", FIRST)
    assert (second.instruction, second.poses) == ("सीधे जाएँ", None)
    assert second.queries[0].type == QueryType.SELF_LOCALISATION and second.queries[0].phrasings == ["Where?"]
    np.testing.assert_array_equal(store.frames(0), FRAMES)
    np.testing.assert_array_equal(store.frames(0, [-1, 0]), FRAMES[::-1])
    np.testing.assert_array_equal(store.frames(1), 255 - FRAMES[:1])
    assert store.fingerprint.startswith("3e2bf7db47d23b1a")  # runs that resume know their data by it


def test_an_episode_is_json_and_png_alone(tmp_path):
    writer = StoreWriter(tmp_path, BODY, "train", {})
    writer.write(0, FIRST, FRAMES)
    assert list(writer.finish()) == [FIRST]
    with ZipFile(tmp_path / "episodes" / "000000.zip") as archive:
        assert archive.namelist() == ["episode.json", "frames/0000.png", "frames/0001.png"]
        assert json.loads(archive.read("episode.json"))["actions"] == [1, 0]


def test_only_the_episode_that_is_asked_for_is_read(copy):
    (missing := copy / "episodes" / "000002.zip").unlink()
    store = Store(copy)
    assert len(store) == 2 and store.record(0) == FIRST
    with pytest.raises(FileNotFoundError, match=re.escape(str(missing))):
        store.record(1)


@given(data=st.data())
def test_damage_anywhere_is_harmless_or_names_the_file(copy, data):
    file, content = copy / "episodes" / "000000.zip", bytearray((PINNED / "episodes" / "000000.zip").read_bytes())
    place = data.draw(st.integers(0, len(content) - 1))
    content[place] ^= data.draw(st.integers(1, 255))
    file.write_bytes(content[:place] if data.draw(st.booleans()) else content)
    store = Store(copy)
    try:
        record, frames = store.record(0), store.frames(0)
    except ValueError as error:
        assert str(error).startswith(f"{file} is damaged")
    else:
        assert record == FIRST and np.array_equal(frames, FRAMES)


def test_a_part_past_the_limit_is_not_unzipped(monkeypatch):
    monkeypatch.setattr("lasar.mindcraft.store.MAX_MEMBER_BYTES", 100)
    with pytest.raises(ValueError, match="over the limit"):
        Store(PINNED).record(0)


def test_an_episode_in_anothers_place_is_noticed(copy):
    shutil.copy(copy / "episodes" / "000002.zip", copy / "episodes" / "000000.zip")
    with pytest.raises(ValueError, match=r"000000\.zip is damaged \(it is not the episode"):
        Store(copy).record(0)


@pytest.mark.parametrize(
    ("file", "content", "complaint"),
    [
        ("store.json", None, "not an episode store"),
        ("store.json", "[]", "no format_version"),
        ("store.json", '{"format_version": 2}', "has format 2, and this release reads 1: upgrade"),
        ("index.json", None, "unfinished"),
        ("index.json", "[{", r"index\.json is not valid JSON"),
        ("index.json", '[{"number": "../x"}]', r"index\.json: 0\.number"),
    ],
)
def test_what_is_not_a_finished_store_is_refused(copy, file, content, complaint):
    (copy / file).unlink()
    if content:
        (copy / file).write_text(content)
    with pytest.raises((OSError, ValueError), match=complaint):
        Store(copy)


def test_an_episode_that_does_not_add_up_leaves_no_file(tmp_path):
    writer = StoreWriter(tmp_path, BODY, "train", {})
    for frames, complaint in ((FRAMES[:1], "1 frames for 2 actions"), (FRAMES[:, :1], "not uint8")):
        with pytest.raises(ValueError, match=complaint):
            writer.write(0, FIRST, frames)
    with pytest.raises(ValueError, match="must not be negative"):
        writer.write(-1, FIRST, FRAMES)
    with pytest.raises(ValueError, match=r"cannot take the action .*LOOK_UP"):
        writer.write(0, replace(FIRST, advice=[Action.LOOK_UP, Action.STOP]), FRAMES)
    with pytest.raises(ValueError, match="the record of episode 0: instruction"):
        writer.write(0, replace(FIRST, instruction=None), FRAMES)
    assert not any((tmp_path / "episodes").iterdir())
    with pytest.raises(ValueError, match="at step 2 of 2"):
        replace(FIRST, queries=[replace(FIRST.queries[0], step=2)])


def test_an_episode_may_be_written_again_but_never_over_another(tmp_path):
    for _ in range(2):
        (writer := StoreWriter(tmp_path, BODY, "train", {})).write(0, FIRST, FRAMES)
    for record, frames in ((replace(FIRST, instruction="Stay."), FRAMES), (FIRST, 255 - FRAMES)):
        with pytest.raises(FileExistsError, match=r"000000\.zip holds another episode: .* from number 1"):
            writer.write(0, record, frames)
    store = writer.finish()
    assert list(store) == [FIRST] and np.array_equal(store.frames(0), FRAMES)


def test_a_store_may_be_named_from_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    StoreWriter("~/mine", BODY, "train", {}).finish()
    assert list(tmp_path.iterdir()) == [Store("~/mine").path]


def test_a_new_disk_counts_as_empty_and_a_users_file_is_named(tmp_path):
    (tmp_path / "lost+found").mkdir()
    (tmp_path / ".DS_Store").touch()
    (notes := tmp_path / ".notes").touch()
    with pytest.raises(FileExistsError, match=r"it holds \.notes"):
        StoreWriter(tmp_path, BODY, "train", {})
    notes.unlink()
    assert len(StoreWriter(tmp_path, BODY, "train", {}).finish()) == 0

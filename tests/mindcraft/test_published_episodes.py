"""Importing `data.npz` files in the published layout, whose pickles must never run."""

import sys
from collections import defaultdict
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest

from lasar.embodiment import Action
from lasar.folders import holding
from lasar.mindcraft import QueryType
from lasar.mindcraft.published import import_episodes, read_episode

FRAMES = np.random.default_rng(0).integers(256, size=(4, 6, 8, 3), dtype=np.uint8)


class Touch:
    """Unpickling it makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def query(**changes):
    metadata = defaultdict(list, object_A_id=np.int64(9), object_B_id="0_1_4", position=np.ones(3, np.float32))
    return {
        "query_type": "L2.2_LocalSpatialRelation",
        "query_timestep": np.int64(2),
        "question": "Is the bed left or right of the lamp?",
        "answer": np.str_("left"),
        "options": np.array(["left", "right"]),
        "metadata": metadata,
    } | changes


def publish(folder, **changes):
    """The instruction's class is habitat-lab's, and is gone again by the time that the file is read."""
    module = ModuleType("habitat_tasks")
    module.InstructionData = type("InstructionData", (), {"__module__": module.__name__})
    instruction = module.InstructionData()
    instruction.instruction_text, instruction.instruction_tokens = "Go to the café. ", [4, 2]
    members = {
        "observations": FRAMES,
        "actions": [1, 2, 3, 0],
        "instruction": instruction,
        "scene_id": "data/scene_datasets/mp3d/abc/abc.glb",
        "mindcraft_queries": [query()],
    }
    folder.mkdir(parents=True, exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, module.__name__, module)
        np.savez_compressed(folder / "data.npz", **members | changes)
    return folder / "data.npz"


def test_episodes_arrive_whole_in_the_store(tmp_path):
    publish(tmp_path / "source" / "000001")
    swapped = query(question="Where is it?", metadata={"object_A_id": "0_1_4", "object_B_id": 9}, options=None)
    publish(tmp_path / "source" / "000002", instruction="Wait.", mindcraft_queries=[swapped])
    publish(tmp_path / "source" / "000003", mindcraft_queries=[])
    store = import_episodes(tmp_path / "source", tmp_path / "store", "train")
    first, second, third = store
    assert (first.id, first.scene, first.instruction, second.instruction) == (
        "000001",
        "abc",
        "Go to the café.",
        "Wait.",
    )
    assert first.actions == first.advice == [Action.FORWARD, Action.LEFT, Action.RIGHT, Action.STOP]
    assert np.array_equal(store.frames(0), FRAMES)
    (asked,) = first.queries
    assert (asked.step, asked.type, asked.answer, asked.options) == (2, QueryType("L2.2"), "left", ("left", "right"))
    assert asked.fact == second.queries[0].fact
    assert third.queries == []


def test_a_pickle_that_would_call_a_function_never_does(tmp_path):
    trap = Touch(tmp_path / "ran")
    file = publish(tmp_path / "unused", memory_log=trap, mindcraft_queries=[query(metadata={"extra": trap})])
    assert read_episode(file)[0].queries[0].answer == "left"
    with pytest.raises(ValueError, match=r"instruction must be text, and is \S*(touch|getattr)"):
        read_episode(publish(tmp_path / "used", instruction=trap))
    assert not trap.path.exists()
    np.load(file, allow_pickle=True)["mindcraft_queries"]
    assert trap.path.exists()  # as the published loader would have it


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"actions": [1, 0]}, "4 observations for 2 actions"),
        ({"actions": [1, 4, 1, 0]}, "cannot LOOK_UP"),
        ({"observations": FRAMES / 255}, "must be uint8"),
        ({"observations": FRAMES[:, :3]}, "8×3 do not scale"),
        ({"mindcraft_queries": [query(query_timestep=4)]}, "at step 4 of 4"),
        ({"mindcraft_queries": [query(answer=None)]}, "answer must be text"),
    ],
)
def test_a_bad_episode_is_named_and_the_import_resumes_without_it(tmp_path, changes, message):
    source = tmp_path / "source"
    files = publish(source / "a"), publish(source / "b", **changes), publish(source / "c")
    with pytest.raises(ValueError, match=rf"(?s)1 of 3 episodes.*b/data\.npz: .*{message}"):
        import_episodes(source, tmp_path / "store", "train")
    files[1].unlink()
    assert [record.id for record in import_episodes(source, tmp_path / "store", "train")] == ["a", "c"]


def test_a_member_past_the_limit_is_not_unzipped(tmp_path, monkeypatch):
    monkeypatch.setattr("lasar.mindcraft.published.MAX_FRAME_BYTES", FRAMES.nbytes)
    with pytest.raises(ValueError, match=r"its observations would take \d+ bytes, and the limit is 576"):
        read_episode(publish(tmp_path))


def test_two_imports_never_share_a_store(tmp_path):
    publish(tmp_path / "source" / "a")
    with holding(tmp_path / "store" / "store.json"), pytest.raises(FileExistsError, match="another job is writing"):
        import_episodes(tmp_path / "source", tmp_path / "store", "train")


def test_a_missing_download_says_where_to_put_it(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"tangjzh/LASAR .* so that \S+data\.npz exists"):
        import_episodes(tmp_path / "nowhere", tmp_path / "store", "train")
    assert not (tmp_path / "store").exists()

"""`lasar data`: the same bytes, however it is shared out, stopped or extended."""

import os
import shlex
import signal

import numpy as np
import psutil
import pytest

from lasar.cli import main
from lasar.embodiment import Embodiment
from lasar.folders import holding
from lasar.mindcraft import Houses, generate_episode
from lasar.mindcraft.recording import record_suite
from lasar.mindcraft.store import Record, Store
from tests.commands import contents, refusal, running_until

BODY = Embodiment(image_height=16, image_width=16)
EPISODES = 50


def command(out, *more, episodes=EPISODES, workers=1):
    return list(
        map(str, ("data", "--out", out, "--image-size", 16, "--episodes", episodes, "--workers", workers, *more))
    )


def has_episodes(out):
    return lambda: len(list(out.glob("episodes/*.zip"))) >= 2


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    out = tmp_path_factory.mktemp("store")
    assert main(command(out)) == 0
    return out


def test_the_store_holds_the_generators_episodes(whole):
    store, episode = Store(whole), generate_episode("train", 5, BODY, questions=16, detours=0.03)
    assert (len(store), store.embodiment, store.record(5)) == (EPISODES, BODY, Record.of(episode))
    np.testing.assert_array_equal(store.frames(5), episode.frames)
    assert len({query.type for record in store for query in record.queries}) == 6


def test_one_episode_is_counted_in_the_singular(tmp_path, capsys):
    assert main(command(tmp_path, "--questions", 0, episodes=1)) == 0
    assert "holds 1 episode, with" in capsys.readouterr().out


def test_the_options_that_open_an_export_can_be_pasted_into_a_shell(tmp_path, capsys):
    out = tmp_path / "my houses"
    assert main(["data", "--as-vlnce", "--episodes", "1", "--out", str(out)]) == 0
    expected = "--vlnce", out / "train/train.json.gz", "--scenes", out / "scenes"
    assert shlex.split(capsys.readouterr().out) == list(map(str, expected))


def test_a_killed_job_resumes_to_the_same_bytes(tmp_path, whole):
    with running_until(has_episodes(tmp_path), *command(tmp_path, workers=2)) as process:
        process.kill()  # and not its workers, which must notice
    assert process.complaint == ""
    with pytest.raises(FileNotFoundError, match="unfinished"):
        Store(tmp_path)
    done = {file: file.stat().st_ino for file in tmp_path.glob("episodes/*.zip")}
    (tmp_path / "episodes" / ".000023.zip.1.partial").write_bytes(b"PK")
    assert len(done) < EPISODES and main(command(tmp_path)) == 0
    assert contents(tmp_path) == contents(whole)
    assert all(file.stat().st_ino == inode for file, inode in done.items())


def test_ctrl_c_gets_one_line(tmp_path):
    with running_until(has_episodes(tmp_path), *command(tmp_path, episodes=10_000, workers=2)) as process:
        os.killpg(process.pid, signal.SIGINT)
    assert (process.returncode, process.complaint) == (130, "lasar data: interrupted\n")


def test_a_dead_worker_gets_one_line(tmp_path):
    with running_until(has_episodes(tmp_path), *command(tmp_path, episodes=10_000, workers=2)) as process:
        max(psutil.Process(process.pid).children(), key=lambda child: child.memory_info().rss).kill()
    (line,) = process.complaint.splitlines()
    assert process.returncode == 1 and "a worker process died" in line


def test_a_store_grows_and_mends(tmp_path, whole):
    assert main(command(tmp_path, episodes=40)) == 0
    (tmp_path / "episodes" / "000003.zip").unlink()
    assert main(command(tmp_path)) == 0
    assert contents(tmp_path) == contents(whole)


def test_seeds_and_splits_share_no_house(tmp_path, whole):
    scenes = {entry.scene for entry in Store(whole).entries}
    for name, options in (("seed", ("--seed", 1)), ("split", ("--split", "test"))):
        assert main(command(tmp_path / name, *options, episodes=2)) == 0
        scenes |= {entry.scene for entry in Store(tmp_path / name).entries}
    assert len(scenes) == EPISODES + 4


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (("--seed", 1), "whose seed is 0 and not 1"),
        (("--questions", 3), "whose questions is 16 and not 3"),
        (("--image-size", 32), "whose embodiment.image_height is 16 and not 32"),
        (("--episodes", 5), "already reaches episode 50"),
        (("--episodes", 0), "from 1 to 1,000,000"),
        (("--detours", "nan"), "from 0 to 0.25"),
        (("--workers", 0), "at least 1"),
        (("--scenes", "x"), "--scenes does not apply without --vlnce"),
    ],
)
def test_a_mistake_changes_nothing(whole, capsys, options, complaint):
    before = contents(whole)
    assert complaint in refusal(capsys, *command(whole, *options))
    assert contents(whole) == before


def test_a_folder_in_other_use_is_left_alone(tmp_path, whole, capsys):
    (tmp_path / "notes.txt").write_text("mine")
    assert "not an empty folder" in refusal(capsys, *command(tmp_path))
    assert [file.name for file in tmp_path.iterdir()] == ["notes.txt"]
    with holding(whole / "store.json"):
        assert "another job is writing" in refusal(capsys, *command(whole))


class CutOff(Houses):
    """The second task's goal is out of the expert's reach."""

    def open(self, task_id):
        simulator, task = super().open(task_id)
        if task_id.endswith("-1"):
            simulator.move = lambda pose, action: pose
        return simulator, task


def test_a_walk_that_misses_its_goal_is_left_out_and_named(tmp_path):
    store, left_out = record_suite(CutOff("train", BODY, 3), tmp_path, questions=0)
    assert left_out == ["train-1"] and [record.id for record in store] == ["train-0", "train-2"]

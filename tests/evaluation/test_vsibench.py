import hashlib
import json
import os
from pathlib import Path

import pyarrow
import pytest
from films import film
from pyarrow import parquet

from lasar import Action, Agent, Embodiment
from lasar.cli import main
from lasar.commands.score import as_table
from lasar.evaluation import vsibench, watching
from lasar.evaluation.watching import evaluate_vsibench
from lasar.folders import holding
from lasar.media import read_frames
from lasar.worlds import HouseSimulator, Pose, generate_house

CHECKPOINT = Path(__file__).parents[1] / "model" / "checkpoint-format-1"
OPTIONS = ["A. red", "B. dark blue", "C. kitchen"]


def row(number, kind="object_counting", truth=None, scene="0", **changes):
    numeric = kind in vsibench.NUMERIC_TYPES
    fields = {"id": number, "dataset": "houses", "scene_name": scene, "question_type": kind, "question": "what colour?"}
    answer = {"ground_truth": truth or ("4" if numeric else "B"), "options": None if numeric else OPTIONS}
    return fields | answer | changes


def write(path, rows):
    path.write_text("".join(json.dumps(item) + "\n" for item in rows))
    return path


def scores_of(folder, rows, predictions):
    lines = [{"id": number, "prediction": prediction} for number, prediction in predictions]
    return vsibench.score_files(write(folder / "questions.jsonl", rows), write(folder / "predictions.jsonl", lines))


@pytest.mark.parametrize(
    ("truth", "prediction", "expected"),
    [
        *[("B", text, 1) for text in ("B", "b", "B.", "B. dark blue", "B\n")],
        *[("B", text, 0) for text in ("A", "", " B", "(B)", "B.\n", "dark blue", "Because")],
        *[("4", text, 1) for text in ("4", "4.0", "4. Four chairs", 4, 4.1)],
        *[("4", text, 0) for text in ("four", "4m", "about 4", "", "nan", "inf", "-4", "7")],
        ("4", "6", 0.1),
        ("4", "3", 0.6),
        ("100", "112", 0.8),
        ("10", "9", 0.9),  # 1 − θ rounds to just over 0.1 in the benchmark's own arithmetic,
        ("5", "4", 0.6),  # and to just under 0.2
    ],
)
def test_a_prediction_is_graded_by_the_benchmarks_rules(tmp_path, truth, prediction, expected):
    kind = "route_planning" if truth == "B" else "object_counting"
    assert scores_of(tmp_path, [row(0, kind, truth)], [(0, prediction)])[kind] == pytest.approx(expected)


def test_the_table_says_why_answers_after_a_space_score_nothing(tmp_path):
    assert "begin with a space score 0" in as_table(scores_of(tmp_path, [row(0)], [(0, " 4")]))
    assert "space" not in as_table(scores_of(tmp_path, [row(0)], [(0, "4 ")]))


def test_levels_and_then_tasks_weigh_the_same_and_the_missing_fail(tmp_path):
    levels = ["easy", "easy", "easy", "medium", "hard"]
    rows = [row(n, f"object_rel_direction_{level}") for n, level in enumerate(levels)] + [row(5), row(6), row(7)]
    scores = scores_of(tmp_path, rows, [(0, "B"), ("1", "B"), (2, "B"), (3, "A"), (4, "A"), (5, "4"), (6, None)])
    assert scores.pop("missing_ids") == ["6", "7"]
    (note,) = scores.pop("notes")
    assert "route_planning" in note and "object_counting" not in note
    thirds = dict.fromkeys(["object_counting", "object_rel_direction", "overall"], 1 / 3)
    assert scores == pytest.approx(thirds | {"questions": 8, "missing": 2})


@pytest.mark.parametrize(
    ("rows", "predictions", "message"),
    [
        ([row(3)], [(3, "1"), ("3", "2")], "line 2: duplicate id 3"),
        ([row(3)], [(8, "1")], "line 1: unknown id 8"),
        ([row(3)], [(3, ["1"])], "'prediction' must be a string or a number"),
        ([row(3), row(3)], [], "questions.jsonl, line 2: duplicate id 3"),
        ([], [], "is empty"),
        ([{"id": 3}], [], "line 1 has no 'dataset'"),
        ([row(3, "colour")], [], "unknown question_type 'colour'"),
        ([row(3, truth="0")], [], "must be a positive number"),
        ([row(3, "route_planning", "D")], [], "must be one of A, B, C"),
        ([row(3, "route_planning", options=["left", "right"])], [], "options must be a list like"),
    ],
)
def test_a_bad_file_is_refused_by_name(tmp_path, rows, predictions, message):
    with pytest.raises(ValueError, match=message):
        scores_of(tmp_path, rows, predictions)


def test_parquet_and_json_lines_are_read_alike(tmp_path):
    rows, file = [row(0), row(1, "route_planning")], tmp_path / "test.parquet"
    parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    assert vsibench.read_questions(file) == vsibench.read_questions(write(tmp_path / "test.jsonl", rows))
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(ValueError, match=r"cannot read .*test\.parquet as Parquet"):
        vsibench.read_questions(file)


def test_the_real_questions_are_read_and_their_truths_score_1():
    if "LASAR_TEST_DATA" not in os.environ:
        pytest.skip("LASAR_TEST_DATA does not name a folder of real benchmark files")
    questions = vsibench.read_questions(Path(os.environ["LASAR_TEST_DATA"], "vsibench", "sample.jsonl"))
    scores = vsibench.score(questions, {name: question.truth for name, question in questions.items()})
    assert scores["questions"] == 513
    assert [value for value in scores.values() if isinstance(value, float)] == [1] * 9


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    """A look around each of three rooms of a generated house."""
    folder = tmp_path_factory.mktemp("videos")
    simulator = HouseSimulator(generate_house(0), Embodiment(image_height=48, image_width=64))
    for scene, region in enumerate(simulator.scene.regions[:3]):
        poses = [Pose(((region.low[0] + region.high[0]) / 2, 0, (region.low[2] + region.high[2]) / 2), 0)]
        for _ in range(11):
            poses.append(simulator.move(poses[-1], Action.LEFT))
        film(folder / "houses" / f"{scene}.mp4", [simulator.render(pose).rgb for pose in poses], rate=6)
    return folder


@pytest.fixture
def questions(tmp_path):
    kinds = enumerate(vsibench.TASK_OF_TYPE)
    return write(tmp_path / "questions.jsonl", [row(n, kind, scene=str(n % 3)) for n, kind in kinds])


def test_a_stopped_run_resumes_and_watches_each_video_once(videos, questions, tmp_path, monkeypatch):
    out, watched, watch = tmp_path / "out", [], watching._watch

    def watch_until_stopped(agent, video, *arguments):
        watched.append(video.stem)
        if len(watched) == 2:
            raise KeyboardInterrupt
        return watch(agent, video, *arguments)

    monkeypatch.setattr(watching, "_watch", watch_until_stopped)
    with pytest.raises(KeyboardInterrupt):
        evaluate_vsibench(CHECKPOINT, questions, videos, out, device="cpu")
    assert vsibench.score_files(questions, out / "predictions.jsonl")["missing"] == 6
    scores = evaluate_vsibench(CHECKPOINT, questions, videos, out, device="cpu")
    assert watched == ["0", "1", "1", "2"]
    assert scores["missing"] == 0
    assert scores == json.loads((out / "metrics.json").read_text())
    assert scores == vsibench.score_files(questions, out / "predictions.jsonl")

    asked, agent = vsibench.read_questions(questions), Agent.from_pretrained(CHECKPOINT, "cpu")
    for name, prediction in vsibench.read_predictions(out / "predictions.jsonl", asked).items():
        question = asked[name]
        agent.reset()
        for frame in read_frames(videos / question.video, 2):
            agent.observe(frame.rgb)
        answer = agent.ask(question.text, [option[3:] for option in OPTIONS] if question.options else None)
        assert f"{prediction}. {answer}" in OPTIONS if question.options else prediction == answer

    with pytest.raises(FileExistsError, match="whose fps is"):
        evaluate_vsibench(CHECKPOINT, questions, videos, out, device="cpu", fps=1.0)
    with holding(record := out / "vsibench.json"), pytest.raises(FileExistsError, match="another job is writing"):
        evaluate_vsibench(CHECKPOINT, questions, videos, out, device="cpu")

    digest = hashlib.sha256((CHECKPOINT / "lasar.json").read_bytes() + (CHECKPOINT / "lasar.safetensors").read_bytes())
    first_format = {"format_version": 1, "checkpoint": digest.hexdigest()[:16]}
    record.write_text(json.dumps(json.loads(record.read_text()) | first_format))
    assert evaluate_vsibench(CHECKPOINT, questions, videos, out, device="cpu") == scores


def test_the_eval_command_goes_from_parquet_and_videos_to_scores(videos, tmp_path, capsys):
    rows = [row(n, kind, scene=str(n % 2)) for n, kind in enumerate(vsibench.TASK_OF_TYPE)]
    rows.append(row(len(rows), "route_planning", "A", options=["A. red"]))  # so that some score is not 0
    parquet.write_table(pyarrow.Table.from_pylist(rows), file := tmp_path / "test.parquet")
    arguments = ["eval", CHECKPOINT, "--vsibench", file, "--videos", videos, "--out", tmp_path / "out"]
    assert main([*map(str, arguments), "--device", "cpu"]) == 0
    scores = vsibench.score_files(file, tmp_path / "out" / "predictions.jsonl")
    assert scores["missing"] == 0 and scores["route_planning"] >= 0.5
    assert ["overall", f"{scores['overall']:.1%}"] in map(str.split, capsys.readouterr().out.splitlines())


def test_missing_and_broken_videos_are_reported_before_any_work(questions, tmp_path):
    (tmp_path / "houses").mkdir()
    (tmp_path / "houses" / "0.mp4").touch()
    with pytest.raises(FileNotFoundError, match=r"2 of 3 videos are missing, starting with .*1\.mp4"):
        evaluate_vsibench(CHECKPOINT, questions, tmp_path, tmp_path / "out")
    with pytest.raises(ValueError, match=r"cannot read the video .*0\.mp4"):
        evaluate_vsibench(CHECKPOINT, write(questions, [row(0)]), tmp_path, tmp_path / "out")
    assert not (tmp_path / "out").exists()

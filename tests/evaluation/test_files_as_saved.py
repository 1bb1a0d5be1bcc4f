"""Predictions as editors, shells and data frames save them give one score. What is no such file is named."""

import gzip
import json
import math
import os
import resource
from pathlib import Path

import pytest

from lasar import records
from lasar.evaluation import answers, leaderboard, vsibench
from lasar.folders import write_json
from tests.evaluation.test_score_command import LINE, asked, save, split, steps
from tests.evaluation.test_vsibench import row

ASIDE = [*LINE[:2], [2, 0, 1]]
HALF_RIGHT = (1 + math.exp(-1 / 9)) / 2


def lines(values):
    return "".join(json.dumps(value, ensure_ascii=False) + "\n" for value in values)


def as_one(values):
    return values if "1" not in values[0] else values[0] | values[1]


def with_ids(values, change):
    return lines({key: change(field) if key.endswith("id") else field for key, field in v.items()} for v in values)


FORMS = {
    "lines": lambda values: lines(values).encode(),
    "one document": lambda values: json.dumps(as_one(values), indent=2).encode(),
    "as jq prints": lambda values: "\n".join(json.dumps(value, indent=2) for value in values).encode(),
    "Notepad": lambda values: lines(values).replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "PowerShell": lambda values: lines(values).replace("\n", "\r\n").encode("utf-16"),
    "CR": lambda values: lines(values).replace("\n", "\r").encode(),
    "joined by cat": lambda values: b"".join(json.dumps(value).encode("utf-8-sig") for value in values),
    "gzip": lambda values: b"".join(gzip.compress(lines([value]).encode()) for value in values),
    "ids as strings": lambda values: with_ids(values, str).encode(),
    "ids as floats": lambda values: with_ids(values, float).encode(),
    "numbers as text": lambda values: lines(json.loads(json.dumps(values), parse_int=str)).encode(),
}


@pytest.fixture(params=["r2r", "rxr", "vsibench", "mindcraft"])
def benchmark_case(request, tmp_path):
    """Two predictions, what scores a file of them, and its score."""
    if request.param == "vsibench":
        questions = save(tmp_path / "questions", row(1), row(2))
        values = [{"id": 1, "prediction": "4"}, {"id": 2, "prediction": "चार"}]
        return values, lambda file: vsibench.score_files(questions, file)["overall"], 0.5
    if request.param == "mindcraft":
        values = [{"episode_id": n, "predictions": [asked(0, "où ?", said)]} for n, said in enumerate("AB")]
        return values, lambda file: answers.score_files([file])["qa_acc"], 0.5
    episodes, values = split(tmp_path, rxr=request.param == "rxr"), [{"1": steps(LINE)}, {"2": steps(ASIDE)}]
    if request.param == "rxr":
        values = [{"instruction_id": 9, "path": LINE}, {"instruction_id": 10, "path": ASIDE}]
    return values, lambda file: leaderboard.score_files(episodes, file)["ndtw"], HALF_RIGHT


def test_every_form_gives_the_same_score(benchmark_case, tmp_path):
    values, score, expected = benchmark_case
    for name, form in FORMS.items():
        (tmp_path / name).write_bytes(form(values))
        assert score(tmp_path / name) == pytest.approx(expected), name


def test_predictions_may_come_through_a_pipe(benchmark_case):
    values, score, expected = benchmark_case
    reading, writing = os.pipe()
    with os.fdopen(reading), os.fdopen(writing, "wb") as pipe:
        pipe.write(FORMS["gzip"](values))
        pipe.close()
        assert score(Path(f"/dev/fd/{reading}")) == pytest.approx(expected)


def test_a_file_that_cannot_be_scored_is_named(benchmark_case, tmp_path, monkeypatch):
    values, score, _ = benchmark_case
    monkeypatch.setattr(records, "MAX_BYTES", 2**20)
    for content, complaint in [
        (b" \n", "is empty"),
        (b"[]", "no prediction|one JSON object"),
        (b"id,prediction\r\n1,4\r\n", "not valid JSON or JSON Lines: .* line 1 column 1"),
        (lines(values).encode()[:-2], "not valid JSON or JSON Lines: .* line 2"),
        (lines(values + values[:1]).encode(), "line 3: duplicate"),
        ('{"café": 1}'.encode("cp1252"), "not JSON text in UTF-8"),
        (b"[" * 100_000, "not valid JSON"),
        (b" " * 2**21, "more than the limit"),
        (gzip.compress(b" " * 2**21), "more than the limit"),
    ]:
        (tmp_path / "mine").write_bytes(content)
        with pytest.raises(ValueError, match=complaint) as caught:
            score(tmp_path / "mine")
        assert str(tmp_path / "mine") in str(caught.value)


def test_a_data_frames_nan_is_a_missing_prediction(tmp_path):
    files = save(tmp_path / "q", row(1)), save(tmp_path / "p", {"id": 1, "prediction": math.nan})
    assert vsibench.score_files(*files)["missing_ids"] == ["1"]
    save(files[1], {"episode_id": 1, "predictions": [asked(0, "?", math.nan)]})
    assert answers.score_files(files[1:])["missing_ids"] == ["1/0"]


def test_a_write_that_fails_names_its_file_and_keeps_the_old_one(tmp_path):
    write_json(file := tmp_path / "metrics.json", 1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match=r"too large: '\S+/metrics\.json'"):
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (10, limits[1]))
            write_json(file, "x" * 100)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(tmp_path.iterdir()) == [file] and file.read_text() == "1\n"

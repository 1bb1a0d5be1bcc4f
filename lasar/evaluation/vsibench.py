"""VSI-Bench: its questions and its scorer."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from lasar.records import (
    MAX_BYTES,
    Placed,
    Record,
    by_id,
    is_null,
    parse_values,
    read_unzipped,
    read_values,
    records_in,
)

MAX_ROWS = 1_000_000
NUMERIC_TYPES = ("object_counting", "object_abs_distance", "object_size_estimation", "room_size_estimation")
TASK_OF_TYPE = {
    **{kind: kind for kind in (*NUMERIC_TYPES, "object_rel_distance")},
    **{f"object_rel_direction_{level}": "object_rel_direction" for level in ("easy", "medium", "hard")},
    **{kind: kind for kind in ("route_planning", "obj_appearance_order")},
}
# Computed as the benchmark does, since rounding decides an error of exactly 10% or 20%, and counts give many of those.
_TOLERANCES = (1 - np.linspace(0.5, 0.95, 10)).tolist()
_OPTION = re.compile(r"([A-Z])\. *(.+)", re.DOTALL)


@dataclass(frozen=True)
class VideoQuestion:
    """One row of the benchmark."""

    id: int | str
    video: str  # relative to the folder of videos
    type: str
    text: str
    options: Mapping[str, str]  # by letter; a numeric question has none
    truth: str


def read_questions(path: Path) -> dict[str, VideoQuestion]:
    """The questions of a Parquet, JSON or JSON Lines file, by id."""
    content = read_unzipped(path)
    records = _parquet_rows(content, path) if content.startswith(b"PAR1") else records_in(parse_values(content, path))
    if not (questions := {name: _question(record, place) for name, (place, record) in by_id(records).items()}):
        raise ValueError(f"{path} holds no questions")
    return questions


def read_predictions(path: Path, questions: Mapping[str, VideoQuestion]) -> dict[str, str]:
    """The predictions of a JSON or JSON Lines file, by id. A null one is left out, as missing."""
    if not (records := by_id(records_in(read_values(path)), known=questions)):
        raise ValueError(f"{path} holds no predictions")
    return {
        name: _text(record, "prediction", place)
        for name, (place, record) in records.items()
        if not is_null(record.get("prediction", ""))
    }


def grade(question: VideoQuestion, prediction: str) -> float:
    """1 or 0 for a letter, and mean relative accuracy for a number. Only the first word counts."""
    word = prediction.split(" ")[0].rstrip(".").strip()
    if question.type not in NUMERIC_TYPES:
        return float(word.lower() == question.truth.lower())
    truth = _number(question.truth)
    error = abs(_number(word) - truth) / truth
    return sum(error <= tolerance for tolerance in _TOLERANCES) / len(_TOLERANCES)


def score(questions: Mapping[str, VideoQuestion], predictions: Mapping[str, str]) -> dict[str, Any]:
    """Each task that has questions, and their mean `overall`, as fractions. A missing prediction scores 0."""
    grades, tasks = defaultdict(list), defaultdict(list)
    for name, question in questions.items():
        grades[question.type].append(grade(question, predictions.get(name, "")))
    for kind, task in TASK_OF_TYPE.items():
        if kind in grades:
            tasks[task].append(fmean(grades[kind]))
    scores = {task: fmean(levels) for task, levels in tasks.items()}
    missing = [name for name in questions if name not in predictions]
    counts = {"questions": len(questions), "missing": len(missing), "missing_ids": missing}
    notes = []
    if spaced := sum(prediction.startswith(" ") for prediction in predictions.values()):
        notes.append(f"Predictions that begin with a space score 0, as in the benchmark's scorer. Here: {spaced:,}.")
    if absent := sorted(set(TASK_OF_TYPE.values()) - scores.keys()):
        notes.append(f"overall leaves out the tasks that have no questions: {', '.join(absent)}.")
    return {**scores, "overall": fmean(scores.values()), **counts, "notes": notes}


def score_files(questions: Path, predictions: Path) -> dict[str, Any]:
    """`score`, for anybody's predictions."""
    asked = read_questions(questions)
    return score(asked, read_predictions(predictions, asked))


def _parquet_rows(content: bytes, path: Path) -> Iterator[Placed]:
    from pyarrow import ArrowException, BufferReader, parquet

    try:
        file = parquet.ParquetFile(BufferReader(content))
        size = sum(file.metadata.row_group(group).total_byte_size for group in range(file.num_row_groups))
        if file.metadata.num_rows > MAX_ROWS or size > MAX_BYTES:
            raise ValueError(f"{path} holds more than the limit of {MAX_ROWS:,} rows or {MAX_BYTES / 2**30:g} GiB")
        rows = file.read().to_pylist()
    except (ArrowException, OSError) as error:
        raise ValueError(f"cannot read {path} as Parquet: {error}") from None
    return (Placed(f"{path}, row {number}", row) for number, row in enumerate(rows, start=1))


def _question(record: Record, place: str) -> VideoQuestion:
    columns = ("dataset", "scene_name", "question_type", "question", "ground_truth")
    dataset, scene, kind, text, truth = (_text(record, column, place) for column in columns)
    if kind not in TASK_OF_TYPE:
        raise ValueError(f"{place}: unknown question_type {kind!r}")
    options = {} if kind in NUMERIC_TYPES else _options(record.get("options"), place)
    if options and truth.upper() not in options:
        raise ValueError(f"{place}: ground_truth must be one of {', '.join(options)}, got {truth!r}")
    if not options and not 0 < _number(truth) < math.inf:
        raise ValueError(f"{place}: ground_truth must be a positive number, got {truth!r}")
    name = int(record["id"]) if isinstance(record["id"], float) else record["id"]
    return VideoQuestion(name, f"{dataset}/{scene}.mp4", kind, text, options, truth)


def _options(listed: Any, place: str) -> dict[str, str]:
    matches = [_OPTION.fullmatch(str(option)) for option in listed] if isinstance(listed, list) else []
    options = {match[1]: match[2] for match in matches if match}
    if not options or len(options) < len(listed):
        raise ValueError(f"{place}: options must be a list like ['A. left', 'B. right'], got {listed!r:.200}")
    return options


def _text(record: Record, key: str, place: str) -> str:
    """Tools that write JSON turn "4" into 4, so a number stands for its digits."""
    if key not in record:
        raise ValueError(f"{place} has no {key!r}")
    if type(record[key]) not in (str, int, float):
        raise ValueError(f"{place}: {key!r} must be a string or a number, got {record[key]!r:.60}")
    return str(record[key])


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan  # which is within no tolerance

"""VSI-Bench: its questions, its scorer, and an agent's run over its videos. Only that run needs torch."""

import hashlib
import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np

from lasar.folders import atomically, claim_or_resume, write_json
from lasar.records import Record, places_by_id, read_json_lines

if TYPE_CHECKING:
    from lasar.agent import Agent
    from lasar.model.config import Quantization

NUMERIC_TYPES = ("object_counting", "object_abs_distance", "object_size_estimation", "room_size_estimation")
TASK_OF_TYPE = {
    **{kind: kind for kind in (*NUMERIC_TYPES, "object_rel_distance")},
    **{f"object_rel_direction_{level}": "object_rel_direction" for level in ("easy", "medium", "hard")},
    **{kind: kind for kind in ("route_planning", "obj_appearance_order")},
}
# Computed as the benchmark does, since rounding decides an error of exactly 10% or 20%, and counts give many of those.
_TOLERANCES = 1 - np.linspace(0.5, 0.95, 10)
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
    """The questions of a Parquet or JSON Lines file, by id."""
    with path.open("rb") as file:
        records = _read_parquet(path) if file.read(4) == b"PAR1" else read_json_lines(path)
    if not records:
        raise ValueError(f"{path} holds no questions")
    return {name: _question(records[place], place) for name, place in places_by_id(records).items()}


def read_predictions(path: Path, questions: Mapping[str, VideoQuestion]) -> dict[str, str]:
    """The predictions of a JSON Lines file, by id. A null one is left out, as missing."""
    records = read_json_lines(path)
    return {
        name: _text(records[place], "prediction", place)
        for name, place in places_by_id(records, known=questions).items()
        if records[place].get("prediction", "") is not None
    }


def grade(question: VideoQuestion, prediction: str) -> float:
    """1 or 0 for a letter, and mean relative accuracy for a number. Only the first word counts."""
    word = prediction.split(" ")[0].rstrip(".").strip()
    if question.type not in NUMERIC_TYPES:
        return float(word.lower() == question.truth.lower())
    truth = _number(question.truth)
    return float(np.mean(abs(_number(word) - truth) / truth <= _TOLERANCES))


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
    return {**scores, "overall": fmean(scores.values()), **counts}


def score_files(questions: Path, predictions: Path) -> dict[str, Any]:
    """`score`, for anybody's predictions."""
    asked = read_questions(questions)
    return score(asked, read_predictions(predictions, asked))


def evaluate(
    checkpoint: Path,
    questions: Path,
    videos: Path,
    out: Path,
    *,
    device: str | None = None,
    quantization: "Quantization | None" = None,
    fps: float = 2.0,
) -> dict[str, Any]:
    """Watch each video once, answer its questions, and return the `score`. The same call resumes a stopped run.

    It leaves `predictions.jsonl` and `metrics.json` in `out`.
    """
    asked = read_questions(questions)
    by_video = defaultdict(list)
    for question in asked.values():
        by_video[videos / question.video].append(question)
    _check_videos(list(by_video), fps)

    import transformers
    from rich.console import Console
    from rich.progress import track

    from lasar.agent import Agent
    from lasar.devices import choose_device
    from lasar.model import load_model

    transformers.logging.disable_progress_bar()
    model = load_model(checkpoint, device=choose_device(device), quantization=quantization)
    for question in asked.values():
        try:
            model.text.question(question.text, list(question.options.values()))
        except ValueError as error:
            raise ValueError(f"{questions}, id {question.id}: {error}") from None
    job = {
        "format_version": 1,
        "checkpoint": _digest(sorted(checkpoint.glob("lasar.*"))),  # any training changes these
        "questions": _digest([questions]),
        "videos": str(videos.resolve()),
        "quantization": model.reasoner.quantization,
        "fps": fps,
    }
    claim_or_resume(out / "vsibench.json", job)

    file, agent = out / "predictions.jsonl", Agent(model)
    predictions = read_predictions(file, asked) if file.exists() else {}
    waiting = [video for video, some in by_video.items() if any(str(one.id) not in predictions for one in some)]
    for video in track(waiting, f"Watching {len(waiting)} of {len(by_video)} videos", console=Console(stderr=True)):
        predictions |= _watch(agent, video, by_video[video], fps)
        lines = [{"id": one.id, "prediction": predictions[name]} for name, one in asked.items() if name in predictions]
        with atomically(file) as partial:
            partial.write_text("".join(json.dumps(line) + "\n" for line in lines), encoding="utf-8")
    scores = score(asked, predictions)
    write_json(out / "metrics.json", scores)
    return scores


def _check_videos(videos: list[Path], fps: float) -> None:
    from lasar.media import read_frames

    if missing := [video for video in videos if not video.is_file()]:
        raise FileNotFoundError(
            f"{len(missing)} of {len(videos)} videos are missing, starting with {missing[0]}: unpack the archives of "
            "the Hugging Face data set nyu-visionx/VSI-Bench, so that each is at DATASET/SCENE_NAME.mp4"
        )
    for video in videos:
        next(read_frames(video, fps))


def _watch(agent: "Agent", video: Path, questions: Iterable[VideoQuestion], fps: float) -> dict[str, str]:
    from lasar.media import read_frames

    agent.reset()
    for frame in read_frames(video, fps):
        agent.observe(frame.rgb)
    answers = {}
    for question in questions:
        # The agent chooses by an option's text, and the benchmark wants its letter.
        letters = {text: letter for letter, text in question.options.items()}
        answer = agent.ask(question.text, list(letters) or None)
        answers[str(question.id)] = letters.get(answer, answer)
    return answers


def _digest(files: Iterable[Path]) -> str:
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]


def _read_parquet(path: Path) -> dict[str, Record]:
    from pyarrow import ArrowException, parquet

    try:
        rows = parquet.ParquetFile(path).read().to_pylist()
    except (ArrowException, OSError) as error:
        raise ValueError(f"cannot read {path} as Parquet: {error}") from None
    return {f"{path}, row {number}": row for number, row in enumerate(rows, start=1)}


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
    return VideoQuestion(record["id"], f"{dataset}/{scene}.mp4", kind, text, options, truth)


def _options(listed: Any, place: str) -> dict[str, str]:
    matches = [_OPTION.fullmatch(str(option)) for option in listed] if isinstance(listed, list) else []
    options = {match[1]: match[2] for match in matches if match}
    if not options or len(options) < len(listed):
        raise ValueError(f"{place}: options must be a list like ['A. left', 'B. right'], got {listed!r}")
    return options


def _text(record: Record, key: str, place: str) -> str:
    """Tools that write JSON turn "4" into 4, so a number stands for its digits."""
    if key not in record:
        raise ValueError(f"{place} has no {key!r}")
    if type(record[key]) not in (str, int, float):
        raise ValueError(f"{place}: {key!r} must be a string or a number, got {record[key]!r}")
    return str(record[key])


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan  # which is within no tolerance

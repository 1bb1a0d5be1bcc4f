"""MindCraft's predictions file: JSON Lines of episodes, under the names that the published evaluation uses."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from string import ascii_lowercase
from typing import Any

from lasar.evaluation.metrics import Scores, answer_ratios, pool
from lasar.evaluation.outcomes import Answer, normalise
from lasar.folders import atomically
from lasar.mindcraft.published import as_text, read_query
from lasar.mindcraft.typed_json import checked
from lasar.records import Placed, Record, by_id, is_null, naming, read_values, records_in

# All that the published evaluation keeps of a query on which the model failed, beside its type.
FAILED = {"query_timestep": 0, "question": "", "ground_truth_answer": "?"}
_LETTERED = re.compile(r"\(?([a-z])(?:[).:](?: (.+))?)?")


@dataclass(frozen=True)
class _Episode:
    predictions: list[dict[str, Any]]
    scene_id: str | None = None
    success: bool | None = None


def write_answers(path: Path, episodes: Iterable[tuple[str, Sequence[Answer], bool | None]]) -> None:
    """Each episode is its id, its answers, and whether its navigation succeeded, if that is known."""
    with atomically(path) as partial, partial.open("w", encoding="utf-8") as file:
        for name, answers, success in episodes:
            predictions = [_fields(number, answer) for number, answer in enumerate(answers)]
            print(json.dumps({"episode_id": name, "success": success, "predictions": predictions}), file=file)


def score_files(paths: Sequence[Path]) -> Scores:
    """Also takes the same episodes as JSON arrays, as the published evaluation writes them."""
    records = (record for path in paths for record in records_in(read_values(path)))
    episodes, missing = [], []
    for name, (place, record) in sorted(by_id(records, "episode_id").items()):
        episode: _Episode = checked(_Episode, record, place)
        numbered = (
            Placed(f"{place}, prediction {number + 1}", {"query_idx": number, **fields})
            for number, fields in enumerate(episode.predictions)
        )
        answers = []
        for index, (where, fields) in by_id(numbered, "query_idx").items():
            with naming(where):
                answers.append(_answer(fields, episode.scene_id or name, name))
            if is_null(fields.get("predicted_answer")):
                missing.append(f"{name}/{index}")
        episodes.append((answers, episode.success))
    if not (count := sum(len(answers) for answers, _ in episodes)):
        raise ValueError(f"there is no prediction in {', '.join(map(str, paths))}")
    return pool(answer_ratios(episodes)) | {"questions": count, "missing": len(missing), "missing_ids": missing}


def _fields(number: int, answer: Answer) -> Record:
    query = answer.query
    return {
        "query_idx": number,
        "query_type": query.type,
        "query_timestep": query.step,
        "question": answer.question,
        "options": answer.options or (),
        "ground_truth_answer": query.answer,
        "predicted_answer": answer.text,
        "fact": query.fact,
        "held_out": answer.is_held_out,
    }


def _answer(fields: Record, scene: str, episode: str) -> Answer:
    query = read_query(
        FAILED | fields if "error" in fields else fields, scene, episode, answer_key="ground_truth_answer"
    )
    text = "" if is_null(said := fields.get("predicted_answer")) else as_text(said, "predicted_answer")
    if not normalise(query.answer):
        raise ValueError("its ground_truth_answer is empty")
    if type(is_held_out := fields.get("held_out", False)) is not bool:
        raise ValueError(f"held_out must be true or false, got {is_held_out!r}")
    # The published prompt letters the options, and asks for a letter. Those of `lasar eval`, which has a fact, do not.
    if "fact" not in fields and normalise(text) not in map(normalise, query.options):
        text = _option_meant(text, query.options)
    return Answer(query, query.question, query.options or None, is_held_out, text)


def _option_meant(text: str, options: Sequence[str]) -> str:
    """The option that "B", "(B)" or "B. kitchen" picks. Any other text stands, as does a letter with other words."""
    if match := _LETTERED.fullmatch(normalise(text)):
        option = dict(zip(ascii_lowercase, options, strict=False)).get(match[1])
        if option is not None and match[2] in (None, normalise(option)):
            return option
    return text

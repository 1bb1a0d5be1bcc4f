"""An agent that watches recordings and answers questions about them: VSI-Bench's videos, or a store's episodes.

The same call resumes a stopped run. torch loads only once the input is known to be sound.
"""

import hashlib
import json
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lasar.evaluation import vsibench
from lasar.evaluation.answers import write_answers
from lasar.evaluation.metrics import Scores, answer_ratios, pool
from lasar.evaluation.outcomes import Answer
from lasar.evaluation.protocol import require_same_body
from lasar.folders import atomically, claim_or_resume, holding, read_json, require_resumable, sweep, write_json
from lasar.media import read_frames
from lasar.mindcraft.store import Record, Store
from lasar.mindcraft.typed_json import from_json
from lasar.mindcraft.workers import with_progress
from lasar.model.config import Quantization
from lasar.model.manifest import checkpoint_digest
from lasar.model.text import Text
from lasar.records import naming

if TYPE_CHECKING:
    from lasar.agent import Agent


def evaluate_vsibench(
    checkpoint: Path,
    questions: Path,
    videos: Path,
    out: Path,
    *,
    device: str | None = None,
    quantization: Quantization | None = None,
    fps: float = 2.0,
) -> Scores:
    """Watch each video once, and answer its questions. Leaves `predictions.jsonl` and `metrics.json` in `out`."""
    asked, text = vsibench.read_questions(questions), Text.from_checkpoint(checkpoint)
    by_video = defaultdict(list)
    for question in asked.values():
        by_video[videos / question.video].append(question)
        with naming(f"{questions}, id {question.id}"):
            text.question(question.text, list(question.options.values()))
    record, file = out / "vsibench.json", out / "predictions.jsonl"
    settings = {"questions": _digest([questions]), "videos": str(videos.resolve()), "fps": fps}
    _check_videos(list(by_video), fps)
    with _running(record, settings | _name_checkpoint(checkpoint, record), checkpoint, device, quantization) as agent:
        done = vsibench.read_predictions(file, asked) if file.exists() else {}
        lines = {name: _line(question, done[name]) if name in done else "" for name, question in asked.items()}
        waiting = [video for video, some in by_video.items() if any(str(one.id) not in done for one in some)]
        for video in with_progress("Watching", waiting, len(waiting)):
            lines |= {str(one.id): _line(one, said) for one, said in _watch(agent, video, by_video[video], fps)}
            with atomically(file) as partial:
                partial.write_text("".join(lines.values()), encoding="utf-8")
        write_json(out / "metrics.json", scores := vsibench.score(asked, vsibench.read_predictions(file, asked)))
    return scores


def evaluate_store(
    checkpoint: Path,
    path: Path,
    out: Path,
    *,
    device: str | None = None,
    quantization: Quantization | None = None,
    multiple_choice: bool = False,
) -> Scores:
    """Lead the agent along each recorded walk, and ask its queries. Leaves `answers.jsonl` and `metrics.json`."""
    store, text = Store(path), Text.from_checkpoint(checkpoint)
    if not store.is_held_out:
        raise ValueError(f"{path} holds the {store.split} split: make the store with --split val or --split test")
    body = text.config.embodiment
    require_same_body(body, store.embodiment.with_frames_of(body), f"that of {path}")
    episodes, uses = {}, Counter(entry.id for entry in store.entries)
    for index, record in enumerate(store):
        with naming(f"{path}, episode {record.id}"):
            if blanks := _blanks(record, text, multiple_choice):
                episodes[index] = record.id if uses[record.id] == 1 else f"{record.id} #{index}", blanks
    if not episodes:
        raise ValueError(f"{path} holds no questions")
    settings = {"store": store.fingerprint, "multiple_choice": multiple_choice}
    settings |= {"format_version": 1, "checkpoint": checkpoint_digest(checkpoint)}
    with _running(out / "watched.json", settings, checkpoint, device, quantization) as agent:
        (out / "episodes").mkdir(exist_ok=True)
        files = {index: out / "episodes" / f"{index:06d}.json" for index in episodes}
        waiting = [index for index, file in files.items() if not file.exists()]
        for index in with_progress("Watching", waiting, len(waiting)):
            write_json(files[index], _relive(agent, store, index, episodes[index][1]))
        answered = [(name, _filled(blanks, files[index]), None) for index, (name, blanks) in episodes.items()]
        answered.sort(key=lambda episode: episode[0])  # as `lasar score` does, so that the intervals are the same
        write_answers(out / "answers.jsonl", answered)
        write_json(out / "metrics.json", scores := pool(answer_ratios([episode[1:] for episode in answered])))
    return scores


@contextmanager
def _running(
    record: Path, settings: Mapping[str, Any], checkpoint: Path, device: str | None, quantization: Quantization | None
) -> Iterator["Agent"]:
    """The agent, while the job holds the folder of `record`."""
    require_resumable(record, settings)

    from lasar.agent import Agent, UnknownWordWarning
    from lasar.devices import choose_device
    from lasar.model import load_model

    chosen = choose_device(device)
    # Most of a benchmark's words are new to `tiny`, and each would get a warning.
    with holding(record), warnings.catch_warnings(action="ignore", category=UnknownWordWarning):
        model = load_model(checkpoint, device=chosen, quantization=quantization)
        claim_or_resume(record, {**settings, "quantization": model.reasoner.quantization})
        sweep(record.parent)
        yield Agent(model)


def _name_checkpoint(checkpoint: Path, record: Path) -> dict[str, Any]:
    match read_json(record) if record.exists() else None:
        case {"format_version": 1}:  # which left out the reasoner and the encoders
            return {"format_version": 1, "checkpoint": _digest(sorted(checkpoint.glob("lasar.*")))}
    return {"format_version": 2, "checkpoint": checkpoint_digest(checkpoint)}


def _digest(files: Iterable[Path]) -> str:
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]


def _check_videos(videos: list[Path], fps: float) -> None:
    if missing := [video for video in videos if not video.is_file()]:
        raise FileNotFoundError(
            f"{len(missing)} of {len(videos)} videos are missing, starting with {missing[0]}: unpack the archives of "
            "the Hugging Face data set nyu-visionx/VSI-Bench, so that each is at DATASET/SCENE_NAME.mp4"
        )
    for video in videos:
        next(read_frames(video, fps))


def _watch(
    agent: "Agent", video: Path, questions: Iterable[vsibench.VideoQuestion], fps: float
) -> Iterator[tuple[vsibench.VideoQuestion, str]]:
    agent.reset()
    for frame in read_frames(video, fps):
        agent.observe(frame.rgb)
    for question in questions:
        # The agent chooses by an option's text, and the benchmark wants its letter.
        letters = {text: letter for letter, text in question.options.items()}
        answer = agent.ask(question.text, list(letters) or None)
        yield question, letters.get(answer, answer)


def _line(question: vsibench.VideoQuestion, prediction: str) -> str:
    return json.dumps({"id": question.id, "prediction": prediction}) + "\n"


def _blanks(record: Record, text: Text, multiple_choice: bool) -> list[Answer]:
    """An episode's questions in the order of their steps, once it is known that the model can read them."""
    text.instruction(record.instruction)
    blanks = []
    for query in sorted(record.queries, key=lambda query: query.step):
        options = query.options if multiple_choice and query.options else None
        text.question(query.question, options)
        blanks.append(Answer(query, query.question, options, False, ""))
    return blanks


def _relive(agent: "Agent", store: Store, index: int, blanks: Sequence[Answer]) -> list[str]:
    """What the agent says, when every action that it chooses is overruled by the recorded one."""
    record, said = store.record(index), []
    agent.reset(record.instruction)
    for step, frame in enumerate(store.frames(index, range(blanks[-1].query.step + 1))):
        agent.step(frame, record.actions[step - 1] if step else None)
        said += [agent.ask(blank.question, blank.options) for blank in blanks if blank.query.step == step]
    return said


def _filled(blanks: Sequence[Answer], file: Path) -> list[Answer]:
    try:
        said = from_json(list[str], file.read_bytes(), file.name)
        return [replace(blank, text=text) for blank, text in zip(blanks, said, strict=True)]
    except ValueError as error:
        raise ValueError(f"{file} is damaged ({error}): delete it, and repeat the command") from None

"""The published MindCraft episodes, one folder each with a `data.npz`, and their import into a store."""

import hashlib
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

import numpy as np
from PIL import Image

from lasar.embodiment import Action, Embodiment
from lasar.folders import holding
from lasar.mindcraft.pickles import plain, read_member
from lasar.mindcraft.queries import Query, QueryType
from lasar.mindcraft.store import HEADER, Record, Store, StoreWriter
from lasar.mindcraft.typed_json import checked
from lasar.mindcraft.vlnce import BODIES
from lasar.mindcraft.workers import run_lots, with_progress
from lasar.records import is_null

ARCHIVE = "data.npz"
MEMBERS = "observations", "actions", "instruction", "scene_id", "mindcraft_queries"
MAX_FRAME_BYTES, MAX_OTHER_BYTES = 2**32, 2**26  # of a member, unzipped
ERRORS_SHOWN = 5
# What a query is about, among its metadata. With the scene and the true answer, that is the fact which CMC compares.
SUBJECTS = {
    QueryType.ATTRIBUTE_RECALL: ("probe_object_id",),
    QueryType.TEMPORAL_RECALL: ("object_A_id", "object_B_id"),
    QueryType.LOCAL_RELATION: ("object_A_id", "object_B_id"),
    QueryType.ADJACENCY: ("query_room",),
    QueryType.FUTURE_LANDMARK: ("landmark_room",),
}


def import_episodes(
    source: Path, out: Path, split: str, embodiment: Embodiment | None = None, workers: int = 1
) -> Store:
    """Copies every episode under `source` into the store `out`, or resumes doing so.

    The files do not say what body recorded them. The default is R2R's, at the size of the first episode's frames.
    """
    folders = sorted(folder for folder in source.glob("[!.]*") if folder.is_dir())
    archives = {number: folder / ARCHIVE for number, folder in enumerate(folders) if (folder / ARCHIVE).is_file()}
    if not archives:
        raise FileNotFoundError(
            f"{source} has no folder with a {ARCHIVE}. Download MindCraft as https://github.com/tangjzh/LASAR says, "
            f"so that {source / '000001' / ARCHIVE} exists"
        )
    if embodiment is None:
        _, height, width, _ = read_episode(next(iter(archives.values())))[1].shape
        embodiment = replace(BODIES["r2r"], image_height=height, image_width=width)
    names = hashlib.sha256("/".join(folder.name for folder in folders).encode()).hexdigest()[:16]
    settings = {"world": "published MindCraft", "source": f"{source.name}, {names}"}
    with holding(out / HEADER):
        writer = StoreWriter(out, embodiment, split, settings)
        waiting = [(number, file) for number, file in archives.items() if not writer.has(number)]
        results = with_progress("Importing", run_lots(partial(_copy_all, writer), [waiting], workers), len(waiting))
        if errors := sorted(filter(None, results)):
            more = f"; and {len(errors) - ERRORS_SHOWN:,} more" if errors[ERRORS_SHOWN:] else ""
            raise ValueError(
                f"{len(errors)} of {len(archives)} episodes cannot be imported; the others are kept. Replace or delete "
                f"each bad {ARCHIVE}, and repeat the command: {'; '.join(errors[:ERRORS_SHOWN])}{more}"
            )
        return writer.finish()


def read_episode(file: Path) -> tuple[Record, np.ndarray]:
    """An episode and its uint8 [T, H, W, 3] frames. Its id is its folder's name."""
    try:
        with ZipFile(file) as archive:
            frames, *rest = (_read_limited(archive, name) for name in MEMBERS)
        actions, instruction, scene_id, queries = map(plain, rest)
        if not isinstance(frames, np.ndarray) or frames.dtype != np.uint8 or frames.shape[3:] != (3,):
            raise ValueError("its observations must be uint8 [T, H, W, 3]")
        if len(frames) != len(actions):
            raise ValueError(f"it has {len(frames)} observations for {len(actions)} actions")
        if isinstance(instruction, dict):
            instruction = instruction.get("instruction_text", instruction)
        name, scene, done = file.parent.name, as_text(scene_id, "scene_id"), [Action(plain(one)) for one in actions]
        asked = [read_query(plain(query), scene, name, answer_key="answer") for query in queries]
        return Record(name, scene_name(scene), as_text(instruction, "instruction").strip(), done, done, asked), frames
    except (BadZipFile, zlib.error, EOFError, LookupError, MemoryError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"{file}: {error}") from None


def read_query(fields: Any, scene_id: str, episode: str, *, answer_key: str) -> Query:
    """A query under the published names, which its episodes and its predictions share but for the true answer's."""
    if not isinstance(fields, Mapping):
        raise ValueError(f"a query must be a mapping, not {type(fields).__name__}")
    kind, question, answer = (as_text(fields.get(key), key) for key in ("query_type", "question", answer_key))
    query_type, scene = QueryType(kind[:4]), scene_name(scene_id)
    step = checked(int, plain(fields.get("query_timestep")), "query_timestep")
    options, metadata = plain(fields.get("options")) or (), plain(fields.get("metadata")) or {}
    if not isinstance(options, list | tuple) or not isinstance(metadata, Mapping):
        raise ValueError("a query's options must be a list, and its metadata a mapping")
    if query_type == QueryType.SELF_LOCALISATION:
        subject = [episode, str(step // 3)]
    elif all(plain(metadata.get(key)) is not None for key in SUBJECTS[query_type]):
        subject = [as_text(metadata[key], key) for key in SUBJECTS[query_type]]
    else:
        subject = [question]  # With no subject on record, no other wording is known to ask the same.
    if query_type == QueryType.LOCAL_RELATION:
        subject.sort()
    fact = fields.get("fact") or "/".join((scene, query_type, *subject, answer))
    choices = [as_text(option, "an option") for option in options]
    # No room is on record either. The episode is the smallest place that is.
    labels = {"region": f"{scene}/{episode}", "fact": as_text(fact, "fact")}
    return Query.free_form(step, query_type, question, answer, options=choices, **labels)


def scene_name(scene_id: str) -> str:
    """X, for `data/scene_datasets/mp3d/X/X.glb`."""
    return scene_id.rpartition("/")[2].removesuffix(".glb")


def _read_limited(archive: ZipFile, name: str) -> Any:
    member, limit = archive.getinfo(f"{name}.npy"), MAX_FRAME_BYTES if name == "observations" else MAX_OTHER_BYTES
    if member.file_size > limit:
        raise ValueError(f"its {name} would take {member.file_size:,} bytes, and the limit is {limit:,}")
    return read_member(archive.open(member))


def _copy_all(writer: StoreWriter, lot: Sequence[tuple[int, Path]]) -> Iterator[str | None]:
    return (_copy(file, number, writer) for number, file in lot)


def _copy(file: Path, number: int, writer: StoreWriter) -> str | None:
    """Returns what is wrong with an episode, so that one bad file does not hold up thousands."""
    body = writer.embodiment
    try:
        record, frames = read_episode(file)
    except ValueError as error:
        return str(error)
    _, height, width, _ = frames.shape
    if unknown := set(record.actions) - set(body.actions):
        return f"{file}: the store's body cannot {min(unknown).name}"
    if height * body.image_width != width * body.image_height:
        return f"{file}: frames of {width}×{height} do not scale to the store's {body.image_width}×{body.image_height}"
    size = body.image_width, body.image_height
    writer.write(number, record, (np.asarray(Image.fromarray(frame).resize(size)) for frame in frames))
    return None


def as_text(value: Any, what: str) -> str:
    value = plain(value)
    if not isinstance(value, str | int | float) or is_null(value):
        found = "nothing" if is_null(value) else getattr(value, "name", type(value).__name__)
        raise ValueError(f"{what} must be text, and is {found}")
    return str(value)

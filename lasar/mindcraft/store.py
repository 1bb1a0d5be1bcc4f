"""The episode store: a folder of JSON and PNG, read lazily. Nothing in it is pickled.

store.json             the format's version, the embodiment, the split, and the settings that made the episodes
episodes/000000.zip    one episode: `episode.json`, a `Record`, and `frames/0000.png` onwards
index.json             each episode's file, id and length; written last, so a store without it is unfinished
"""

import hashlib
import io
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any
from zipfile import ZIP_DEFLATED, BadZipFile, ZipFile, ZipInfo

import numpy as np
from PIL import Image

from lasar.embodiment import Action, Embodiment
from lasar.folders import atomically, claim_or_resume, read_json, sweep, write_json
from lasar.mindcraft.episodes import Episode
from lasar.mindcraft.queries import Query
from lasar.mindcraft.typed_json import checked, from_json, to_json
from lasar.worlds import Pose

FORMAT_VERSION = 1
HEADER, INDEX, EPISODES = "store.json", "index.json", "episodes"
RECORD, FRAME = "episode.json", "frames/{:04d}.png"
MAX_MEMBER_BYTES = 2**28  # of a record or a frame, unzipped


@dataclass(frozen=True)
class Record:
    """An episode of T steps without its frames. At step t the agent saw frame t, and then did `actions[t]`."""

    id: str
    scene: str
    instruction: str
    actions: list[Action]
    advice: list[Action]  # what the expert would have done: the targets for training
    queries: list[Query]
    poses: list[Pose] | None = None  # T + 1, where they are known

    def __post_init__(self) -> None:
        steps = len(self.actions)
        if not 0 < steps == len(self.advice):
            raise ValueError(f"episode {self.id} has {steps} actions and advice for {len(self.advice)} steps")
        for query in self.queries:
            if not 0 <= query.step < steps:
                raise ValueError(f"episode {self.id} asks {query.question!r} at step {query.step} of {steps}")

    @classmethod
    def of(cls, episode: Episode) -> "Record":
        task, scene = episode.task, episode.scene
        return cls(task.id, scene.id, task.instruction, episode.actions, episode.advice, episode.queries, episode.poses)


@dataclass(frozen=True)
class Entry:
    """An episode's line in the index."""

    number: int  # names its file
    id: str
    scene: str
    steps: int
    queries: int
    checksum: int  # of its record and frames


@dataclass(frozen=True)
class _Header:
    embodiment: Embodiment
    split: str


class Store:
    """A finished store. Opening it reads no episode, and it holds no file open, so any process may have a copy."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        header, index = self.path / HEADER, self.path / INDEX
        if not header.is_file():
            raise FileNotFoundError(f"{path} is not an episode store: it has no {HEADER}. `lasar data` makes one")
        self.settings: dict[str, Any] = read_json(header)
        if not isinstance(self.settings, dict) or "format_version" not in self.settings:
            raise ValueError(f"{header} does not describe an episode store: it has no format_version")
        if (version := self.settings["format_version"]) != FORMAT_VERSION:
            raise ValueError(
                f"{header} has format {version!r}, and this release reads {FORMAT_VERSION}: upgrade lasar-kernels"
            )
        if not index.is_file():
            raise FileNotFoundError(f"the store {path} is unfinished: repeat its `lasar data` command to resume it")
        described = checked(_Header, self.settings, header)
        self.embodiment, self.split = described.embodiment, described.split
        self.entries: list[Entry] = from_json(list[Entry], index.read_bytes(), index)

    def __len__(self) -> int:
        return len(self.entries)

    def __iter__(self) -> Iterator[Record]:
        return map(self.record, range(len(self)))

    @property
    def fingerprint(self) -> str:
        """Equal for stores that hold the same episodes, wherever they lie."""
        return hashlib.sha256(to_json(list[Entry], self.entries)).hexdigest()

    @property
    def is_held_out(self) -> bool:
        return self.split.startswith(("val", "test"))

    def record(self, index: int) -> Record:
        """An episode's text and actions. No frame is read."""
        with self._open(index) as archive:
            return from_json(Record, archive.read(RECORD), RECORD)

    def frames(self, index: int, steps: Sequence[int] | None = None) -> np.ndarray:
        """An episode's frames, or only those of `steps`, as uint8 [T, H, W, 3]."""
        count = self._entry(index).steps
        wanted = list(range(count) if steps is None else steps)
        if outside := [step for step in wanted if not -count <= step < count]:
            raise IndexError(f"episode {index} of {self.path} has {count} steps, and no step {outside[0]}")
        frames = np.empty((len(wanted), self.embodiment.image_height, self.embodiment.image_width, 3), np.uint8)
        with self._open(index) as archive:
            for frame, step in zip(frames, wanted, strict=True):
                frame[...] = Image.open(io.BytesIO(archive.read(FRAME.format(step % count))), formats=["PNG"])
        return frames

    def _entry(self, index: int) -> Entry:
        if not -len(self) <= index < len(self):
            raise IndexError(f"{self.path} has {len(self):,} episodes, and no episode {index}")
        return self.entries[index]

    @contextmanager
    def _open(self, index: int) -> Iterator[ZipFile]:
        entry = self._entry(index)
        with _reading(_file(self.path, entry.number)) as archive:
            if _checksum(archive) != entry.checksum:
                raise ValueError(f"it is not the episode that {INDEX} lists")
            yield archive


class StoreWriter:
    """Claims a new or empty folder, or resumes one that was begun with the same arguments.

    `settings` is JSON that says where the episodes come from. Any number of processes may `write` through a copy.
    """

    def __init__(self, path: str | Path, embodiment: Embodiment, split: str, settings: Mapping[str, Any]) -> None:
        self.path, self.embodiment = Path(path).expanduser(), embodiment
        header = {"format_version": FORMAT_VERSION, "embodiment": asdict(embodiment), "split": split}
        claim_or_resume(self.path / HEADER, {**header, **settings})
        (self.path / EPISODES).mkdir(exist_ok=True)

    def has(self, number: int) -> bool:
        """Whether that episode is already written."""
        return _file(self.path, number).exists()

    def numbers(self) -> list[int]:
        """Of the episodes that are written, in order."""
        return sorted(int(file.stem) for file in (self.path / EPISODES).glob("*.zip") if file.stem.isdecimal())

    def write(self, number: int, record: Record, frames: Iterable[np.ndarray]) -> None:
        """Stores an episode, whole or not at all, and never over another. The same one always gives the same bytes."""
        from_json(Record, to_json(Record, record), f"the record of episode {number}")  # as its readers will
        self.write_encoded(number, record, map(self.encode, frames))

    def encode(self, frame: np.ndarray) -> bytes:
        """A frame as PNG."""
        frame, shape = np.asarray(frame), (self.embodiment.image_height, self.embodiment.image_width, 3)
        if frame.dtype != np.uint8 or frame.shape != shape:
            raise ValueError(f"a frame is {frame.dtype} {frame.shape}, and not uint8 {shape} as the store's are")
        buffer = io.BytesIO()
        Image.fromarray(frame).save(buffer, "PNG")
        return buffer.getvalue()

    def write_encoded(self, number: int, record: Record, pictures: Iterable[bytes]) -> None:
        """`write`, for frames that `encode` gave."""
        if number < 0:
            raise ValueError(f"an episode's number must not be negative, got {number}")
        if impossible := {*record.actions, *record.advice}.difference(self.embodiment.actions):
            raise ValueError(f"episode {record.id}: the store's body cannot take the action {impossible.pop()!r}")
        with atomically(file := _file(self.path, number)) as partial:
            with ZipFile(partial, "w") as archive:
                archive.writestr(_member(RECORD), to_json(Record, record), ZIP_DEFLATED)
                for step, picture in enumerate(pictures):
                    archive.writestr(_member(FRAME.format(step)), picture)
            if (count := len(archive.infolist()) - 1) != len(record.actions):
                raise ValueError(f"episode {record.id} has {count} frames for {len(record.actions)} actions")
            if file.exists() and file.read_bytes() != partial.read_bytes():
                raise FileExistsError(
                    f"{file} holds another episode: delete it, or go on from number {self.numbers()[-1] + 1}"
                )

    def finish(self) -> Store:
        """Indexes every episode that is written, in the order of their numbers."""
        sweep(self.path)
        entries = []
        for number in self.numbers():
            with _reading(_file(self.path, number)) as archive:
                record = from_json(Record, archive.read(RECORD), RECORD)
                sizes = len(record.actions), len(record.queries)
                entries.append(asdict(Entry(number, record.id, record.scene, *sizes, _checksum(archive))))
        write_json(self.path / INDEX, entries)
        return Store(self.path)


def _file(store: Path, number: int) -> Path:
    return store / EPISODES / f"{number:06d}.zip"


def _member(name: str) -> ZipInfo:
    """With a fixed date, unlike a member that is given by name."""
    member = ZipInfo(name)
    member.external_attr = 0o644 << 16
    return member


def _checksum(archive: ZipFile) -> int:
    return zlib.crc32(b"".join(member.CRC.to_bytes(4) for member in archive.infolist()))


@contextmanager
def _reading(file: Path) -> Iterator[ZipFile]:
    """ZIP checks each member against its CRC, so whatever is damaged fails in here."""
    with file.open("rb") as handle:
        try:
            archive = ZipFile(handle)
            if any(member.file_size > MAX_MEMBER_BYTES for member in archive.infolist()):
                raise ValueError(f"a part of it is over the limit of {MAX_MEMBER_BYTES >> 20} MiB")
            yield archive
        except (BadZipFile, zlib.error, EOFError, KeyError, OSError, RuntimeError, ValueError) as error:
            raise ValueError(
                f"{file} is damaged ({error}): delete it, and repeat the store's `lasar data` command"
            ) from error

"""Folders that commands write to, and files that appear whole or not at all."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from filelock import FileLock, Timeout

from lasar.records import parse_json

PARTIAL = ".partial"  # ends the name of a file that is still being written
REPEAT = "repeat its settings"
_LITTER = "lost+found", ".DS_Store", "Thumbs.db"  # of a new disk or a file manager


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """A place to write a file, which becomes `path` only once it is whole and on the disk."""
    partial = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL}")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if error.errno and error.filename in (None, str(partial)):  # a full disk names no file
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
    finally:
        if partial.exists():
            partial.unlink()


def write_json(path: Path, value: Any) -> None:
    with atomically(path) as partial:
        partial.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def read_json(path: Path) -> Any:
    """The file's value, in whichever Unicode encoding it was saved."""
    return parse_json(path.read_bytes(), path)


def is_free(folder: Path) -> bool:
    """Whether it is new or empty."""
    return not folder.exists() or (folder.is_dir() and not any(_contents(folder)))


def require_free(folder: Path) -> None:
    if not is_free(folder):
        why = f"it holds {min(_contents(folder))}" if folder.is_dir() else "it is a file"
        raise FileExistsError(
            f"{folder} is not an empty folder ({why}), and nothing is written over: choose another --out"
        )


def claim(folder: Path) -> None:
    """Make a new or empty folder now, so that a bad one fails before the work and not after it."""
    require_free(folder)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        TemporaryFile(dir=folder).close()
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(folder)) from error


@contextmanager
def locking(folder: Path) -> Iterator[None]:
    """Keep other jobs out of a folder."""
    try:
        lock = FileLock(folder / f".lock{PARTIAL}").acquire(blocking=False)  # freed when a job dies
    except Timeout:
        raise FileExistsError(f"another job is writing to {folder}: let it end, or choose another --out") from None
    with lock:
        yield


@contextmanager
def holding(record: Path) -> Iterator[None]:
    """Lock the folder of `record`, which must hold it, or be new or empty."""
    if not record.exists():
        claim(record.parent)
    with locking(record.parent):
        yield


def sweep(folder: Path) -> None:
    """Remove the files that `atomically` left half written when its process was killed."""
    for file in folder.rglob(f".*.[0-9]*{PARTIAL}"):
        file.unlink(missing_ok=True)


def claim_or_resume(record: Path, settings: Mapping[str, Any], remedy: str = REPEAT) -> None:
    """Claim the folder of `record` for a job with these JSON `settings`, unless it already holds that very job."""
    if record.exists():
        _require_same(record, _read_settings(record), settings, remedy)
    else:
        claim(record.parent)
        write_json(record, settings)


def require_resumable(record: Path, settings: Mapping[str, Any]) -> None:
    """What `claim_or_resume` would refuse, judged by those of the settings that are quick to know. Writes nothing."""
    if record.exists():
        earlier = _read_settings(record)
        _require_same(record, {key: earlier.get(key) for key in settings}, settings)
    else:
        require_free(record.parent)


def _contents(folder: Path) -> Iterator[str]:
    """A lock and what a killed job left half written do not count."""
    return (path.name for path in folder.iterdir() if path.suffix != PARTIAL and path.name not in _LITTER)


def _read_settings(record: Path) -> dict[str, Any]:
    if not isinstance(settings := read_json(record), dict):
        raise ValueError(f"{record} must hold a JSON object")
    return settings


def _require_same(record: Path, earlier: dict[str, Any], now: Mapping[str, Any], remedy: str = REPEAT) -> None:
    if difference := next(_differences(earlier, json.loads(json.dumps(now))), None):
        raise FileExistsError(
            f"{record.parent} holds other work, whose {difference}: {remedy} to resume it, or choose another --out"
        )


def _differences(earlier: dict[str, Any], now: dict[str, Any]) -> Iterator[str]:
    for key in sorted(earlier.keys() | now.keys()):
        old, new = earlier.get(key), now.get(key)
        if isinstance(old, dict) and isinstance(new, dict):
            yield from (f"{key}.{inner}" for inner in _differences(old, new))
        elif old != new:
            yield f"{key} is {old!r} and not {new!r}"

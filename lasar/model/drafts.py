"""Folders of safetensors and JSON that appear whole or not at all."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError

from lasar.folders import PARTIAL, is_free

_DRAFT = ".draft."


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """A folder to fill, whose contents reach the new or empty folder `path` only once they are all on the disk.

    A folder that exists is filled and not replaced: it may be a mount point or a shell's working directory.
    """
    path = path.resolve()
    _require_empty(path)
    home, prefix = (path, _DRAFT) if path.exists() else (path.parent, f".{path.name}.")
    home.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(PARTIAL, prefix, home) as scratch:
        (draft := Path(scratch, "draft")).mkdir()
        try:
            yield draft
            for written in (draft, *draft.rglob("*")):
                if written.suffix == ".safetensors":  # safetensors ignores the umask and shuts colleagues out
                    written.chmod(draft.stat().st_mode & 0o666)
                _sync(written)
        except Exception as error:  # a full disk, for one, which tokenizers reports as a bare Exception
            if isinstance(error, OSError | SafetensorError) or type(error) is Exception:
                raise OSError(f"cannot write {path}: {getattr(error, 'strerror', None) or error}") from error
            raise
        _require_empty(path)
        if home == path:
            _move_contents(draft, path)
        else:
            draft.rename(path)
    for abandoned in path.glob(f"{_DRAFT}*{PARTIAL}"):  # by a process that was killed
        shutil.rmtree(abandoned, ignore_errors=True)
    _sync(home)


def _require_empty(path: Path) -> None:
    if not is_free(path):
        raise FileExistsError(f"{path} already exists; a checkpoint is never written over")


def _move_contents(draft: Path, path: Path) -> None:
    """The JSON file that says what the folder is goes last, so no reader takes a part for the whole."""
    entries = sorted(draft.iterdir(), key=lambda entry: (entry.suffix == ".json", entry.is_file()))
    try:
        for entry in entries:
            entry.rename(path / entry.name)
    except BaseException:
        for entry in reversed(entries):
            if not entry.exists():
                with suppress(OSError):
                    (path / entry.name).rename(entry)
        raise


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

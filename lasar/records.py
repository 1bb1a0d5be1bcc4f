"""JSON and JSON Lines files whose records have ids, such as questions and predictions."""

import gzip
import io
import json
import os
import re
import zlib
from collections import Counter
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

MAX_BYTES = 2**31  # of a file, once unzipped

Record = dict[str, Any]

_VALUE_START = re.compile(r"[^\s\ufeff]")  # `cat` leaves each file's byte order mark where it was


class Placed(NamedTuple):
    """A value, and the place that an error about it should name, such as "FILE, line 3"."""

    place: str
    value: Any


@contextmanager
def naming(place: str) -> Iterator[None]:
    """Put `place` in front of a `ValueError`'s message."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None


def read_unzipped(path: Path) -> bytes:
    """The content of a file that may be gzipped. Its name does not tell: browsers unzip a download and keep the .gz."""
    with path.open("rb") as file:
        _require_small(path, size := os.fstat(file.fileno()).st_size)
        _require_small(path, len(content := file.read(size or MAX_BYTES + 1)))  # a pipe has no size
    if not content.startswith(b"\x1f\x8b"):
        return content
    try:
        with gzip.open(io.BytesIO(content)) as unzipped:
            _require_small(path, unzipped.seek(MAX_BYTES + 1))  # which keeps nothing, so a bomb takes no memory
            unzipped.seek(0)
            return unzipped.read()
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path} is a damaged gzip file: {error}") from None


def parse_json(content: bytes, source: str | Path) -> Any:
    """For the files that LASAR wrote itself."""
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{source} is not valid JSON: {error}") from None


def read_values(path: Path) -> Iterator[Placed]:
    return parse_values(read_unzipped(path), path)


def parse_values(content: bytes, path: Path) -> Iterator[Placed]:
    """A JSON file's one value, or each of JSON Lines. A repeated key, of which `json` keeps the last, is an error."""
    decoder, line, start, end = json.JSONDecoder(object_pairs_hook=_without_repeats), 1, 0, 0
    try:
        text = content.decode(json.detect_encoding(content))
        del content  # which may be large
        while found := _VALUE_START.search(text, end):
            line, start = line + text.count("\n", start, found.start()), found.start()
            is_first = not end
            value, end = decoder.raw_decode(text, start)
            is_document = is_first and text.find("\n", start, end) >= 0  # whose first line would tell nothing
            yield Placed(str(path) if is_document else f"{path}, line {line}", value)
    except UnicodeError as error:
        raise ValueError(f"{path} is not JSON text in UTF-8, UTF-16 or UTF-32: {error}") from None
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON or JSON Lines: {error}") from None
    except ValueError as error:
        raise ValueError(f"{path}, in the value that begins on line {line}: {error}") from None
    if not end:
        raise ValueError(f"{path} is empty")


def read_document(path: Path) -> Any:
    """The value of a JSON file."""
    values = read_values(path)
    document = next(values)
    if extra := next(values, None):
        raise ValueError(f"{extra.place}: the file must hold one JSON value, and a second begins here")
    return document.value


def records_in(values: Iterable[Placed]) -> Iterator[Placed]:
    """Each object, whether it stands alone, as in JSON Lines, or in an array."""
    for place, value in values:
        if isinstance(value, list):
            yield from (Placed(f"{place}, item {number}", item) for number, item in enumerate(value, start=1))
        else:
            yield Placed(place, value)


def by_id(records: Iterable[Placed], key: str = "id", known: Container[str] | None = None) -> dict[str, Placed]:
    """Records by their ids as strings, so that 7, "7" and the 7.0 of a data frame are one id.

    An id that is absent, repeated or not among `known` is an error that names it.
    """
    found: dict[str, Placed] = {}
    for record in records:
        place, fields = record
        if not isinstance(fields, dict):
            raise ValueError(f"{place} is not a JSON object")
        if key not in fields:
            raise ValueError(f"{place} has no {key!r}")
        if isinstance(name := fields[key], float) and name.is_integer():
            name = int(name)
        if type(name) not in (int, str):
            raise ValueError(f"{place}: {key!r} must be an integer or a string, got {name!r:.60}")
        if (name := str(name)) in found:
            raise ValueError(f"{place}: duplicate {key} {name}, first seen at {found[name].place}")
        if known is not None and name not in known:
            raise ValueError(f"{place}: unknown {key} {name}")
        found[name] = record
    return found


def is_null(value: Any) -> bool:
    """NaN is a data frame's null."""
    return value is None or value != value


def _require_small(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(f"{path} holds more than the limit of {MAX_BYTES / 2**30:g} GiB")


def _without_repeats(pairs: list[tuple[str, Any]]) -> Record:
    if len(record := dict(pairs)) < len(pairs):
        raise ValueError(f"duplicate id or key {Counter(key for key, _ in pairs).most_common(1)[0][0]}")
    return record

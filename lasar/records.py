"""JSON and JSON Lines files whose records have ids, such as questions and predictions."""

import gzip
import json
import zlib
from collections import Counter
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

Record = dict[str, Any]


def read_unzipped(path: Path) -> bytes:
    """The content of a file that may be gzipped. Its name does not tell: browsers unzip a download and keep the .gz."""
    content = path.read_bytes()
    try:
        return gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path} is a damaged gzip file: {error}") from None


def read_document(path: Path) -> Any:
    """The value of a JSON file, gzipped or not. A repeated key, of which `json` would keep the last, is an error."""
    content = read_unzipped(path)
    try:
        return json.loads(content, object_pairs_hook=_without_repeats)
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> Record:
    if len(record := dict(pairs)) < len(pairs):
        raise ValueError(f"duplicate id or key {Counter(key for key, _ in pairs).most_common(1)[0][0]}")
    return record


def read_json_lines(path: Path) -> dict[str, Record]:
    """The file's objects in order, each under the place that an error should name: "FILE, line N"."""
    content = read_unzipped(path)
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeError as error:
        raise ValueError(f"{path} is not JSON Lines in a Unicode encoding: {error}") from None
    records = {}
    # Not `splitlines`, which also breaks at characters that a JSON string may hold.
    for number, line in enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), start=1):
        if not line.strip():
            continue
        place = f"{path}, line {number}"
        try:
            records[place] = json.loads(line)
        except json.JSONDecodeError as error:
            raise ValueError(f"{place} is not one whole JSON object: {error.msg} at column {error.colno}") from None
        if not isinstance(records[place], dict):
            raise ValueError(f"{place} is not a JSON object")
    return records


def places_by_id(records: Mapping[str, Record], key: str = "id", known: Container[str] | None = None) -> dict[str, str]:
    """Each record's place, by its id as a string, so that 7 and "7" are one id.

    An id that is absent, repeated or not among `known` is an error that names it.
    """
    places: dict[str, str] = {}
    for place, record in records.items():
        if type(record.get(key)) not in (int, str):
            raise ValueError(f"{place}: {key!r} must be an integer or a string, got {record.get(key)!r}")
        name = str(record[key])
        if name in places:
            raise ValueError(f"{place}: duplicate {key} {name}, first seen at {places[name]}")
        if known is not None and name not in known:
            raise ValueError(f"{place}: unknown {key} {name}")
        places[name] = place
    return places

"""JSON Lines files whose records have ids, such as questions and predictions."""

import json
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

Record = dict[str, Any]


def read_json_lines(path: Path) -> dict[str, Record]:
    """The file's objects in order, each under the place that an error should name: "FILE, line N"."""
    content = path.read_bytes()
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

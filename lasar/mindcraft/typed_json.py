"""Dataclasses to JSON and back, with every value checked against its type."""

import json
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from lasar.records import parse_json

_adapter = cache(TypeAdapter)


def to_json(kind: Any, value: Any) -> bytes:
    """NumPy's scalars become plain numbers."""
    plain = _adapter(kind).dump_python(value, warnings=False)
    return json.dumps(plain, separators=(",", ":"), default=_plain).encode()


def from_json(kind: Any, text: bytes, source: str | Path) -> Any:
    """Reads `text` as the type `kind`. An error names `source`, and the first value that is wrong."""
    return checked(kind, parse_json(text, source), source)


def checked(kind: Any, value: Any, source: str | Path) -> Any:
    """`from_json` for a value that is already parsed."""
    try:
        return _adapter(kind).validate_python(value)
    except ValidationError as error:
        first = error.errors()[0]
        path = ".".join(map(str, first["loc"]))
        raise ValueError(": ".join(filter(None, (str(source), path, first["msg"])))) from None


def _plain(value: Any) -> Any:
    return sorted(value) if isinstance(value, frozenset) else value.tolist()

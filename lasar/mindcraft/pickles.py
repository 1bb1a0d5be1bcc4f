"""Reads the pickled members of an `.npz` without running them: no name in a pickle is ever imported or called."""

import pickle
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy


class Inert(dict):
    """Stands in for whatever a pickle builds or calls, and only notes what it is given."""

    name = ""
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __repr__(self) -> str:
        return f"<{self.name}, which was not run>"

    def extend(self, items: Any) -> None:
        """A subclass of list gets its items this way."""


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[Inert]:
        return type("Inert", (Inert,), {"name": f"{module}.{name}"})


def read_member(file: IO[bytes]) -> Any:
    """An `.npy` file's array. One of objects comes back as a list, or as its only item if it has no dimension."""
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    if read_header(file)[2].hasobject:
        try:
            return plain(_Unpickler(file).load())
        except Exception as error:  # A malformed pickle can raise nearly anything.
            raise ValueError(f"its pickle cannot be read: {error!r}") from None
    file.seek(0)
    return npy.read_array(file, allow_pickle=False)


def plain(value: Any) -> Any:
    """NumPy's arrays and scalars as Python's, and an instance as the dict of its attributes. It goes one level deep."""
    if isinstance(value, np.ndarray):
        return value.tolist()
    if not isinstance(value, Inert):
        return value
    match value.name.replace("._core.", ".core."), value.arguments, value.state:
        case "numpy.core.multiarray.scalar", (Inert() as dtype, bytes() as data), _:
            return _items(dtype, data)[0]
        case "numpy.core.multiarray._reconstruct", _, (_, shape, Inert() as dtype, _, (bytes() | list()) as data):
            items = _items(dtype, data) if isinstance(data, bytes) else data
            return items if shape else items[0]
        case _, _, dict() as attributes:
            return attributes
    return value


def _items(dtype: Inert, data: bytes) -> list[Any]:
    """`frombuffer` refuses a dtype that holds pointers."""
    match dtype.arguments, dtype.state:
        case (str() as code, *_), (_, str() as order, *_):
            return np.frombuffer(data, order + code).tolist() if data else [""] * (code == "U0")
    raise ValueError(f"{dtype!r} is not a dtype")

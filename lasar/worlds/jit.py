"""Numba's compiler, with its cache wherever it can have one."""

from collections.abc import Callable
from typing import Any, TypeVar

from numba import njit

Function = TypeVar("Function", bound=Callable[..., Any])


def jit(**options: Any) -> Callable[[Function], Function]:
    def compiled(function: Function) -> Any:
        try:
            return njit(cache=True, **options)(function)
        except RuntimeError:  # Neither the package nor the home folder can be written to, as in many containers.
            return njit(**options)(function)

    return compiled

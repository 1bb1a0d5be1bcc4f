"""LASAR: an embodied agent that follows instructions and answers questions about where it has been."""

from typing import TYPE_CHECKING, Any

from lasar.embodiment import Action, Embodiment

if TYPE_CHECKING:
    from lasar.agent import Agent

__version__ = "0.3.0"
__all__ = ["Action", "Agent", "Embodiment"]


def __getattr__(name: str) -> Any:
    # Imported on first use: torch and Transformers take seconds to load, and the base install lacks the latter.
    if name != "Agent":
        raise AttributeError(f"module 'lasar' has no attribute {name!r}")
    try:
        from lasar.agent import Agent
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"lasar.Agent needs {error.name}: pip install 'lasar-kernels[agent]'") from error
    return Agent

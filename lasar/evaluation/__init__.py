"""Closed-loop rollouts, their metrics, baselines and report. Names load on first use: scoring needs no torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lasar.evaluation.baselines import BlindPriors
    from lasar.evaluation.comparison import compare
    from lasar.evaluation.metrics import Scores, is_success, ndtw, score
    from lasar.evaluation.outcomes import Answer, Rollout
    from lasar.evaluation.policies import Navigator
    from lasar.evaluation.report import write_report
    from lasar.evaluation.rollouts import roll_out

__all__ = [
    "Answer",
    "BlindPriors",
    "Navigator",
    "Rollout",
    "Scores",
    "compare",
    "is_success",
    "ndtw",
    "roll_out",
    "score",
    "write_report",
]

_HOMES = {
    "baselines": ("BlindPriors",),
    "comparison": ("compare",),
    "metrics": ("Scores", "is_success", "ndtw", "score"),
    "outcomes": ("Answer", "Rollout"),
    "policies": ("Navigator",),
    "report": ("write_report",),
    "rollouts": ("roll_out",),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

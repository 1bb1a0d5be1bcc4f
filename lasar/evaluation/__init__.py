"""Closed-loop rollouts, their metrics, baselines and report."""

from lasar.evaluation.baselines import BlindPriors, compare
from lasar.evaluation.metrics import Scores, is_success, ndtw, score
from lasar.evaluation.policies import Navigator
from lasar.evaluation.report import write_report
from lasar.evaluation.rollouts import Answer, Rollout, roll_out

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

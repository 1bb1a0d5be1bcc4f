"""An agent beside its baselines, all in this process. `job.py` does the same over several, and resumes."""

from collections.abc import Iterable, Sequence

from lasar.evaluation.baselines import (
    AGENT,
    NO_IMAGES,
    SAME_QUESTIONS,
    BlindPriors,
    follow,
    require_blind,
    tabulate,
    walking_rules,
)
from lasar.evaluation.metrics import Scores
from lasar.evaluation.outcomes import Rollout
from lasar.evaluation.protocol import QUESTIONS
from lasar.evaluation.rollouts import retrace, roll_out
from lasar.mindcraft import Task
from lasar.mindcraft.tasks import MAX_STEPS
from lasar.model import Stream
from lasar.worlds import Simulator


def compare(
    rollouts: Sequence[Rollout],
    tasks: Sequence[tuple[Simulator, Task]],
    priors: BlindPriors,
    *,
    blind: Stream | None = None,
    questions: int = QUESTIONS,
    max_steps: int = MAX_STEPS,
) -> Scores:
    """The contents of `metrics.json`: the scores of the agent, the blind baselines and the expert on the same tasks.

    The answering baselines are scored on the very questions that the agent was asked. `blind` is an agent that was
    trained without images. `questions` and `max_steps` are what `roll_out` was given.
    """
    if sorted(rollout.episode.task.id for rollout in rollouts) != sorted(task.id for _, task in tasks):
        raise ValueError("The rollouts must be of the given tasks, one each.")
    if not priors:
        raise ValueError("The priors hold no training episodes, so every baseline would score nothing.")
    contenders: dict[str, Iterable[Rollout]] = {AGENT: rollouts}
    for name, rule in walking_rules(priors).items():
        contenders[name] = [follow(rule, simulator, task, max_steps) for simulator, task in tasks]
    if blind is not None:
        require_blind(blind.model.config, tasks[0][0].embodiment)
        has_options = any(asked.options for rollout in rollouts for asked in rollout.answers)
        contenders[NO_IMAGES] = roll_out(
            blind, tasks, questions=questions, multiple_choice=has_options, max_steps=max_steps, keep_frames=False
        )
        contenders[SAME_QUESTIONS] = retrace(blind, rollouts)
    return tabulate(contenders, priors)

"""Blind baselines, fitted to the training set, and the expert as the ceiling."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from random import Random

from lasar.embodiment import Action
from lasar.evaluation.metrics import Scores, score
from lasar.evaluation.outcomes import Answer, Rollout, measure
from lasar.evaluation.reader import InstructionReader
from lasar.mindcraft import Episode, Task, Walk
from lasar.worlds import Simulator


class BlindPriors:
    """What training episodes tell without a single image."""

    def __init__(self, episodes: Iterable[Episode] = ()) -> None:
        self._episodes = 0
        self._actions: Counter[Action] = Counter()
        self._by_key: dict[str, Counter[str]] = defaultdict(Counter)
        self._by_template: dict[str, Counter[str]] = defaultdict(Counter)
        self._name_their_answer: set[str] = set()
        self._reader = InstructionReader()
        for episode in episodes:
            self.add(episode)

    def __len__(self) -> int:
        return self._episodes

    def add(self, episode: Episode) -> None:
        """Counts an episode's actions and answers, and keeps nothing else of it."""
        self._episodes += 1
        self._actions.update(action for action in episode.actions if action != Action.STOP)
        self._reader.add(episode.task.instruction, episode.queries)
        for query in episode.queries:
            self._by_key[query.key][query.answer] += 1
            self._by_template[query.template][query.answer] += 1
            if query.answer in query.arguments:
                self._name_their_answer.add(query.template)

    def random_action(self, walk: Walk) -> Action:
        """Moves as often as training does in each way, and stops after as many steps."""
        if len(walk.actions) * self._episodes >= self._actions.total():
            return Action.STOP
        random = Random(f"{walk.task.id} {len(walk.actions)}")
        return random.choices(list(self._actions), list(self._actions.values()))[0]

    def forward_action(self, walk: Walk) -> Action:
        """Walks as far as a training route does on average, and stops."""
        return Action.STOP if len(walk.actions) * self._episodes >= self._actions[Action.FORWARD] else Action.FORWARD

    def common_answer(self, asked: Answer) -> str:
        """The most common training answer to the question in any wording, or else to its template."""
        query = asked.query
        exact, similar = self._by_key[query.key], self._by_template[query.template]
        if asked.options:
            candidates = list(asked.options)
        elif query.template in self._name_their_answer:
            candidates = list(query.arguments)
        else:
            candidates = [answer for answer in similar if answer not in query.arguments]
        return max(candidates, key=lambda answer: (exact[answer], similar[answer]), default="")

    def instruction_answer(self, asked: Answer, instruction: str) -> str:
        """What the instruction and the step's number suggest, or else the most common answer."""
        return self._reader.guess(instruction, asked.query, asked.options) or self.common_answer(asked)


def compare(rollouts: Sequence[Rollout], tasks: Sequence[tuple[Simulator, Task]], priors: BlindPriors) -> Scores:
    """The contents of `metrics.json`: the scores of the agent, the blind baselines and the expert on the same tasks.

    The answering baselines are scored on the very questions that the agent was asked.
    """
    if sorted(rollout.episode.task.id for rollout in rollouts) != sorted(task.id for _, task in tasks):
        raise ValueError("The rollouts must be of the given tasks, one each.")
    if not priors:
        raise ValueError("The priors hold no training episodes, so every baseline would score nothing.")
    return {
        "agent": score(rollouts),
        "baselines": {
            "random": _score_rule(priors.random_action, tasks),
            "forward": _score_rule(priors.forward_action, tasks),
            "common_answer": _score_guesses(lambda asked, _: priors.common_answer(asked), rollouts),
            "instruction_only": _score_guesses(priors.instruction_answer, rollouts),
        },
        "expert": _score_rule(lambda walk: walk.advice, tasks),
    }


def _score_guesses(guess: Callable[[Answer, str], str], rollouts: Sequence[Rollout]) -> Scores:
    def retake(rollout: Rollout) -> Rollout:
        instruction = rollout.episode.task.instruction
        return replace(rollout, answers=[replace(asked, text=guess(asked, instruction)) for asked in rollout.answers])

    return score(map(retake, rollouts), navigation=False)


def _score_rule(choose: Callable[[Walk], Action], tasks: Sequence[tuple[Simulator, Task]]) -> Scores:
    def follow(simulator: Simulator, task: Task) -> Rollout:
        walk = Walk(simulator, task, questions=0)
        while not walk.done:
            walk.act(choose(walk))
        return Rollout(*measure(walk))

    return score(follow(simulator, task) for simulator, task in tasks)

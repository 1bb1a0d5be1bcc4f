"""Blind baselines, fitted to the training set, and the expert as the ceiling."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from random import Random
from typing import TYPE_CHECKING

from lasar.embodiment import Action, Embodiment
from lasar.evaluation.metrics import Scores, score
from lasar.evaluation.outcomes import Answer, Rollout, measure
from lasar.evaluation.protocol import require_same_body
from lasar.evaluation.reader import InstructionReader
from lasar.mindcraft import Episode, Task, Walk
from lasar.mindcraft.queries import TEMPLATES
from lasar.model import ModelConfig
from lasar.worlds import Simulator
from lasar.worlds.interface import NoPath

if TYPE_CHECKING:
    from lasar.mindcraft.store import Record

AGENT, EXPERT, NO_IMAGES, SAME_QUESTIONS = "agent", "expert", "no_images", "no_images_same_questions"
BASELINES = "random", "forward", "common_answer", "instruction_only", NO_IMAGES, SAME_QUESTIONS

Rule = Callable[[Walk], Action]


class BlindPriors:
    """What training episodes tell without a single image."""

    def __init__(self, episodes: Iterable["Episode | Record"] = ()) -> None:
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

    @property
    def knows_answers(self) -> bool:
        """Whether training had questions of the kinds that rollouts ask. If not, every guess would be wrong."""
        return any(self._by_template.get(template) for template in TEMPLATES)

    def add(self, episode: "Episode | Record") -> None:
        """Counts an episode's actions and answers, and keeps nothing else of it."""
        self._episodes += 1
        self._actions.update(action for action in episode.actions if action != Action.STOP)
        self._reader.add(episode.instruction, episode.queries)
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


def tabulate(contenders: Mapping[str, Iterable[Rollout]], priors: BlindPriors | None) -> Scores:
    """Scores each contender's rollouts in turn, and the priors' guesses at the agent's questions."""
    rollouts = list(contenders[AGENT])
    others = {
        name: score(theirs, navigation=name != SAME_QUESTIONS) for name, theirs in contenders.items() if name != AGENT
    }
    if priors and priors.knows_answers and any(rollout.answers for rollout in rollouts):
        others["common_answer"] = _score_guesses(lambda asked, _: priors.common_answer(asked), rollouts)
        others["instruction_only"] = _score_guesses(priors.instruction_answer, rollouts)
    baselines = {name: others[name] for name in BASELINES if name in others}
    return {AGENT: score(rollouts), "baselines": baselines, EXPERT: others[EXPERT]}


def require_blind(config: ModelConfig, body: Embodiment) -> None:
    if not config.blind:
        raise ValueError("The blind baseline must be a model that was trained without images, and this one sees them.")
    require_same_body(body, config.embodiment, "the blind baseline's")


def walking_rules(priors: BlindPriors | None) -> dict[str, Rule]:
    """The contenders that need no model."""
    blind = {"random": priors.random_action, "forward": priors.forward_action} if priors else {}
    return {**blind, EXPERT: _advised}


def follow(rule: Rule, simulator: Simulator, task: Task, max_steps: int) -> Rollout:
    """A rule's walk, for which nothing is rendered. An expert that finds no way stays at the start."""
    try:
        walk = Walk(simulator, task, questions=0, max_steps=max_steps, expert=rule is _advised, keep_frames=False)
        while not walk.done:
            walk.act(rule(walk))
    except NoPath:
        return follow(lambda _: Action.STOP, simulator, task, max_steps)
    return Rollout(*measure(walk))


def _advised(walk: Walk) -> Action:
    return walk.advice


def _score_guesses(guess: Callable[[Answer, str], str], rollouts: Sequence[Rollout]) -> Scores:
    def retake(rollout: Rollout) -> Rollout:
        guesses = [replace(asked, text=guess(asked, rollout.episode.instruction)) for asked in rollout.answers]
        return Rollout(rollout.episode, rollout.distances, guesses)

    return score(map(retake, rollouts), navigation=False)

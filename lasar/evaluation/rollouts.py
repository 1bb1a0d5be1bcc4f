"""Closed-loop rollouts, with questions asked along the agent's own path."""

from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import replace
from functools import partial
from random import Random

import numpy as np

from lasar.embodiment import Action
from lasar.evaluation.outcomes import Answer, Rollout, measure
from lasar.evaluation.policies import Navigator, OneAgent, StreamBatch
from lasar.evaluation.protocol import QUESTIONS, require_same_body
from lasar.mindcraft import Query, Task, Walk
from lasar.mindcraft.queries import RETROSPECTIVE
from lasar.mindcraft.tasks import MAX_STEPS
from lasar.model.stream import Asked, Stream
from lasar.worlds import Simulator

# One episode in one row of a batch. It yields a frame and the action before it, and is sent the next action and m_t.
Script = Generator[tuple[np.ndarray, Action | None], tuple[Action, np.ndarray | None], Rollout]


def roll_out(
    agent: Navigator | Stream,
    tasks: Iterable[tuple[Simulator, Task]],
    *,
    questions: int = QUESTIONS,
    multiple_choice: bool = False,
    max_steps: int = MAX_STEPS,
    without_recall: bool = False,
    keep_frames: bool = True,
) -> Iterator[Rollout]:
    """Drives an agent, or all the rows of a stream, through tasks, and yields each rollout as it ends.

    Each query is asked three times: in two of training's wordings, and in one held out of training. `without_recall`
    asks a stream the retrospective ones once more, with no past frames to look back at.
    """
    if without_recall and not isinstance(agent, Stream):
        raise ValueError("Only a lasar.model.Stream can be asked without its recall of past frames.")
    batch = StreamBatch(agent) if isinstance(agent, Stream) else OneAgent(agent)

    def script(simulator: Simulator, task: Task, row: int) -> Script:
        require_same_body(batch.embodiment, simulator.embodiment, "the simulator's")
        batch.reset(row, task.instruction)
        walk = Walk(simulator, task, questions=questions, max_steps=max_steps, expert=False, keep_frames=keep_frames)
        asked: list[tuple[Answer, bool]] = []  # still without their text, and whether they may recall
        maps = []
        while not walk.done:
            action, cognitive_map = yield walk.view.rgb, walk.actions[-1] if walk.actions else None
            if cognitive_map is not None:
                maps.append(cognitive_map)
            due = [blank for query in walk.act(action) for blank in _wordings(query, multiple_choice)]
            batch.ask_later(row, _questions(due))
            asked += [(blank, True) for blank in due]
            if without_recall and isinstance(agent, Stream):
                again = [blank for blank in due if blank.query.type in RETROSPECTIVE and not blank.is_held_out]
                agent.ask_later(row, _questions(again), recall=False)
                asked += [(blank, False) for blank in again]
        answers: dict[bool, list[Answer]] = {True: [], False: []}
        for (blank, recalls), text in zip(asked, batch.answers(row), strict=True):
            answers[recalls].append(replace(blank, text=text))
        return Rollout(*measure(walk), answers[True], maps, answers[False])

    return _play(batch, (partial(script, simulator, task) for simulator, task in tasks))


def retrace(blind: Stream, rollouts: Iterable[Rollout]) -> Iterator[Rollout]:
    """Leads an agent that sees no images along another's actions, and asks it the same questions at the same steps."""
    batch = StreamBatch(blind)
    nothing = np.zeros((batch.embodiment.image_height, batch.embodiment.image_width, 3), np.uint8)

    def script(rollout: Rollout, row: int) -> Script:
        batch.reset(row, rollout.episode.instruction)
        last_asked = max((asked.query.step for asked in rollout.answers), default=0)
        for step, previous in enumerate([None, *rollout.episode.actions[:last_asked]]):
            yield nothing, previous
            batch.ask_later(row, _questions(asked for asked in rollout.answers if asked.query.step == step))
        in_order = sorted(rollout.answers, key=lambda asked: asked.query.step)
        answers = [replace(asked, text=text) for asked, text in zip(in_order, batch.answers(row), strict=True)]
        return Rollout(rollout.episode, rollout.distances, answers)

    return _play(batch, (partial(script, rollout) for rollout in rollouts))


def _play(batch: OneAgent | StreamBatch, waiting: Iterator[Callable[[int], Script]]) -> Iterator[Rollout]:
    """Steps all rows together, and gives each the next script as soon as its own ends."""
    frames = np.zeros((batch.size, batch.embodiment.image_height, batch.embodiment.image_width, 3), np.uint8)
    previous: list[Action | None] = [None] * batch.size
    running: dict[int, Script] = {}

    def start(row: int) -> None:
        if upcoming := next(waiting, None):
            running[row] = upcoming(row)
            frames[row], previous[row] = next(running[row])

    for row in range(batch.size):
        start(row)
    while running:
        actions, maps = batch.step(frames.copy(), previous), batch.cognitive_maps()  # an agent may keep its frames
        for row, script in list(running.items()):
            try:
                frames[row], previous[row] = script.send((actions[row], None if maps is None else maps[row]))
            except StopIteration as end:
                del running[row]
                yield end.value
                start(row)


def _questions(answers: Iterable[Answer]) -> list[Asked]:
    return [(answer.question, answer.options) for answer in answers]


def _wordings(query: Query, multiple_choice: bool) -> list[Answer]:
    """The three ways in which `query` is asked, with nothing said yet."""
    random = Random(f"{query.fact} {query.step}")
    other = random.choice([phrasing for phrasing in query.phrasings if phrasing != query.question])
    wordings = [(query.question, False), (other, False), (random.choice(query.held_out_phrasings), True)]
    options = query.options if multiple_choice else None
    return [Answer(query, question, options, is_held_out, "") for question, is_held_out in wordings]

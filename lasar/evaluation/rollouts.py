"""Closed-loop rollouts, with questions asked along the agent's own path."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict
from random import Random

import numpy as np

from lasar.embodiment import Action, Embodiment
from lasar.evaluation.outcomes import Answer, Rollout, measure
from lasar.evaluation.policies import Navigator, OneAgent, StreamBatch
from lasar.mindcraft import Query, Task, Walk
from lasar.mindcraft.tasks import MAX_STEPS
from lasar.model import Stream
from lasar.worlds import Simulator

QUESTIONS = 6


def roll_out(
    agent: Navigator | Stream,
    tasks: Iterable[tuple[Simulator, Task]],
    *,
    questions: int = QUESTIONS,
    multiple_choice: bool = False,
    max_steps: int = MAX_STEPS,
) -> Iterator[Rollout]:
    """Drives an agent, or all the rows of a stream, through tasks, and yields each rollout as it ends.

    Each query is asked three times: in two of training's wordings, and in one held out of training.
    """
    batch = StreamBatch(agent) if isinstance(agent, Stream) else OneAgent(agent)
    body, waiting = batch.embodiment, iter(tasks)
    running: dict[int, tuple[Walk, list[Answer], list[np.ndarray]]] = {}

    def start(row: int) -> None:
        if upcoming := next(waiting, None):
            simulator, task = upcoming
            _require_same_body(body, simulator.embodiment)
            batch.reset(row, task.instruction)
            running[row] = Walk(simulator, task, questions=questions, max_steps=max_steps), [], []

    for row in range(batch.size):
        start(row)
    while running:
        frames = np.zeros((batch.size, body.image_height, body.image_width, 3), np.uint8)
        previous: list[Action | None] = [None] * batch.size
        for row, (walk, _, _) in running.items():
            frames[row], previous[row] = walk.view.rgb, walk.actions[-1] if walk.actions else None
        actions, latest_maps = batch.step(frames, previous), batch.cognitive_maps()
        for row, (walk, answers, maps) in list(running.items()):
            if latest_maps is not None:
                maps.append(latest_maps[row])
            for query in walk.act(actions[row]):
                options = query.options if multiple_choice else None
                for question, is_held_out in _wordings(query):
                    answers.append(Answer(query, question, options, is_held_out, batch.ask(row, question, options)))
            if walk.done:
                del running[row]
                yield Rollout(*measure(walk), answers, maps)
                start(row)


def _wordings(query: Query) -> list[tuple[str, bool]]:
    random = Random(f"{query.fact} {query.step}")
    other = random.choice([phrasing for phrasing in query.phrasings if phrasing != query.question])
    return [(query.question, False), (other, False), (random.choice(query.held_out_phrasings), True)]


def _require_same_body(agent: Embodiment, simulator: Embodiment) -> None:
    ours, theirs = asdict(agent), asdict(simulator)
    if differences := [f"{name} is {ours[name]}, not {theirs[name]}" for name in ours if ours[name] != theirs[name]]:
        raise ValueError(f"The agent's embodiment is not the simulator's: its {'; its '.join(differences)}.")

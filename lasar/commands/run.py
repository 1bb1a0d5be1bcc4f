"""`lasar run`."""

import json
import sys
import warnings
from argparse import Action, ArgumentParser, Namespace
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lasar.agent import Agent
    from lasar.media import Frame

SUMMARY = "show a video or a folder of images to an agent, and print its actions and answers"


class _Ask(Action):
    """Collects each `--ask` as [question, options], and gives `--options` to the latest."""

    def __call__(self, parser: ArgumentParser, options: Namespace, values: Any, flag: str | None = None) -> None:
        if self.dest == "questions":
            options.questions = [*options.questions, [values, None]]
        elif len(values) < 2:  # as from "kitchen,hall", which would be the answer whatever the agent saw
            parser.error(f"--options takes two or more, with spaces between them, and got only {values[0]!r}")
        elif options.questions and options.questions[-1][1] is None:
            options.questions[-1][1] = values
        else:
            parser.error("each --options must follow an --ask of its own")


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", type=Path, metavar="CHECKPOINT", help="a checkpoint folder")
    add("source", type=Path, metavar="VIDEO_OR_FOLDER", help="a video, a folder of images or one image")
    add("--instruction", metavar="TEXT", help="print the action that the agent would take at each frame")
    add("--ask", action=_Ask, dest="questions", default=[], metavar="QUESTION", help="at the last frame; may repeat")
    add("--options", action=_Ask, nargs="+", metavar="OPTION", help="two or more choices for the --ask before it")
    add("--fps", type=float, default=2.0, help="frames to take from each second of a video (default: 2)")
    add("--quantization", choices=("int8", "nf4"), help="of the reasoner (default: as it is stored)")
    add("--device", help="cpu, cuda or cuda:N (default: the GPU if there is one)")
    add("--json", action="store_true", help="print JSON Lines")


def run(options: Namespace) -> int:
    if options.instruction is None and not options.questions:
        raise ValueError("give an --instruction to follow, a question to --ask, or both")
    from lasar.media import read_frames
    from lasar.model.text import Text

    # Whatever can be refused is, before the slow imports and the model.
    text = Text.from_checkpoint(options.checkpoint)
    text.instruction(options.instruction)
    for question, choices in options.questions:
        text.question(question, choices)
    frames = read_frames(options.source, options.fps, with_last=bool(options.questions))
    first = next(frames)

    from lasar.agent import Agent, UnknownWordWarning
    from lasar.devices import choose_device

    agent = Agent.from_pretrained(options.checkpoint, choose_device(options.device), options.quantization)
    with warnings.catch_warnings(action="always", category=UnknownWordWarning):
        warnings.showwarning = lambda message, *_: print(f"lasar run: {message}", file=sys.stderr)
        _play(agent, chain([first], frames), options)
    return 0


def _play(agent: "Agent", frames: Iterable["Frame"], options: Namespace) -> None:
    def show(line: str, **record: Any) -> None:
        print(json.dumps(record) if options.json else line, flush=True)

    agent.reset(options.instruction)
    for step, (name, rgb) in enumerate(frames):
        if options.instruction is None:
            agent.observe(rgb)
        else:
            # Nobody recorded the moves. Its own choices stand in, since it never learned to act on a history of none.
            action = agent.step(rgb).name.lower()
            show(f"{step:5}  {name:>10}  {action}", step=step, frame=name, action=action)
    for question, choices in options.questions:
        answer = agent.ask(question, choices)
        show(f"Q: {question}\nA: {answer}", question=question, answer=answer)

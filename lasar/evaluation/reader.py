"""A blind baseline that reads the instruction, which names the route's rooms and landmarks in order."""

import re
from collections import Counter, defaultdict

from lasar.mindcraft import Query
from lasar.worlds.catalogue import COLOURS, FURNITURE, ROOMS

STEPS_ALIKE = 8  # questions this close in time are asked at much the same point of a route
_KINDS = [re.compile(rf"\b(?:{'|'.join(names)})\b") for names in (ROOMS, FURNITURE, COLOURS)]

Place = tuple[int, ...]


class InstructionReader:
    """Learns where in the instruction or the question an answer tends to stand, and reads off what stands there."""

    def __init__(self) -> None:
        self._hits: dict[tuple[object, ...], Counter[Place]] = defaultdict(Counter)

    def add(self, instruction: str, queries: list[Query]) -> None:
        mentions = _mentions(instruction)
        for query in queries:
            places = [place for place, name in _with_arguments(mentions, query).items() if name == query.answer]
            for cue in _cues(mentions, query):
                self._hits[cue].update(places)

    def guess(self, instruction: str, query: Query, options: tuple[str, ...] | None) -> str | None:
        """None if the text names nothing that was ever the answer to such a question."""
        mentions = _mentions(instruction)
        hits = [self._hits[cue] for cue in _cues(mentions, query)]
        guesses = [
            ([counts[place] for counts in hits], name)
            for place, name in _with_arguments(mentions, query).items()
            if hits[-1][place] and (not options or name in options)
        ]
        return max(guesses)[1] if guesses else None


def _mentions(instruction: str) -> dict[Place, str]:
    """Each name by its sentence, its kind, and how many of that kind follow it in the sentence."""
    return {
        (sentence, kind, following): name
        for sentence, text in enumerate(instruction.split("."))
        for kind, pattern in enumerate(_KINDS)
        for following, name in enumerate(reversed(pattern.findall(text)))
    }


def _with_arguments(mentions: dict[Place, str], query: Query) -> dict[Place, str]:
    return mentions | {(index,): name for index, name in enumerate(query.arguments)}


def _cues(mentions: dict[Place, str], query: Query) -> list[tuple[object, ...]]:
    """What is known without looking, from the most telling cue to the most general."""
    named_at = [next((place for place in mentions if mentions[place] == name), None) for name in query.arguments]
    return [(query.template, *named_at, query.step // STEPS_ALIKE), (query.template, *named_at), (query.template,)]

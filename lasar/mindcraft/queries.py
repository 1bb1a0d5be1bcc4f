"""MindCraft's queries: their types, and the templates that word them."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple


class QueryType(StrEnum):
    """Two retrospective, two introspective and two prospective types."""

    ATTRIBUTE_RECALL = "L1.1"
    TEMPORAL_RECALL = "L1.2"
    SELF_LOCALISATION = "L2.1"
    LOCAL_RELATION = "L2.2"
    ADJACENCY = "L3.1"
    FUTURE_LANDMARK = "L3.2"


RETROSPECTIVE = QueryType.ATTRIBUTE_RECALL, QueryType.TEMPORAL_RECALL


class Template(NamedTuple):
    """Wordings of one question. The held-out ones are for testing only, and use no word that training lacks."""

    type: QueryType
    phrasings: tuple[str, ...]
    held_out: tuple[str, ...]
    is_symmetric: bool = False  # the order of its two names does not change the answer


TEMPLATES = {
    "colour": Template(
        QueryType.ATTRIBUTE_RECALL,
        (
            "What colour was the {0}?",
            "What was the colour of the {0} that you saw?",
            "You saw the {0} earlier. What colour was it?",
            "Recall the colour of the {0}.",
        ),
        ("The {0} that you saw was what colour?", "Which colour was the {0} you saw earlier?"),
    ),
    "place": Template(  # for scans, which record no colours
        QueryType.ATTRIBUTE_RECALL,
        (
            "Which room was the {0} in?",
            "What was the room of the {0} that you saw?",
            "You saw the {0} earlier. What room was it in?",
            "Recall the room that the {0} was in.",
        ),
        ("The {0} that you saw was in what room?", "In which room was the {0} you saw earlier?"),
    ),
    "first": Template(
        QueryType.TEMPORAL_RECALL,
        (
            "Which did you see first, the {0} or the {1}?",
            "Did the {0} or the {1} come into view first?",
            "Of the {0} and the {1}, which did you see earlier?",
            "What came first, the {0} or the {1}?",
        ),
        ("Was it the {0} or the {1} that you saw first?", "Which came into view earlier, the {0} or the {1}?"),
        is_symmetric=True,
    ),
    "room": Template(
        QueryType.SELF_LOCALISATION,
        ("Which room are you in?", "Where are you now?", "What room is this?", "Name the room that you are in now."),
        ("In what room are you now?", "Name this room."),
    ),
    "side": Template(
        QueryType.LOCAL_RELATION,
        (
            "Is the {0} to the left or right of the {1}?",
            "From here, is the {0} left or right of the {1}?",
            "On which side is the {0}, relative to the {1}?",
            "Do you see the {0} on the left or the right of the {1}?",
        ),
        ("The {0} is on which side of the {1}?", "Is the {0} left or right, relative to the {1}?"),
    ),
    "nearer": Template(
        QueryType.LOCAL_RELATION,
        (
            "Which is nearer to you, the {0} or the {1}?",
            "Are you closer to the {0} or the {1}?",
            "Of the {0} and the {1}, which is closer?",
            "Is the {0} or the {1} nearer?",
        ),
        ("What is closer to you now, the {0} or the {1}?", "From here, are you nearer to the {0} or the {1}?"),
        is_symmetric=True,
    ),
    "beyond": Template(
        QueryType.ADJACENCY,
        (
            "Which room does the door ahead lead to from the {0}?",
            "What room do you see adjoining the {0}?",
            "If you leave the {0} by the door in view, where will you be?",
            "Name the room in view that adjoins the {0}.",
        ),
        ("Which room adjoins the {0} through the door ahead?", "Where does the door in view lead from the {0}?"),
    ),
    "between": Template(
        QueryType.ADJACENCY,
        (
            "Which room connects the {0} and the {1}?",
            "What room lies between the {0} and the {1}?",
            "To go from the {0} to the {1}, which room would you cross?",
            "Name the room that adjoins both the {0} and the {1}.",
        ),
        ("Which room is between the {0} and the {1}?", "What room connects the {0} to the {1}?"),
        is_symmetric=True,
    ),
    "landmark": Template(
        QueryType.FUTURE_LANDMARK,
        (
            "Which landmark will you find in the next room?",
            "After this room, what is the next landmark on your route?",
            "What landmark comes next, once you leave this room?",
            "Name the landmark in the next room of your route.",
        ),
        ("What landmark will you see after this room?", "In the next room on your route, which landmark is ahead?"),
    ),
}


@dataclass(frozen=True)
class Query:
    """A question about frames 0 to `step`. `key`, `template`, `region` and `answer` are ST-CRL's labels."""

    step: int
    template: str  # a key of TEMPLATES, or else the type of a free-form question
    arguments: tuple[str, ...]
    question: str  # one of `phrasings`
    answer: str
    options: tuple[str, ...]  # the answer among distractors, shuffled
    region: str  # where the agent stands; unique across scenes
    fact: str  # equal for the queries whose answers CMC compares

    def __post_init__(self) -> None:
        if self.template not in TEMPLATES and self.template not in tuple(QueryType):
            raise ValueError(f"{self.template!r} is neither a template nor a type of query")

    @classmethod
    def free_form(
        cls, step: int, kind: QueryType, question: str, answer: str, *, options: Sequence[str], region: str, fact: str
    ) -> "Query":
        """Somebody else's question. It has one wording, and is equivalent to those that are worded alike."""
        return cls(step, kind.value, (question.lower(),), question, answer, tuple(options), region, fact)

    @property
    def type(self) -> QueryType:
        return TEMPLATES[self.template].type if self.template in TEMPLATES else QueryType(self.template)

    @property
    def key(self) -> str:
        """Equal for equivalent queries, whatever their wording and answer."""
        is_symmetric = self.template in TEMPLATES and TEMPLATES[self.template].is_symmetric
        return "/".join((self.template, *(sorted(self.arguments) if is_symmetric else self.arguments)))

    @property
    def phrasings(self) -> list[str]:
        if self.template not in TEMPLATES:
            return [self.question]
        return [phrasing.format(*self.arguments) for phrasing in TEMPLATES[self.template].phrasings]

    @property
    def held_out_phrasings(self) -> list[str]:
        if self.template not in TEMPLATES:
            return []
        return [phrasing.format(*self.arguments) for phrasing in TEMPLATES[self.template].held_out]

"""The closed vocabulary of generated text."""

from lasar.mindcraft.instructions import FIRST_LEGS, LAST_LEGS, MIDDLE_LEGS, TURNS
from lasar.mindcraft.queries import TEMPLATES
from lasar.worlds.catalogue import COLOURS, FURNITURE, ROOMS


def vocabulary_texts() -> list[str]:
    """Texts that hold every word and mark of every generated instruction, question and answer."""
    turns = [wording.format(side=side) for _, wordings in TURNS for wording in wordings for side in ("left", "right")]
    legs = [leg.format(turn="", room="", next="", landmark="") for leg in FIRST_LEGS + MIDDLE_LEGS + LAST_LEGS]
    questions = [phrasing.format("", "") for template in TEMPLATES.values() for phrasing in template.phrasings]
    return [*(turn.capitalize() for turn in turns), *legs, *questions, *COLOURS, *FURNITURE, *ROOMS]

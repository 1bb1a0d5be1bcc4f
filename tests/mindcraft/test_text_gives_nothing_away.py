"""A guesser that sees only a question's text, and its options, does no better than chance."""

import math
from collections import Counter

import pytest

from lasar.embodiment import Embodiment
from lasar.mindcraft import generate_episodes
from lasar.mindcraft.queries import TEMPLATES

BODY = Embodiment(image_height=32, image_width=32)
FOLDS = 5


@pytest.fixture(scope="module")
def houses():
    return [episode.queries for episode in generate_episodes("train", range(400), BODY, questions=24)]


def cues(query, candidate):
    """The candidate alone, with the whole question, by its place in the question, and with each name there."""
    place = query.arguments.index(candidate) if candidate in query.arguments else None
    names = [(index, name, candidate) for index, name in enumerate(query.arguments)]
    return [candidate, (query.key, candidate), place, *names]


def guessing(houses, template, offers_options):
    """The accuracy in houses that the guesser did not learn from, chance, and how many houses asked."""
    asked = [(house, query) for house, queries in enumerate(houses) for query in queries if query.template == template]
    answers = sorted({query.answer for _, query in asked})

    def candidates(query):
        is_binary = template in ("first", "side", "nearer")
        return query.options if offers_options or is_binary else [a for a in answers if a not in query.arguments]

    chance, right = sum(1 / len(candidates(query)) for _, query in asked) / len(asked), 0
    for fold in range(FOLDS):
        hits, tries = Counter(), Counter()
        for query in (query for house, query in asked if house % FOLDS != fold):
            hits.update(cues(query, query.answer))
            tries.update(cue for candidate in candidates(query) for cue in cues(query, candidate))
        for query in (query for house, query in asked if house % FOLDS == fold):
            odds = {
                c: sum((hits[k] + 10 * chance) / (tries[k] + 10) for k in cues(query, c)) for c in candidates(query)
            }
            right += max(odds, key=odds.get) == query.answer
    return right / len(asked), chance, len({house for house, _ in asked})


@pytest.mark.parametrize("offers_options", [False, True])
@pytest.mark.parametrize("template", [name for name in TEMPLATES if name != "place"])  # which is for scans
def test_guessing_from_the_text_is_no_better_than_chance(houses, template, offers_options):
    accuracy, chance, samples = guessing(houses, template, offers_options)
    assert samples > 150
    assert accuracy < chance + 2.5 * math.sqrt(chance * (1 - chance) / samples)


def test_the_order_of_names_changes_the_key_only_where_it_changes_the_answer(houses):
    keys = {(query.template, query.arguments): query.key for queries in houses for query in queries}
    for template in ("first", "nearer", "between", "side"):
        both_ways = [names for name, names in keys if name == template and (name, names[::-1]) in keys]
        assert {keys[template, names] == keys[template, names[::-1]] for names in both_ways} == {template != "side"}

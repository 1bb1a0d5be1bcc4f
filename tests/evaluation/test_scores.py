"""Metrics, on rollouts whose scores can be worked out on paper."""

import itertools
import math
from dataclasses import replace
from random import Random

import numpy as np
import pytest

from lasar.embodiment import Action
from lasar.evaluation import Answer, BlindPriors, Rollout, ndtw, score
from lasar.mindcraft import Episode, Query, Task
from lasar.worlds import Pose, Scene

GOAL = 8.0


def answer(text, *, fact="a", question="one", is_held_out=False, truth="red", template="colour", about=("sofa",)):
    return Answer(Query(0, template, about, question, truth, (), "room", fact), question, None, is_held_out, text)


def corridor(xs, answers=(), *, stops=True, name="task"):
    """A walk through `xs` along a corridor that leads from 0 to GOAL."""
    poses = [Pose((x, 0.0, 0.0), 0.0) for x in xs]
    task = Task(name, "", poses[0], (GOAL, 0, 0), ((0, 0, 0), (0, 0, 0), (4, 0, 0), (8, 0, 0)), (), ())
    actions = [Action.FORWARD] * (len(xs) - 1) + [Action.STOP] * stops
    episode = Episode(task, Scene("", (), ()), np.empty(0), actions, [], poses, [], [a.query for a in answers])
    return Rollout(episode, [abs(GOAL - x) for x in xs], list(answers))


@pytest.mark.parametrize(
    ("rollout", "expected"),
    [
        (corridor([0, 4, 4, 8]), {"ne": 0, "os": 1, "sr": 1, "spl": 1, "ndtw": 1, "sdtw": 1}),
        (corridor([0, 4, 10]), {"ne": 2, "sr": 1, "spl": 0.8, "ndtw": math.exp(-2 / 9), "sdtw": math.exp(-2 / 9)}),
        (corridor([0, 4, 6]), {"sr": 1, "spl": 1}),
        (corridor([0, 4, 8], stops=False), {"os": 1, "sr": 0, "spl": 0, "ndtw": 1, "sdtw": 0}),
        (corridor([0, 8, 12]), {"ne": 4, "os": 1, "sr": 0}),
        (corridor([0, 5]), {"ne": 3, "os": 0, "sr": 0}),
        (corridor([0]), {"ne": 8, "spl": 0, "ndtw": math.exp(-12 / 9)}),
    ],
)
def test_navigation(rollout, expected):
    scores = score([rollout])
    assert {name: scores[name] for name in expected} == pytest.approx(expected)
    assert "qa_acc" not in scores


def test_ndtw_takes_the_cheapest_of_all_warpings():
    path, reference = (list(map(tuple, np.random.default_rng(n).normal(size=(n, 3)))) for n in (5, 6))

    def cheapest(i, j):
        if min(i, j) < 0:
            return 0 if i == j else math.inf
        return math.dist(path[i], reference[j]) + min(cheapest(i - 1, j), cheapest(i, j - 1), cheapest(i - 1, j - 1))

    assert ndtw(path, reference) == pytest.approx(math.exp(-cheapest(4, 5) / 18))


def test_a_benchmarks_own_path_keeps_its_repeats_as_in_vln_ce():
    rollout = corridor([0, 4, 10])
    task = replace(rollout.episode.task, locations=rollout.episode.task.reference)
    scores = score([replace(rollout, episode=replace(rollout.episode, task=task))])
    assert scores["ndtw"] == pytest.approx(math.exp(-2 / 12))


@pytest.mark.parametrize("path", [[], [(0, 0)], [(0, math.nan, 0)]])
def test_ndtw_refuses_what_is_no_path(path):
    for paths in itertools.permutations((path, np.zeros((2, 3)))):
        with pytest.raises(ValueError, match="three finite numbers"):
            ndtw(*paths)


@pytest.mark.parametrize("text", ["red", " Red. ", "RED\n"])
def test_case_and_a_full_stop_do_not_matter(text):
    assert answer(text).is_correct


@pytest.mark.parametrize("text", ["", None, "re", "not red", "red or blue", "red red"])
def test_anything_else_is_wrong(text):
    assert not answer(text).is_correct


def test_question_metrics():
    right = [answer("red"), answer("red", question="two"), answer("blue", question="three", is_held_out=True)]
    mixed = [answer("red", fact="b"), answer("blue", fact="b", question="two")]
    wrong = [answer("blue", fact="c", template="room"), answer("blue", fact="c", question="two", template="room")]
    scores = score([corridor([0, 8], right), corridor([0, 8], mixed), corridor([0, 1], wrong)])
    expected = {"qa_acc": 3 / 6, "qa_acc_L1.1": 3 / 4, "qa_acc_L2.1": 0, "gca": 3 / 4, "cmc": 2 / 3, "sr_at_wa": 1 / 2}
    assert {name: scores[name] for name in expected} == pytest.approx(expected)
    assert scores["qa_acc_held_out"] == scores["cmc_held_out"] == 0


def test_consistency_spans_episodes_and_silence_is_not_agreement():
    assert score([corridor([0], [answer("blue")]), corridor([0], [answer("blue", question="two")])])["cmc"] == 1
    assert score([corridor([0], [answer(""), answer("", question="two")])])["cmc"] == 0


def test_consistency_is_that_of_every_pair():
    pick = Random(0).choice
    given = [
        answer(
            pick(["red", "Red.", "blue", ""]), fact=pick("ab"), question=pick("xyz"), is_held_out=pick([0, 0, 1]) > 0
        )
        for _ in range(90)
    ]
    scores = score(corridor([0], given[start::9]) for start in range(9))
    pairs = [(a, b) for a, b in itertools.combinations(given, 2) if a.query.fact == b.query.fact]
    for name, either in (("cmc", False), ("cmc_held_out", True)):
        counted = [(a, b) for a, b in pairs if a.question != b.question and (a.is_held_out or b.is_held_out) == either]
        assert scores[name] == pytest.approx(np.mean([a.said == b.said != "" for a, b in counted]))


def test_intervals_match_the_binomial_whatever_the_order():
    rollouts = [corridor([0, 8 * (i % 2)], name=str(i)) for i in range(100)]
    scores = score(rollouts)
    assert scores["intervals"]["sr"] == pytest.approx([0.402, 0.598], abs=0.015)
    assert score(rollouts[::-1]) == scores


def test_the_common_answer_uses_all_that_the_text_gives():
    training = [answer("", truth=colour) for colour in ("red", "red", "blue")]
    training += [answer("", truth="blue", about=("bed",))] * 2
    training += [answer("", truth="bed", template="first", about=("sofa", "bed"))]
    priors = BlindPriors([corridor([0], training).episode])
    assert priors.common_answer(answer("", question="reworded")) == "red"
    assert priors.common_answer(answer("", about=("piano",))) == "blue"
    assert priors.common_answer(replace(answer(""), options=("green", "blue"))) == "blue"
    assert priors.common_answer(answer("", template="first", about=("car", "crib"))) in ("car", "crib")

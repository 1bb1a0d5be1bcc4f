"""Closed-loop rollouts, the comparison with baselines, and the report made of them."""

import json
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest
import torch

from lasar import Agent
from lasar.embodiment import Action, Embodiment
from lasar.evaluation import BlindPriors, compare, roll_out, score, write_report
from lasar.evaluation.charts import draw_cognitive_maps
from lasar.mindcraft import Walk, generate_episodes, generate_task, vocabulary_texts
from lasar.model import Lasar, Stream, tiny

BODY = Embodiment(image_height=64, image_width=64)


class Oracle:
    """Follows the expert in a walk of its own, and fails if what it is shown or asked departs from that walk."""

    embodiment = BODY

    def __init__(self, tasks):
        self.tasks = {task.instruction: (simulator, task) for simulator, task in tasks}

    def reset(self, instruction):
        self.walk = Walk(*self.tasks[instruction], questions=6)

    def step(self, rgb, previous_action):
        assert np.array_equal(rgb, self.walk.view.rgb)
        assert previous_action == (self.walk.actions[-1] if self.walk.actions else None)
        self.due = self.walk.act(self.walk.advice)
        return self.walk.actions[-1]

    def ask(self, question, options):
        [truth] = {query.answer for query in self.due if question in query.phrasings + query.held_out_phrasings}
        assert options is None or truth in options
        return truth


@pytest.fixture(scope="module")
def tasks():
    return [generate_task("test", index, BODY) for index in range(5)]


@pytest.fixture(scope="module")
def rollouts(tasks):
    return list(roll_out(Oracle(tasks), tasks, multiple_choice=True))


@pytest.fixture(scope="module")
def metrics(rollouts, tasks):
    return compare(rollouts, tasks, BlindPriors(generate_episodes("train", range(10), BODY)))


def test_an_oracle_scores_full_marks_and_the_blind_do_not(metrics):
    assert json.loads(json.dumps(metrics, allow_nan=False)) == metrics
    assert all(metrics["agent"][name] == 1 for name in ("sr", "ndtw", "qa_acc", "qa_acc_held_out", "gca", "cmc"))
    assert metrics["agent"]["spl"] == metrics["expert"]["spl"] > 0.9
    blind = metrics["baselines"]
    assert max(blind["random"]["sr"], blind["forward"]["sr"], blind["common_answer"]["qa_acc"]) < 0.6
    assert "sr" not in blind["common_answer"]


def test_the_instruction_gives_away_the_route_but_not_what_was_seen(rollouts, tasks):
    priors = BlindPriors(generate_episodes("train", range(60), BODY))
    blind = compare(rollouts, tasks, priors)["baselines"]
    reader, common = blind["instruction_only"], blind["common_answer"]
    assert min(reader["qa_acc_L3.1"], reader["qa_acc_L3.2"]) > 0.7
    assert reader["qa_acc_L1.1"] < 0.7
    assert reader["qa_acc"] > common["qa_acc"] + 0.1


def test_blind_walkers_stop_after_a_typical_route(tasks, rollouts):
    episode = rollouts[0].episode
    priors = BlindPriors([episode])
    lengths = {priors.random_action: len(episode.actions), priors.forward_action: episode.actions.count(1) + 1}
    for choose, length in lengths.items():
        walk = Walk(*tasks[1])
        while not walk.done:
            walk.act(choose(walk))
        assert len(walk.actions) == length and walk.actions[-1] == Action.STOP


def test_a_batch_gives_what_one_agent_does(tasks):
    torch.manual_seed(0)
    model = Lasar(tiny(vocabulary_texts(), BODY))
    alone, together = (
        sorted(roll_out(agent, tasks[:3], questions=1, max_steps=4), key=lambda rollout: rollout.episode.task.id)
        for agent in (Agent(model), Stream(model, 2))
    )
    assert len(alone) == 3
    for one, other in zip(alone, together, strict=True):
        assert one.episode.actions == other.episode.actions and one.answers == other.answers
        np.testing.assert_allclose(one.cognitive_maps, other.cognitive_maps, atol=1e-4)


def test_retrospective_questions_are_asked_again_without_recall(tasks, monkeypatch):
    """The stream is made to walk the expert's route, and to be right only while it may recall."""
    [(simulator, task)], oracle = tasks[:1], Oracle(tasks)
    stream = Stream(Lasar(tiny(vocabulary_texts(), BODY)))

    def step(frames, previous):
        action = oracle.step(frames[0].numpy(), oracle.walk.actions[-1] if oracle.walk.actions else None)
        return torch.eye(4)[[action]]

    monkeypatch.setattr(stream, "reset", lambda row, instruction: oracle.reset(instruction))
    monkeypatch.setattr(stream, "step", step)
    said = []

    def ask_later(row, questions, recall=True):
        said.extend(oracle.ask(*asked) if recall else "" for asked in questions)

    monkeypatch.setattr(stream, "ask_later", ask_later)
    monkeypatch.setattr(stream, "answers", lambda row: said)
    scores = score(roll_out(stream, [(simulator, task)], without_recall=True))
    assert scores["qa_acc"] == scores["qa_acc_L1.1"] == scores["cmc"] == 1
    assert scores["qa_acc_L1.1_no_recall"] == 0
    assert all(key.startswith("qa_acc_L1") for key in scores if key.endswith("no_recall"))


def test_mismatches_are_refused(tasks, rollouts):
    with pytest.raises(ValueError, match=r"turn_angle is 15\.0, not 30"):
        next(roll_out(Oracle(tasks), [generate_task("test", 0, replace(BODY, turn_angle=30))]))
    with pytest.raises(ValueError, match="one each"):
        compare(rollouts[1:], tasks, BlindPriors())
    with pytest.raises(ValueError, match="no training episodes"):
        compare(rollouts, tasks, BlindPriors([]))


def test_the_picture_of_the_maps_says_how_little_they_vary(rollouts):
    nearly_constant = [np.array([100.0, sign]) for sign in (1, -1)]
    assert b"vary by 1.00% of" in draw_cognitive_maps([replace(rollouts[0], cognitive_maps=nearly_constant)])


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_report_is_self_contained_and_text_stays_text(tmp_path, metrics, rollouts):
    markup = '"></script><marquee>{{ 1 }} $x^$'
    first = rollouts[0]
    failure = replace(
        first,
        episode=replace(first.episode, task=replace(first.episode.task, id=markup, instruction=markup)),
        distances=[5.0],
        answers=[replace(first.answers[0], question=markup, text=markup)],
        cognitive_maps=list(np.random.default_rng(0).normal(size=(len(first.episode.actions), 8))),
    )
    path = tmp_path / "report.html"
    extras = {"curves": {markup: [(0, 2.0), (1, 1.0)]}, "atlas_usage": [3, 0, 1], "facts": {markup: markup}}
    write_report(path, metrics, [rollouts[1], failure], **extras)
    page = Page(path)
    assert "marquee" not in page.tags and page.text.count(markup) == 6
    assert len(page.links) == 3 and all(link.startswith("data:") for link in page.links)
    assert page.tags.count("details") == 2 and "Success" in page.text and "Failure" in page.text
    assert f"{100 * metrics['agent']['spl']:.1f}" in page.text

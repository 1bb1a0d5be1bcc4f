"""Routes, their instructions, and the walks through them."""

import itertools
import math
import re

import numpy as np
import pytest

from lasar.embodiment import Action, Embodiment
from lasar.mindcraft import Walk, generate_episode, generate_episodes, generate_task, vocabulary_texts

BODY = Embodiment(image_height=32, image_width=32)


@pytest.fixture(scope="module")
def episodes():
    return list(generate_episodes("train", range(60), BODY, questions=16))


def words(texts):
    return {word for text in texts for word in re.findall(r"\w+|[^\w\s]", text.lower())}


def test_routes_are_as_long_as_r2rs_and_the_expert_is_smooth(episodes):
    lengths = [episode.actions.count(Action.FORWARD) * BODY.step_length for episode in episodes]
    assert 8.5 < np.mean(lengths) < 10.5
    for episode in episodes:
        assert len(set(episode.regions)) >= 3
        assert episode.actions == episode.advice and episode.actions[-1] == Action.STOP
        assert all({*pair} != {Action.LEFT, Action.RIGHT} for pair in itertools.pairwise(episode.actions))


def test_each_sentence_tells_the_truth_about_its_room(episodes):
    for episode in episodes:
        scene, steps = episode.scene, range(len(episode.regions))
        legs = [list(leg) for _, leg in itertools.groupby(steps, episode.regions.__getitem__)]
        for sentence, leg in zip(episode.task.instruction.lower().split(". "), legs, strict=True):
            room, is_last = episode.regions[leg[0]], leg is legs[-1]
            named = [t for t in scene.objects if t.region == room and f"{t.colour} {t.category}" in sentence]
            assert len(named) == (leg is not legs[0])
            if is_last:
                assert math.dist(named[0].centre[::2], episode.task.goal[::2]) < max(named[0].size[::2]) / 2 + 0.61
            else:
                assert sentence.endswith(scene.regions[episode.regions[leg[-1] + 1]].name)
            (x, _, z), yaw, _ = episode.poses[leg[0]]
            end_x, _, end_z = episode.poses[leg[-1] + 1].position
            leftward = (x - end_x) * math.cos(yaw) + (end_z - z) * math.sin(yaw)
            is_ahead = abs(leftward) <= math.sin(math.radians(20)) * math.hypot(end_x - x, end_z - z)
            assert is_ahead if "straight" in sentence else ("left" if leftward > 0 else "right") in sentence


def test_the_vocabulary_is_closed_even_over_held_out_wordings(episodes):
    texts = [episode.task.instruction for episode in episodes]
    for query in (query for episode in episodes for query in episode.queries):
        assert not set(query.phrasings) & set(query.held_out_phrasings)
        texts += [*query.phrasings, *query.held_out_phrasings, *query.options]
    assert words(texts) <= words(vocabulary_texts())


def test_splits_share_no_house():
    splits = "train", "val", "test"
    assert len({generate_task(split, i, BODY)[0].scene.walls for split in splits for i in range(15)}) == 45
    with pytest.raises(ValueError, match="split"):
        generate_task("tset", 0, BODY)


def test_worker_processes_make_the_same_episodes(episodes):
    parallel = generate_episodes("train", range(4), BODY, questions=16, workers=2)
    for ours, theirs in zip(episodes[:4], parallel, strict=True):
        assert (ours.task, ours.actions, ours.queries) == (theirs.task, theirs.actions, theirs.queries)
        assert np.array_equal(ours.frames, theirs.frames)


def test_a_detour_is_labelled_with_the_way_back():
    episode = generate_episode("train", 0, BODY, detours=0.1, labels=True)
    simulator, task = generate_task("train", 0, BODY)
    assert episode.actions != episode.advice and episode.actions[-1] == Action.STOP
    for step, pose in enumerate(episode.poses[:-1]):
        assert episode.advice[step] == simulator.advise(pose, task.goal)
        assert np.array_equal(episode.frames[step], simulator.render(pose).rgb)
    assert episode.labels.room.shape == episode.frames.shape[:3]


def test_stopping_early_does_not_avoid_the_questions():
    walk = Walk(*generate_task("train", 0, BODY), questions=5)
    while len(walk.actions) < 20:
        walk.act(walk.advice)
    walk.act(Action.STOP)
    assert len(walk.queries) == 5
    with pytest.raises(RuntimeError, match="over"):
        walk.act(Action.FORWARD)

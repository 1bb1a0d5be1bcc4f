"""Every answer, worked out again from the question's arguments, the pixels and the geometry."""

import math
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

from lasar.embodiment import Embodiment
from lasar.mindcraft import QueryType, generate_episode, generate_task
from lasar.mindcraft.queries import TEMPLATES

BODY = Embodiment(image_height=48, image_width=48)
A_GLIMPSE = 5  # pixels


@pytest.fixture(scope="module")
def cases():
    """Queries along walks that stray, each with the ids in the frames up to its step."""
    found = []
    for index in range(80):
        episode = generate_episode("val", index, BODY, questions=24, detours=0.1)
        simulator, _ = generate_task("val", index, BODY)
        views = [simulator.render(pose) for pose in episode.poses]
        size = len(episode.scene.objects) + 1
        pixels = np.array([np.bincount(view.objects.ravel() + 1, minlength=size)[1:] for view in views])
        for query in episode.queries:
            t = query.step
            now = {"view": views[t], "pose": episode.poses[t], "pixels": pixels[: t + 1]}
            found.append(SimpleNamespace(query=query, episode=episode, scene=episode.scene, **now))
    return found


def of(cases, template):
    chosen = [case for case in cases if case.query.template == template]
    assert len(chosen) > 30
    return chosen


def the_one(case, category, frames=slice(None)):
    """The only object of a category that those frames show."""
    shown = case.pixels[frames].max(0) >= A_GLIMPSE
    [index] = [i for i, thing in enumerate(case.scene.objects) if thing.category == category and shown[i]]
    assert case.pixels[frames, index].max() > 3 * A_GLIMPSE
    return index


def room_of(case, pose):
    [room] = [r for r in case.scene.regions if all(r.low[a] <= pose.position[a] < r.high[a] for a in (0, 2))]
    return room


def test_colour_is_of_an_object_seen_but_now_out_of_sight(cases):
    for case in of(cases, "colour"):
        index = the_one(case, *case.query.arguments)
        assert case.query.answer == case.scene.objects[index].colour and case.pixels[-1, index] < A_GLIMPSE


def test_first_seen(cases):
    for case in of(cases, "first"):
        firsts = {name: (case.pixels[:, the_one(case, name)] >= A_GLIMPSE).argmax() for name in case.query.arguments}
        assert case.query.answer == min(firsts, key=firsts.get) and len(set(firsts.values())) == 2


def test_own_room(cases):
    for case in of(cases, "room"):
        assert case.query.answer == room_of(case, case.pose).name


def test_side_matches_the_image(cases):
    for case in of(cases, "side"):
        indices = [the_one(case, name, slice(-1, None)) for name in case.query.arguments]
        first, second = (np.nonzero(case.view.objects == index)[1].mean() for index in indices)
        assert case.query.answer == ("left" if first < second else "right")


def test_nearer_matches_the_depth_image(cases):
    for case in of(cases, "nearer"):
        ranges = case.view.depth * np.hypot(1, (np.arange(48) - 23.5) / 24)
        masks = {name: case.view.objects == the_one(case, name, slice(-1, None)) for name in case.query.arguments}
        assert case.query.answer == min(masks, key=lambda name: ranges[masks[name]].mean())


def test_the_room_beyond_is_in_view_and_adjoins_this_one(cases):
    for case in of(cases, "beyond"):
        here = room_of(case, case.pose)
        shown = [case.scene.regions[i].name for i in here.neighbours if (case.view.regions == i).sum() >= A_GLIMPSE]
        assert case.query.arguments == (here.name,) and shown == [case.query.answer]


def test_the_room_between_was_walked_through(cases):
    for case in of(cases, "between"):
        walked = {room_of(case, pose).name for pose in case.episode.poses[: case.query.step + 1]}
        adjoining = {r.name: {case.scene.regions[i].name for i in r.neighbours} for r in case.scene.regions}
        assert [name for name in adjoining if adjoining[name] >= {*case.query.arguments}] == [case.query.answer]
        assert walked >= {case.query.answer, *case.query.arguments}


def test_the_next_landmark_is_in_the_instructions_next_sentence(cases):
    for case in of(cases, "landmark"):
        route = [case.scene.regions[index] for index in case.episode.task.rooms]
        sentences = case.episode.task.instruction.split(". ")
        assert f" {case.query.answer}" in sentences[route.index(room_of(case, case.pose)) + 1]


def test_types_answers_and_options_are_balanced(cases):
    queries = [case.query for case in cases]
    by_type = Counter(query.type for query in queries)
    assert min(by_type[kind] for kind in QueryType) > 0.08 * len(queries)
    assert all(query.options.count(query.answer) == 1 < len(set(query.options)) for query in queries)
    for template in TEMPLATES.keys() - {"place"}:  # which is for scans
        asked = [query for query in queries if query.template == template]
        is_binary, noise = template in ("first", "side", "nearer"), 1.5 / math.sqrt(len(asked))
        answers = Counter(q.arguments.index(q.answer) if q.answer in q.arguments else q.answer for q in asked)
        assert max(answers.values()) / len(asked) < (0.5 if is_binary else 0.15) + noise
        slots = Counter(query.options.index(query.answer) for query in asked)
        assert max(slots.values()) / len(asked) < (0.5 if is_binary else 0.3) + noise


def test_labels_for_st_crl_and_cmc(cases):
    answers_by_fact, scenes_by_region = {}, {}
    for case in cases:
        query = case.query
        assert answers_by_fact.setdefault(query.fact, query.answer) == query.answer
        place = case.scene.id, room_of(case, case.pose).name
        assert scenes_by_region.setdefault(query.region, place) == place
    whereabouts = [case.query for case in of(cases, "room")]
    assert len({query.key for query in whereabouts}) == 1 < len({query.question for query in whereabouts})

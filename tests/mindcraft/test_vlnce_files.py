"""VLN-CE's files: the real ones, those that we export, and the suite of tasks that they make."""

import gzip
import json
import math
import pickle
import sys
from dataclasses import replace

import pytest

from lasar.embodiment import Action
from lasar.mindcraft import QueryType, Walk, generate_task
from lasar.mindcraft.episodes import demonstrate
from lasar.mindcraft.export import export_houses
from lasar.mindcraft.scans import Scans
from lasar.mindcraft.suites import Houses
from lasar.mindcraft.vlnce import BODIES, ground_truth_beside, in_languages, read_expert_paths, read_routes
from lasar.records import read_document
from tests.scans import needs_habitat, real_file, small


@pytest.fixture(scope="module", params=["r2r", "rxr"])
def export(request, tmp_path_factory):
    out, body = tmp_path_factory.mktemp("export"), small(request.param)
    return export_houses(Houses("val", body, 2), out), out / "scenes", body


def edited(path, folder, change):
    document = read_document(path)
    change(document["episodes"])
    (folder / "edited.json").write_text(json.dumps(document))
    return folder / "edited.json"


def replay_errors(route, expert):
    """How far each forward step lands from the expert's, along the floor, when it begins where the expert's did."""
    pose, upcoming, body = route.start, iter(expert.locations[1:]), BODIES[route.benchmark]
    for action in expert.actions:
        if action == Action.FORWARD:
            location = next(upcoming)
            yield math.dist(pose.ahead(body.step_length)[::2], location[::2])
            pose = pose._replace(position=location)
        else:
            pose = pose.turned(action, body)


def test_our_motion_replays_the_real_experts():
    routes = read_routes(real_file("val_seen.json.gz"))
    experts = read_expert_paths(real_file("val_seen_gt.json.gz"), routes)
    errors = [error for name in routes for error in replay_errors(routes[name], experts[name])]
    assert len(routes) == 778
    assert sum(error < 0.01 for error in errors) / len(errors) > 0.975  # The rest slide along obstacles.


def test_the_real_test_split_has_no_goals_and_no_ground_truth():
    routes = read_routes(real_file("test.json.gz"))
    assert len(routes) == 3408
    assert {(route.goal, route.benchmark) for route in routes.values()} == {(None, "r2r")}
    with pytest.raises(ValueError, match=r"episode 1 begins .* another split"):
        read_expert_paths(real_file("val_seen_gt.json.gz"), routes)


def test_an_export_reads_back_as_the_tasks_that_it_was_made_from(export):
    episodes, scenes, body = export
    routes = read_routes(episodes)
    experts = read_expert_paths(ground_truth_beside(episodes), routes)
    for index, (name, route) in enumerate(routes.items()):
        _, task = generate_task("val", index, body)
        assert (route.instruction.instruction_text, route.goal) == (task.instruction, task.goal)
        assert (route.start.position, route.start.yaw) == (task.start.position, pytest.approx(task.start.yaw))
        assert len(experts[name].actions) == len(task.reference)
        assert max(replay_errors(route, experts[name])) < 1e-9
        assert route.scene_file(scenes).is_file() and route.scene_file(scenes / "mp3d").is_file()


def test_a_file_may_be_unzipped_whatever_its_name(export, tmp_path):
    (tmp_path / "val.json.gz").write_bytes(gzip.decompress(export[0].read_bytes()))
    assert read_routes(tmp_path / "val.json.gz") == read_routes(export[0])
    (tmp_path / "val.json.gz").write_bytes(export[0].read_bytes()[:-20])
    with pytest.raises(ValueError, match="damaged gzip"):
        read_routes(tmp_path / "val.json.gz")


def test_languages_are_chosen_by_tag_or_by_its_first_part(export, tmp_path):
    routes = read_routes(edited(export[0], tmp_path, lambda rows: rows[1]["instruction"].update(language="hi-IN")))
    assert [list(in_languages(routes, tags)) for tags in ([], ["en"], ["hi-IN"])] == [["1", "2"], ["1"], ["2"]]
    with pytest.raises(ValueError, match="no instruction in te, only in en-US, hi-IN"):
        in_languages(routes, ["en", "te"])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"episode_id": "1"}, "episode 2: duplicate episode_id 1"),
        ({"start_position": [0, math.nan, 0]}, "episode 2: start_position.1"),
        ({"goals": []}, "episode 2 has no goal, though others have"),
        ({"instruction": {}}, "episode 2: instruction.instruction_text"),
    ],
)
def test_a_bad_episode_is_named(export, tmp_path, fields, message):
    with pytest.raises(ValueError, match=message):
        read_routes(edited(export[0], tmp_path, lambda episodes: episodes[1].update(fields)))


def test_all_that_is_missing_is_reported_before_any_work(export, tmp_path, monkeypatch):
    episodes, scenes, body = export
    monkeypatch.setitem(sys.modules, "habitat_sim", None)
    with pytest.raises(FileNotFoundError, match=r"no file of episodes at .*jacobkrantz/VLN-CE"):
        Scans(tmp_path / "val.json.gz", scenes)
    with pytest.raises(FileNotFoundError, match=r"6 of 6 scene files .* so that \S+\.glb exists. Also, habitat-sim"):
        Scans(episodes, tmp_path)
    with pytest.raises(ModuleNotFoundError, match="habitat-sim is not installed"):
        Scans(episodes, scenes)
    with pytest.raises(ValueError, match=r"its turn_angle is 10\.0, not"):
        Scans(episodes, scenes, replace(body, turn_angle=10.0))


@needs_habitat
def test_the_expert_walks_a_split_while_queries_are_asked(export):
    suite = pickle.loads(pickle.dumps(Scans(*export)))
    assert suite.groups == [["1"], ["2"]]
    experts = read_expert_paths(ground_truth_beside(export[0]), suite.routes)
    walks = [Walk(*suite.open(name), questions=24) for name in "12"]  # two scenes at once
    for walk in walks:
        assert all(view.rgb.any() for view in demonstrate(walk))
        assert walk.actions[-1] == Action.STOP
        assert math.dist(walk.poses[-1].position, walk.task.goal) < 0.5
        assert walk.task.locations == experts[walk.task.id].locations
    assert len({query.type for walk in walks for query in walk.queries}) >= len(QueryType) - 1


@needs_habitat
def test_the_expert_takes_the_instructed_route_and_not_the_shortest(export, tmp_path):
    def there_and_back(episodes):
        first = episodes[0]
        first["reference_path"] += [[-50, 0, -50], first["start_position"]]  # It skips a point that it cannot reach.
        first["goals"][0]["position"] = first["start_position"]

    episodes, scenes, body = export
    path = edited(episodes, tmp_path, there_and_back)
    walk = Walk(*Scans(path, scenes, body, ground_truth=ground_truth_beside(episodes), questions=False).open("1"))
    assert all((view.objects == -1).all() for view in demonstrate(walk))
    assert min(math.dist(pose.position, read_routes(episodes)["1"].goal) for pose in walk.poses) < 0.5
    assert math.dist(walk.poses[-1].position, walk.task.start.position) < 0.5

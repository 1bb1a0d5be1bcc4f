"""`lasar score`, and the files that it reads."""

import json
import math
import subprocess
import sys
from types import SimpleNamespace

import pytest

from lasar.cli import main
from lasar.embodiment import Action
from lasar.evaluation.answers import write_answers
from lasar.evaluation.leaderboard import write_leaderboard
from lasar.evaluation.outcomes import Answer
from lasar.mindcraft import Query
from lasar.mindcraft.export import export_houses
from lasar.mindcraft.suites import Houses
from lasar.mindcraft.vlnce import ground_truth_beside, read_expert_paths, read_routes
from lasar.records import read_document
from lasar.worlds import Pose
from tests.scans import needs_habitat, real_file, small

LINE = [[0, 0, 0], [1, 0, 0], [2, 0, 0]]


@pytest.fixture
def score(capsys):
    def run(benchmark, **files):
        options = [part for name, path in files.items() for part in (f"--{name.replace('_', '-')}", str(path))]
        status = main(["score", benchmark, *options, "--json"])
        out, error = capsys.readouterr()
        return error if status else json.loads(out)

    return run


def save(path, *values):
    path.write_text("\n".join(map(json.dumps, values)))
    return path


def steps(path, stop=True):
    return [{"position": point, "heading": 0.0, "stop": stop and point is path[-1]} for point in path]


def split(folder, rxr=False):
    episodes = [
        {
            "episode_id": number,
            "scene_id": "mp3d/x/x.glb",
            "start_position": LINE[0],
            "start_rotation": [0, 0, 0, 1],
            "goals": [{"position": LINE[-1], "radius": 3.0}],
            "instruction": {"instruction_text": "Go."} | ({"instruction_id": str(11 - number)} if rxr else {}),
        }
        for number in (1, 2)
    ]
    save(folder / "val_gt.json", {number: {"locations": LINE} for number in "12"})
    return save(folder / "val.json", {"episodes": episodes})


def test_without_scenes_there_are_only_the_metrics_that_need_none(score, tmp_path):
    # The second path turns on the spot, and ends 1 m aside: its DTW is 1.
    paths = {"1": steps(LINE), "2": steps([*LINE[:2], LINE[1], [2, 0, 1]])}
    scores = score("vlnce", episodes=split(tmp_path), predictions=save(tmp_path / "p.json", paths))
    assert scores["ndtw"] == pytest.approx((1 + math.exp(-1 / 9)) / 2)
    assert scores["path_length"] == pytest.approx((2 + 1 + math.sqrt(2)) / 2)
    assert scores.keys().isdisjoint({"ne", "os", "sr", "spl", "sdtw"})


def test_a_missing_path_fails_and_is_reported(score, tmp_path):
    scores = score("vlnce", episodes=split(tmp_path), predictions=save(tmp_path / "p.json", {"2": steps(LINE)}))
    assert (scores["ndtw"], scores["path_length"], scores["missing"], scores["missing_ids"]) == (0.5, 2, 1, ["1"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"1": [], "2": [], "1": []}', "duplicate id or key 1"),
        ('{"77": []}', "unknown episode id 77"),
        ('{"1": [[0, 0, 0]]}', 'episode 1: it must be a list of steps with "position"'),
        ('{"1": [{"position": [0, NaN, 0], "stop": true}]}', "episode 1: each position must be three finite"),
        ('{"1": [{"position": [0, 0, 0], "stop": "false"}]}', '"stop" must be true or false'),
        (
            '{"instruction_id": 9, "path": []}\n{"instruction_id": "9", "path": []}',
            "line 2: duplicate instruction_id 9",
        ),
        ('{"1": [{"position": [9, 0, 0], "stop": true}]}', "episode 1 begins 9.0 m from its start"),
        ('{"1": [{"position": [0, 1e308, 0], "stop": true}]}', "three finite numbers, in metres"),
        ('{"instruction_id": 9, "trajectory": []}', "line 1 has no 'path'"),
        ('{"instruction_id": 1, "path": []}', "line 1: unknown instruction_id 1"),
        ('{"instruction_id": 9, "path": [[0, 0]]}', "line 1: each position must be three finite"),
    ],
)
def test_a_bad_prediction_is_named(score, tmp_path, text, message):
    (tmp_path / "p").write_text(text)
    assert message in score("vlnce", episodes=split(tmp_path, rxr=True), predictions=tmp_path / "p")


@pytest.mark.parametrize("rxr", [False, True])
def test_leaderboard_files_have_the_benchmarks_layouts(score, tmp_path, rxr):
    episodes = split(tmp_path, rxr)
    poses = [Pose(tuple(LINE[index]), yaw) for index, yaw in ((0, 0), (0, 1), (1, 1), (2, 1), (2, 1))]
    walk = poses, [Action.LEFT, Action.FORWARD, Action.FORWARD, Action.STOP]
    path = write_leaderboard(tmp_path, SimpleNamespace(routes=read_routes(episodes)), {"1": walk, "2": walk})
    if rxr:
        lines = list(map(json.loads, path.read_text().splitlines()))
        assert lines == [{"instruction_id": 9, "path": LINE}, {"instruction_id": 10, "path": LINE}]
    else:
        written = read_document(path)["2"]
        assert [step["stop"] for step in written] == [False] * 4 + [True]
        assert written[1] == {"position": LINE[0], "heading": 1, "stop": False}
    assert score("vlnce", episodes=episodes, predictions=path)["ndtw"] == 1


def test_the_real_experts_score_perfectly_and_the_test_split_cannot_be_scored(score, tmp_path):
    truth = real_file("val_seen_gt.json.gz")
    paths = save(tmp_path / "p.json", {name: steps(one["locations"]) for name, one in read_document(truth).items()})
    scores = score("vlnce", episodes=real_file("val_seen.json.gz"), ground_truth=truth, predictions=paths)
    assert (scores["ndtw"], scores["episodes"], scores["missing"]) == (1, 778, 0)
    assert "only be scored by its leaderboard" in score("vlnce", episodes=real_file("test.json.gz"), predictions=paths)


@needs_habitat
def test_with_scenes_success_takes_a_stop_near_the_goal_along_the_floor(score, tmp_path):
    episodes = export_houses(Houses("val", small("r2r"), 4), tmp_path)
    routes = read_routes(episodes)
    first, second, third, _ = (
        one.locations for one in read_expert_paths(ground_truth_beside(episodes), routes).values()
    )
    paths = {"1": steps(first), "2": steps(second, stop=False), "3": steps(third[:1])}
    scores = score("vlnce", episodes=episodes, predictions=save(tmp_path / "p", paths), scenes=tmp_path / "scenes")
    assert (scores["sr"], scores["os"], scores["sdtw"]) == (0.25, 0.5, 0.25)
    assert 0.21 < scores["spl"] <= 0.25
    unwalked = sum(episode["info"]["geodesic_distance"] for episode in read_document(episodes)["episodes"][2:])
    assert scores["ne"] == pytest.approx((unwalked + 0.5) / 4, rel=0.05)


def test_our_answers_file_gives_mindcrafts_four_metrics(score, tmp_path):
    def answers(fact, *texts):
        query = Query(3, "room", (), "Where?", "gym", ("gym", "office"), "house/0", fact)
        return [Answer(query, f"Wording {number}?", None, number == 2, text) for number, text in enumerate(texts)]

    episodes = [
        ("a", answers("x", "Gym.", "gym", "office"), True),
        ("b", answers("y", "gym", "the gym"), True),
        ("c", answers("z", "", ""), False),
    ]
    write_answers(tmp_path / "answers.jsonl", episodes)
    scores = score("mindcraft", predictions=tmp_path / "answers.jsonl")
    expected = {"qa_acc": 3 / 6, "qa_acc_L2.1": 3 / 6, "gca": 3 / 4, "cmc": 1 / 3, "sr_at_wa": 1 / 2}
    assert {name: scores[name] for name in expected} == pytest.approx(expected)
    assert (scores["qa_acc_held_out"], scores["questions"]) == (0, 7)


def asked(number, question, said):
    return {
        "query_idx": number,
        "query_type": "L3.1_TopologicalAdjacency",
        "query_timestep": 5,
        "question": question,
        "predicted_answer": said,
        "ground_truth_answer": "kitchen",
        "options": ["office", "kitchen", "garage"],
        "metadata": {"query_room": "hallway"},
    }


@pytest.mark.parametrize(
    ("answers", "accuracy"),
    [(["B", "b.", "B)", "(B) Kitchen.", "B: kitchen"], 1), (["", "A", "(B) office", "not the kitchen", "kit"], 0)],
)
def test_a_letter_picks_an_option_and_no_part_of_an_answer_counts(score, tmp_path, answers, accuracy):
    episode = {"episode_id": 1, "success": 1.0, "predictions": [asked(n, "?", said) for n, said in enumerate(answers)]}
    scores = score("mindcraft", predictions=save(tmp_path / "p.json", [episode]))
    assert scores["qa_acc"] == scores["gca"] == accuracy


def test_the_published_evaluations_chunks_are_scored_together(score, tmp_path, capsys):
    failed = {"query_idx": 2, "query_type": "L1.1_ObjectAttributeRecall", "error": "out of memory"}
    first = {"episode_id": "000001", "scene_id": "x.glb", "predictions": [asked(0, "A?", "(B)"), failed]}
    second = {"episode_id": "000002", "scene_id": "x.glb", "predictions": [asked(0, "B?", "kitchen")]}
    chunks = save(tmp_path / "0.json", [first]), save(tmp_path / "1.json", [second])
    assert main(["score", "mindcraft", "--json", "--predictions", *map(str, chunks)]) == 0
    scores = json.loads(capsys.readouterr().out)
    assert (scores["qa_acc"], scores["cmc"], scores["missing_ids"]) == (2 / 3, 1, ["000001/2"])
    assert scores.keys().isdisjoint({"gca", "sr_at_wa"})
    assert "duplicate episode_id 000001" in score("mindcraft", predictions=save(tmp_path / "p.json", first, first))
    first["predictions"].append(failed)
    assert "duplicate query_idx 2" in score("mindcraft", predictions=save(tmp_path / "p.json", first))


def test_every_scorer_prints_a_table_without_loading_torch(tmp_path):
    question = {"dataset": "d", "scene_name": "s", "question_type": "object_counting", "question": "How many?"}
    questions = save(
        tmp_path / "q.jsonl", *({"id": n, "ground_truth": "4", "options": None} | question for n in (1, 2))
    )
    query = Query(0, "room", (), "Where?", "gym", (), "house/0", "fact")
    write_answers(tmp_path / "a.jsonl", [("a", [Answer(query, "Where?", None, False, "gym")], None)])
    commands = [
        ["vlnce", "--episodes", split(tmp_path), "--predictions", save(tmp_path / "p.json", {"2": steps(LINE)})],
        ["vsibench", "--questions", questions, "--predictions", save(tmp_path / "v", {"id": 1, "prediction": "4"})],
        ["mindcraft", "--predictions", tmp_path / "a.jsonl"],
    ]
    calls = "".join(f"assert not main({['score', *map(str, command)]}); " for command in commands)
    program = f"import sys; from lasar.cli import main; {calls}assert 'torch' not in sys.modules"
    printed = subprocess.run([sys.executable, "-c", program], check=True, stdout=subprocess.PIPE, text=True).stdout
    rows = [line.split()[:2] for line in printed.splitlines()]
    assert all(row in rows for row in (["ndtw", "50.0%"], ["object_counting", "50.0%"], ["qa_acc", "100.0%"]))
    assert "have no prediction: 1." in printed and "they need --scenes" in printed

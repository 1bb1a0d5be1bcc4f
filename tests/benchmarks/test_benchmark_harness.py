"""The harness must report what happened: wrong results, failures, memory and missed targets."""

import argparse
import dataclasses
import time

import numpy as np
import pytest
import torch

from benchmarks import gpu_check, results, verdicts
from benchmarks.cases import Case, all_cases
from benchmarks.measure import Bench
from benchmarks.memory import extra_bytes
from benchmarks.problems.modules import attention_pool
from benchmarks.problems.problem import Problem, Work
from benchmarks.report import BEGIN, END, write_report
from benchmarks.roofline import share_of_roofline
from benchmarks.session import Session, recorded_cases
from benchmarks.timing import sample_ms

CPU = torch.device("cpu")
CEILINGS = {"memory": 10.0, "fp32": 100.0, "bf16": 400.0, "int8": 800.0}


def doubled(x):
    return {"y": 2 * x}


def wrong_value(x):
    return {"y": 2.1 * x}


def wrong_gradient(x):
    return {"y": x + x.detach()}


def not_a_number(x):
    return {"y": x * torch.nan}


def absent():
    raise ModuleNotFoundError("No module named 'absent' in /some/folder")


def case_of(*eager, ours=doubled):
    def doubling(make):
        return Problem((make.normal(64),), ours, list(eager), [], Work(512, 64), peers={"absent": absent})

    return Case("modules", doubling, {}, "fp32", backward=True)


def record(ours=1.0, tuned=2.0, **fields):
    rows = {
        "ours": {"kind": "ours", "ms": ours, "extra_bytes": 30e6},
        "slow": {"kind": "eager", "ms": 10 * tuned},
        "fast": {"kind": "compiled", "ms": tuned, "extra_bytes": 50e6},
        "library": {"kind": "peer", "ms": tuned / 4},
    }
    shape = {"tier": "contract", "op": "vq_loss", "shape": {"R": 5}, "dtype": "fp32", "backward": False}
    aims = {"target": 2, "or_roofline": None, "and_roofline": None, "roofline": [0.5, "fp32"]}
    run = {"bytes": 1e6, "flops": 1e9, "screened": False, "backend": "native", "all_baselines": True}
    return shape | aims | run | {"contenders": rows} | fields


@pytest.mark.parametrize("on_gpu", [False, True])
def test_case_ids_are_unique(on_gpu):
    ids = [case.id for case in all_cases(on_gpu)]
    assert len(ids) == len(set(ids))


def test_nothing_is_timed_without_onednn(monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", True)

    def loses_onednn(x):
        torch.backends.mkldnn.enabled = False
        return doubled(x)

    rows = Bench(CPU).measure(case_of(loses_onednn, doubled))[0]["contenders"]
    assert "oneDNN is off" in rows["loses_onednn"]["skipped"] and "ms" in rows["doubled"]
    assert torch.backends.mkldnn.enabled
    with pytest.raises(RuntimeError, match="oneDNN is off"):
        sample_ms(lambda: loses_onednn(1), CPU)


def test_the_attention_peer_does_not_repeat_its_weights_for_each_token():
    shape = {"B": 2, "T": 3, "N": 5, "D": 16, "H": 2}
    problem = Case("modules", attention_pool, shape, "fp32", backward=False).build(CPU)
    (build,) = problem.peers.values()
    form = build()
    with torch.profiler.profile(record_shapes=True) as profile:
        form(*problem.inputs)
    shapes = [shape for event in profile.events() for shape in event.input_shapes]
    assert [32, 16] in shapes and [15, 16, 32] not in shapes


def test_wrong_and_missing_contenders_are_named():
    measured, _ = Bench(CPU).measure(case_of(doubled, wrong_value, wrong_gradient, not_a_number))
    named = [fault.partition(" differs")[0] for fault in results.faults(measured)]
    assert named == ["wrong_value: y", "wrong_gradient: gradient 0", "not_a_number: y"]
    assert measured["contenders"]["absent"]["skipped"] == "ModuleNotFoundError: No module named 'absent' in"


def test_a_failing_case_loses_no_other(tmp_path):
    session = Session(Bench(CPU), tmp_path)
    session.ceilings = CEILINGS
    broken, good = dataclasses.replace(case_of(ours=lambda x: 1 / 0), backward=False), case_of(doubled)
    with pytest.raises(ZeroDivisionError):
        session.run(broken)
    session.run(good)
    saved = recorded_cases(tmp_path)
    assert results.faults(saved[broken.id]) == ["ZeroDivisionError: division by zero"]
    assert results.speedup(saved[good.id]) > 0


def test_memory_sees_native_allocations_but_not_outputs():
    def call():
        output = torch.empty(5_000_000)
        np.empty(30_000_000, np.uint8)  # Like our extension, NumPy bypasses PyTorch's allocator.
        return {"y": output}

    assert extra_bytes(call, CPU) == pytest.approx(30e6, rel=0.05)


@pytest.mark.parametrize(
    ("fields", "ms", "expected"),
    [
        ({}, 20, (0.5, "fp32")),
        ({}, 5, (0.5, "bf16")),  # Faster than the fp32 unit allows.
        ({}, 1, None),
        ({"dtype": "bf16"}, 20, (0.125, "bf16")),
        ({"screened": True}, 20, (0.0625, "int8")),
        ({"bytes": 150e6}, 20, (0.75, "memory")),
    ],
)
def test_roofline_names_a_ceiling_that_holds(fields, ms, expected):
    assert share_of_roofline(record(**fields), ms, CEILINGS) == expected


@pytest.mark.parametrize(
    ("fields", "met"),
    [
        ({}, True),
        ({"ours": 1.01}, False),
        ({"ours": 3, "or_roofline": 0.5}, True),
        ({"ours": 3, "or_roofline": 0.8}, False),
        ({"and_roofline": 0.7}, False),
    ],
)
def test_speed_verdict(fields, met):
    assert verdicts.meets_speed(record(**fields)) == met


def test_saving_merges_runs_of_one_machine(tmp_path):
    path = tmp_path / "cpu.json"
    results.save(path, {"machine": {"name": "a"}, "cases": {"first": record()}})
    results.save(path, {"machine": {"name": "a"}, "cases": {"second": record()}})
    with pytest.raises(ValueError, match="another file"):
        results.save(path, {"machine": {"name": "b"}, "cases": {"first": {}}})
    assert results.load(path)["cases"] == {"first": record(), "second": record()}


def test_report_rewrites_only_its_section(tmp_path):
    page = tmp_path / "performance.md"
    page.write_text(f"before\n{BEGIN}\nstale\n{END}\nafter\n")
    cases = {"a": record(ours=4), "b": record(tier="sweep"), "c": record(ours=0.1, all_baselines=False)}
    machine = {"device": "cpu", "name": "Chip", "versions": {"torch": "2"}}
    results.save(tmp_path / "cpu.json", {"machine": machine, "ceilings": CEILINGS, "cases": cases})
    write_report(tmp_path, page)
    text = page.read_text()
    assert text.startswith(f"before\n{BEGIN}\n") and text.endswith(f"{END}\nafter\n") and "stale" not in text
    assert "| vq_loss | fp32 | 4 | 2 | **0.50×** | 2×: missed | 50% of fp32 | 30 / 50: over half |" in text
    assert "| c | ran without some baselines |" in text and "20.00×" not in text
    assert (tmp_path / "images" / "speed-cpu.png").exists()


def test_a_stage_that_runs_out_of_time_keeps_its_output(tmp_path):
    stage = gpu_check.Stage(argparse.Namespace(out=tmp_path), tmp_path, time.monotonic() + 1)
    scripts = ["echo finished", "echo started; exec sleep 60"]
    finished, stopped = stage.run([["sh", "-c", script] for script in scripts], {})
    assert finished == (0, "finished\n")
    assert stopped[0] != 0 and stage.notes == ["ran out of time"]
    assert "\nstarted\n" in (tmp_path / "log.txt").read_text()


def test_in_bf16_one_agreeing_formulation_is_enough_but_a_library_is_not():
    case = record(dtype="bf16")
    case["contenders"]["fast"]["disagrees"] = "drifts"
    assert not results.faults(case)
    assert results.faults(case | {"dtype": "fp32"})
    case["contenders"]["slow"]["disagrees"] = "drifts"
    assert results.faults(case) == ["slow: drifts", "fast: drifts"]

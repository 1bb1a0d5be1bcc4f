"""Every case as a pytest-benchmark test. A test fails if its contenders disagree, never for being slow."""

from pytest_benchmark.fixture import BenchmarkFixture

from benchmarks.cases import Case
from benchmarks.results import faults
from benchmarks.session import Session
from benchmarks.timing import sample_ms


def test_speed(case: Case, session: Session, benchmark: BenchmarkFixture) -> None:
    record, ours = session.run(case)
    # pytest-benchmark's own table, history and --benchmark-compare follow our call alone.
    benchmark.group, benchmark.extra_info = f"{case.tier}: {case.op}", record
    rounds = min(1 + int(20 / record["contenders"]["ours"]["ms"]), 25)
    benchmark.pedantic(sample_ms, (ours, session.bench.device), rounds=rounds)
    assert not faults(record)

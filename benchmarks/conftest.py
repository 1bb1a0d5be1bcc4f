"""Options, selection and reporting for `pytest benchmarks`."""

import math
from collections.abc import Iterator
from pathlib import Path

import pytest
import torch

from benchmarks import results
from benchmarks.cases import TIERS, Case, all_cases
from benchmarks.console import case_lines
from benchmarks.contenders import KINDS
from benchmarks.measure import Bench
from benchmarks.memory import keep_freed_pages
from benchmarks.roofline import describe
from benchmarks.session import Session, recorded_cases

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SESSION = pytest.StashKey[Session]()


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("lasar").addoption
    add("--against", type=_kinds, default=KINDS, metavar="KINDS", help=f"comma-separated contenders among {KINDS}")
    add("--kernels", action="store_true", help="also profile our call, kernel by kernel")
    add("--save", type=Path, metavar="JSON", help="merge the results into this file")
    add("--shard", type=int, nargs=2, metavar=("I", "N"), help="run every Nth case (used by gpu_check)")
    add(
        "--compile-for",
        type=float,
        default=math.inf,
        metavar="SECONDS",
        help="after that, a shard compiles no baseline",
    )
    add("--shared", type=Path, metavar="DIR", help="the shards' common folder (used by gpu_check)")


def _kinds(text: str) -> list[str]:
    if unknown := set(text.split(",")) - set(KINDS):
        raise pytest.UsageError(f"--against takes some of {KINDS}, got {sorted(unknown)}")
    return text.split(",")


def pytest_configure(config: pytest.Config) -> None:
    for tier in TIERS:
        config.addinivalue_line("markers", f"{tier}: a tier of the benchmarks")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    cases = all_cases(on_gpu=DEVICE.type == "cuda")
    metafunc.parametrize("case", [pytest.param(c, id=c.id, marks=getattr(pytest.mark, c.tier)) for c in cases])


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if config.option.shard:
        index, count = config.option.shard
        done = recorded_cases(config.option.shared)
        items[:] = [item for item in items[index::count] if _case(item).id not in done]


def _case(item: pytest.Item) -> Case:
    return item.callspec.params["case"]  # type: ignore[attr-defined]


@pytest.fixture(scope="session")
def session(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Session]:
    option = request.config.option
    keep_freed_pages()
    bench = Bench(DEVICE, option.against, option.kernels)
    session = request.config.stash[SESSION] = Session(bench, option.shared or tmp_path_factory.mktemp("cases"))
    if option.save:  # Refuse another machine's file before the run, not after it.
        results.save(option.save, {"machine": describe(DEVICE)})
    warm = [_case(item) for item in request.session.items] if option.shard else []
    if DEVICE.type == "cuda":  # Graphs cannot capture the default stream, nor a backward pass that has ties to it.
        torch.cuda.set_stream(torch.cuda.Stream())
    with torch._dynamo.config.patch(recompile_limit=64), session.turn(warm, option.compile_for):
        yield session


def pytest_terminal_summary(terminalreporter: "pytest.TerminalReporter", config: pytest.Config) -> None:
    if SESSION not in config.stash:
        return
    session = config.stash[SESSION]
    if config.option.save:
        results.save(config.option.save, {"ceilings": session.ceilings, "cases": session.records})
    terminalreporter.section("against tuned PyTorch")
    terminalreporter.line(f"ceilings, GB/s and GFLOP/s: { {unit: round(x) for unit, x in session.ceilings.items()} }")
    for line in case_lines(session.records, details=config.option.verbose > 0 or config.option.kernels):
        terminalreporter.line(line)

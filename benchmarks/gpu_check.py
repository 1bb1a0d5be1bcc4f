"""Everything that needs a GPU, in under 8 minutes: `python -m benchmarks.gpu_check [STAGE ...] --out DIR`.

Stages run in processes of their own, each with a time limit, so one failure loses no other result. DIR gets
results.json and log.txt. Without a GPU the same steps run on the CPU, as a rehearsal.
"""

import argparse
import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import torch

from benchmarks import results
from benchmarks.console import case_lines
from benchmarks.roofline import describe
from benchmarks.session import recorded_cases

ROOT = Path(__file__).parent.parent
PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short", "--disable-warnings"]
PASSED, FAILED, NO_TESTS = 0, 1, 5  # pytest's exit codes
# Our processes already fill the cores.
ONE_CORE = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}


@dataclass
class Stage:
    """What a stage is given, and what it leaves behind."""

    options: argparse.Namespace
    folder: Path
    deadline: float
    notes: list[str] = field(default_factory=list)
    update: results.Record = field(default_factory=dict)

    def run(self, commands: Sequence[Sequence[str]], env: Mapping[str, str]) -> list[tuple[int, str]]:
        """Run commands side by side until the deadline, log their output, and return their exit codes and output."""
        with contextlib.ExitStack() as stack:
            outputs = [stack.enter_context(tempfile.TemporaryFile("w+", errors="replace")) for _ in commands]
            environment = os.environ | {"PYTHONUNBUFFERED": "1", "COLUMNS": "200", **env}
            processes = []
            for command, output in zip(commands, outputs, strict=True):
                processes.append(
                    subprocess.Popen(command, stdout=output, stderr=output, cwd=ROOT, env=environment, process_group=0)
                )
                stack.callback(_signal_group, processes[-1], signal.SIGKILL)
            if not _wait(processes, self.deadline):
                self.notes.append("ran out of time")
                for process in processes:  # Interrupted, pytest still reports what has failed so far.
                    _signal_group(process, signal.SIGINT)
                _wait(processes, time.monotonic() + 4)
            finished = []
            with (self.options.out / "log.txt").open("a") as log:
                for command, process, output in zip(commands, processes, outputs, strict=True):
                    output.seek(0)
                    finished.append((124 if process.poll() is None else process.returncode, output.read()))
                    log.write(f"\n$ {' '.join(command)}\n{finished[-1][1][-400_000:]}")
            return finished

    def note_lines(self, pattern: str, output: str, most: int = 12) -> None:
        self.notes += [line[:200] for line in output.splitlines() if re.search(pattern, line)][-most:]

    def selected(self, expression: str = "") -> list[str]:
        terms = [f"({term})" for term in (expression, self.options.k) if term]
        return ["-k", " and ".join(terms)] if terms else []


def _wait(processes: Sequence[subprocess.Popen[bytes]], deadline: float) -> bool:
    try:
        for process in processes:
            process.wait(max(deadline - time.monotonic(), 0))
    except subprocess.TimeoutExpired:
        return False
    return True


def _signal_group(process: subprocess.Popen[bytes], number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, number)


def tests(stage: Stage) -> bool:
    workers = ["-n", str(stage.options.jobs), "--dist", "worksteal", "--durations", "10"]
    [(code, output)] = stage.run(
        [[*PYTEST, "tests/kernels", "-m", "not pretrained", *workers, *stage.selected("triton or cuda")]], ONE_CORE
    )
    stage.note_lines(r"^(FAILED|ERROR) |\d+ (passed|failed|deselected|error)", output)
    return code == 0


def sanitizer(stage: Stage) -> bool:
    if not torch.cuda.is_available():
        stage.notes.append("no GPU: the tests ran without compute-sanitizer")
    pytest = [*PYTEST, "tests/kernels", "-m", "sanitizer", *stage.selected("triton or cuda")]
    tools = [["compute-sanitizer", "--tool", tool, "--error-exitcode", "86"] for tool in ("memcheck", "racecheck")]
    commands = [[*tool, *pytest] for tool in tools] if torch.cuda.is_available() else [pytest]
    # With PyTorch's caching allocator, an access past a tensor would land in memory that looks valid.
    finished = stage.run(commands, ONE_CORE | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"})
    for _, output in finished:
        stage.note_lines(r"^FAILED |SUMMARY|\d+ (passed|failed|deselected|error)", output, 5)
    return all(code == 0 for code, _ in finished)


def _benchmark(stage: Stage, tiers: str) -> bool:
    options = stage.options
    command = [*PYTEST, "benchmarks", "-m", tiers, "--benchmark-disable", *stage.selected(), f"--shared={stage.folder}"]
    command += [f"--against={options.against}", *(["--kernels"] if options.kernels else [])]
    command += [f"--compile-for={0.5 * (stage.deadline - time.monotonic()):.0f}"]  # The rest is for measuring.
    shards, clean = list(range(options.jobs)), True
    cases: dict[str, results.Record] = {}
    while shards and time.monotonic() < stage.deadline:
        finished = stage.run([[*command, "--shard", str(shard), str(options.jobs)] for shard in shards], ONE_CORE)
        codes = {shard: code for shard, (code, _) in zip(shards, finished, strict=True)}
        clean &= set(codes.values()) <= {PASSED, NO_TESTS}
        # A shard that a case brought down starts again with its remaining cases.
        shards = [shard for shard, code in codes.items() if code not in (PASSED, FAILED, NO_TESTS)]
        before, cases = cases, recorded_cases(stage.folder)
        if cases == before:
            break
    ceilings = stage.folder / "ceilings.json"
    stage.update = {"cases": cases, "ceilings": json.loads(ceilings.read_text()) if ceilings.exists() else {}}
    failed = sum(bool(results.faults(case)) for case in cases.values())
    stage.notes.append(f"{len(cases)} cases, {failed} failed" + (", more did not run" if shards else ""))
    return bool(cases) and clean


def model(stage: Stage) -> bool:
    figures = stage.folder / "model.json"
    [(code, output)] = stage.run(
        [[sys.executable, "-m", "benchmarks.model", "--steps", "200", "--out", str(figures)]], {}
    )
    if figures.exists():
        stage.update = {"model": json.loads(figures.read_text())}
    stage.note_lines(r"\S", output)
    return code == 0


# Each stage and its time limit in seconds.
STAGES: dict[str, tuple[Callable[[Stage], bool], int]] = {
    "tests": (tests, 120),
    "sanitizer": (sanitizer, 120),
    "benchmarks": (lambda stage: _benchmark(stage, "not sweep"), 140),
    "sweep": (lambda stage: _benchmark(stage, "sweep"), 90),
    "model": (model, 110),
}
UNTIMED = ("tests", "sanitizer")  # These measure nothing, so they share the GPU.


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"some of {', '.join(STAGES)}; all by default")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument("-k", default="", metavar="EXPRESSION", help="pytest's -k, for tests and benchmarks")
    parser.add_argument("--against", default="eager,compiled,peer", metavar="KINDS", help="'ours' runs no baseline")
    parser.add_argument("--kernels", action="store_true", help="also profile our calls, kernel by kernel")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 15), help="processes at a time")
    parser.add_argument("--limit", type=int, metavar="SECONDS", help="each stage's time limit")
    options = parser.parse_intermixed_args(arguments)
    if unknown := set(options.stages) - set(STAGES):
        parser.error(f"unknown stages {sorted(unknown)}: choose among {', '.join(STAGES)}")
    return options


def _run_stage(name: str, options: argparse.Namespace) -> tuple[Stage, bool, int]:
    """The finished stage, whether it passed, and its seconds."""
    function, limit = STAGES[name]
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        stage = Stage(options, Path(folder), start + (options.limit or limit))
        try:
            ok = function(stage)
        except (OSError, ValueError) as error:
            ok = False
            stage.notes.append(str(error))
    return stage, ok, round(time.monotonic() - start)


def _run_stages(options: argparse.Namespace) -> Iterator[tuple[str, tuple[Stage, bool, int]]]:
    names = options.stages or list(STAGES)
    together = [name for name in names if name in UNTIMED]
    with ThreadPoolExecutor() as pool:
        yield from zip(together, pool.map(lambda name: _run_stage(name, options), together), strict=True)
    yield from ((name, _run_stage(name, options)) for name in names if name not in UNTIMED)


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parse(arguments)
    path = options.out / "results.json"
    machine = describe(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    results.save(path, {"machine": machine})
    summary, passed = [f"{machine['name']}: {machine['versions']}"], True
    cases: dict[str, results.Record] = {}
    for name, (stage, ok, seconds) in _run_stages(options):
        results.save(path, stage.update | {"stages": {name: {"passed": ok, "seconds": seconds}}})
        summary += [f"{name}: {'passed' if ok else 'FAILED'} in {seconds} s", *(f"    {n}" for n in stage.notes)]
        cases |= stage.update.get("cases", {})
        passed &= ok

    with (options.out / "log.txt").open("a") as log:
        print("", *case_lines(cases, details=True), *summary, sep="\n", file=log)
    # Of the sweep, only what needs attention.
    shown = {
        name: case
        for name, case in cases.items()
        if case["tier"] != "sweep" or results.faults(case) or (results.speedup(case, "graph_ms") or 0) < 1
    }
    print(*(case_lines(shown) if shown else ()), *summary, sep="\n")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())

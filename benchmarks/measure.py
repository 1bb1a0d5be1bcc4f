"""Measures one case: agreement, time and memory."""

import contextlib
import dataclasses
from collections.abc import Collection
from typing import Any

import torch

import lasar_kernels
from benchmarks.cases import DTYPES, Case
from benchmarks.contenders import FP32_TOLERANCE, KINDS, Call, Contender, contenders, disagreement
from benchmarks.memory import extra_bytes
from benchmarks.problems.problem import Problem
from benchmarks.results import Record, fastest
from benchmarks.timing import Timed, graph_replay, interleaved_ms, keeping_onednn, kernel_times_us


@dataclasses.dataclass(frozen=True)
class Bench:
    device: torch.device
    kinds: Collection[str] = KINDS
    profile: bool = False

    def warm(self, case: Case) -> None:
        """Compile whatever `measure` will call. It is left to `measure` to report what fails."""
        with contextlib.suppress(Exception):
            for contender in self._contenders(case, case.build(self.device)):
                with contextlib.suppress(Exception), keeping_onednn():
                    contender.build()()
            if self.profile:  # The profiler's first start takes seconds.
                kernel_times_us(lambda: torch.ones(1, device=self.device), self.device)

    def measure(self, case: Case) -> tuple[Record, Call]:
        """The case's record, and our call. A baseline that cannot run is left out, with the reason."""
        problem = case.build(self.device)
        ours, *others = self._contenders(case, problem)
        with keeping_onednn():
            calls = {"ours": ours.build()}
            expected = calls["ours"]()
        tolerance = FP32_TOLERANCE if case.dtype == "fp32" else problem.bf16_tolerance
        rows: dict[str, dict[str, Any]] = {"ours": {"kind": "ours"}}
        for name, kind, build in others:
            rows[name] = {"kind": kind}
            try:
                with keeping_onednn():
                    call = build()
                    outputs = call()
            except Exception as error:
                rows[name]["skipped"] = summary(error)
                continue
            calls[name] = call
            if difference := disagreement(problem, expected, outputs, tolerance):
                rows[name]["disagrees"] = difference
            del outputs
        del expected

        seconds = (0.03 if self.device.type == "cuda" else 0.3) / (2 if case.tier in ("sweep", "dispatch") else 1)
        for name, ms in interleaved_ms(calls, self.device, seconds).items():
            rows[name]["ms"] = ms
        work = problem.forward + problem.backward if case.backward else problem.forward
        record = {
            "backend": lasar_kernels.backend_for(torch.empty(0, dtype=DTYPES[case.dtype], device=self.device)),
            **dataclasses.asdict(work),
            "dtype": case.dtype,
            "screened": problem.screened,
            "contenders": rows,
        }
        for name in filter(None, ["ours", fastest(record, "ms", "eager", "compiled")]):
            rows[name]["extra_bytes"] = extra_bytes(calls[name], self.device)
        if self.device.type == "cuda":
            self._time_graphs(calls, rows, seconds)
        if self.profile:
            record["kernels_us"] = kernel_times_us(calls["ours"], self.device)
        return record, calls["ours"]

    def _time_graphs(self, calls: dict[str, Call], rows: dict[str, dict[str, Any]], seconds: float) -> None:
        # A graph saves only the launches, so it cannot rescue a long call that is far behind.
        worthwhile = max(3 * sorted(rows[name]["ms"] for name in calls)[:2][-1], 3.0)
        replays: dict[str, Timed] = {}
        for name, call in calls.items():
            if name == "ours" or rows[name]["ms"] <= worthwhile:
                try:
                    replays[name] = graph_replay(call)
                except Exception as error:
                    rows[name]["no_graph"] = summary(error)
        if replays:
            for name, ms in interleaved_ms(replays, self.device, seconds).items():
                rows[name]["graph_ms"] = ms

    def _contenders(self, case: Case, problem: Problem) -> list[Contender]:
        left_out = {"sweep": {"peer"}, "dispatch": {"peer", "compiled"}}.get(case.tier, set())
        # Compiling takes most of a run. A CPU has no cores to spare for it, so its sweep compiles once for all sizes.
        on_cpu, sweep = self.device.type == "cpu", case.tier == "sweep"
        kinds = set(self.kinds) - left_out
        return contenders(problem, kinds, most_compiled=1 if on_cpu or sweep else 2, dynamic=on_cpu and sweep)


def summary(error: BaseException) -> str:
    """One line, without the file paths that a message may hold."""
    words = f"{type(error).__name__}: {error}".split()
    return " ".join(word for word in words if "/" not in word)[:200]

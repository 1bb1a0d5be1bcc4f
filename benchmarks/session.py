"""One process's part of a benchmark run.

Compiling is slow and timing needs the device alone, so a run may be split into shards: processes that compile side by
side and then take turns to measure. They share a folder that holds a lock, the ceilings and one file for each case.
"""

import contextlib
import dataclasses
import fcntl
import json
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import pytest
import torch

from benchmarks.cases import Case
from benchmarks.contenders import Call
from benchmarks.measure import Bench, summary
from benchmarks.results import Record
from benchmarks.roofline import measure_ceilings, share_of_roofline


class Session:
    def __init__(self, bench: Bench, folder: Path) -> None:
        self.bench, self.folder = bench, folder
        self.records: dict[str, Record] = {}
        self.ceilings: dict[str, float] = {}
        self._uncompiled: set[str] = set()

    @contextlib.contextmanager
    def turn(self, warm: Sequence[Case], compile_seconds: float) -> Iterator[None]:
        """Compile for the cases `warm`, then hold the device once no shard is compiling or measuring."""
        deadline = time.monotonic() + compile_seconds
        with (self.folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH)
            for case in warm:
                if time.monotonic() > deadline:
                    self._uncompiled.add(case.id)
                with self._blamed(case):
                    self._bench_for(case).warm(case)
                self._path(case).unlink()
                del self.records[case.id]
            fcntl.flock(lock, fcntl.LOCK_EX)
            shared = self.folder / "ceilings.json"
            if not shared.exists():
                shared.write_text(json.dumps(measure_ceilings(self.bench.device)))
            self.ceilings = json.loads(shared.read_text())
            yield

    def run(self, case: Case) -> tuple[Record, Call]:
        with self._blamed(case):
            measured, ours = self._bench_for(case).measure(case)
        measured["all_baselines"] = case.tier == "dispatch" or {"eager", "compiled"} <= set(self._bench_for(case).kinds)
        times = measured["contenders"]["ours"]
        share = share_of_roofline(measured, times.get("graph_ms", times["ms"]), self.ceilings)
        return self._write(case, **measured, roofline=share), ours

    def _bench_for(self, case: Case) -> Bench:
        if case.id in self._uncompiled:
            return dataclasses.replace(self.bench, kinds=set(self.bench.kinds) - {"compiled"})
        return self.bench

    @contextlib.contextmanager
    def _blamed(self, case: Case) -> Iterator[None]:
        """Whatever goes wrong inside, even a crash, stands in this case's record and no other."""
        self._write(case, error="the process died or ran out of time")
        try:
            yield
        except Exception as error:
            self._write(case, error=summary(error))
            raise
        finally:
            self._check_device(case)

    def _check_device(self, case: Case) -> None:
        try:
            torch.rand(1, device=self.bench.device).item()
            torch.cuda.empty_cache()  # Other shards need the memory.
        except RuntimeError as error:
            self._write(case, error=summary(error))
            pytest.exit(f"a fault in {case.id} has left this process without a device: {error}", returncode=3)

    def _write(self, case: Case, **fields: object) -> Record:
        names = ("tier", "op", "shape", "dtype", "backward", "target", "or_roofline", "and_roofline")
        self.records[case.id] = {name: getattr(case, name) for name in names} | fields
        self._path(case).write_text(json.dumps(self.records[case.id]))
        return self.records[case.id]

    def _path(self, case: Case) -> Path:
        return self.folder / f"{case.id}.case"


def recorded_cases(folder: Path) -> dict[str, Record]:
    return {path.stem: json.loads(path.read_text()) for path in sorted(folder.glob("*.case"))}

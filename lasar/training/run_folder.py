"""A run's folder, which one job holds at a time.

run.json             the format's version, and the settings that decide the weights
snapshots/000200/    the latest state to resume from, until the run ends
checkpoint/          the result; `checkpoint-N/` are those kept on the way
start/               the `tiny` preset, once its encoders are taught
features/            the feature cache
logs/                for TensorBoard
"""

import json
import shlex
import shutil
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from lasar.folders import PARTIAL, REPEAT, claim_or_resume, holding, read_json, write_json

FORMAT_VERSION = 1
RECORD = "run.json"
_TAUGHT_FROM = ("start", "model", "seed", "teaching_steps", "episodes")  # the settings that `start/` depends on
_WORKED_OUT = {"format_version", "start", "episodes", "episodes_an_update"}  # and not recorded as they are typed


class RunFolder:
    """Only the first process calls its methods."""

    def __init__(self, path: Path, settings: Mapping[str, Any]) -> None:
        self.path, self._settings = path, json.loads(json.dumps({"format_version": FORMAT_VERSION, **settings}))
        self.checkpoint, self.start, self.snapshots = path / "checkpoint", path / "start", path / "snapshots"
        self.features, self.logs, self._record = path / "features", path / "logs", path / RECORD
        self._held = ExitStack()

    def hold(self) -> None:
        """Refuse a folder that holds other work, or that another job is writing."""
        self._held.enter_context(holding(self._record))
        if self._record.exists():
            earlier, remedy = read_json(self._record), REPEAT
            if _is_of_a_run(earlier) and earlier != self._settings:
                if self.snapshots.exists() or any(self.path.glob("checkpoint*")):
                    remedy = self._remedy(earlier)
                else:
                    self._take_over(earlier)
            claim_or_resume(self._record, self._settings, remedy)

    def begin(self) -> None:
        """Record the settings, before anything else is written."""
        claim_or_resume(self._record, self._settings)

    def release(self) -> None:
        self._held.close()

    def snapshot(self, updates: int) -> Path:
        return self.snapshots / f"{updates:06d}"

    def tidy(self) -> Path | None:
        """Delete what a killed job left half written, and the snapshots that are outdone. Returns the one to resume."""
        snapshots = sorted(self.snapshots.glob("[0-9]" * 6 + "*"), key=lambda path: (len(path.name), path.name))
        latest = snapshots.pop() if snapshots and not self.checkpoint.exists() else None
        for stale in (*snapshots, *self.path.glob(f".*{PARTIAL}/"), *self.snapshots.glob(f".*{PARTIAL}/")):
            shutil.rmtree(stale)
        return latest

    def _remedy(self, earlier: Mapping[str, Any]) -> str:
        """What to type, where `--set` can do it. The user may never have chosen the value: a default can change."""
        keys = earlier.keys() | self._settings.keys()
        changed = {key for key in keys if earlier.get(key) != self._settings.get(key)}
        if not changed <= earlier.keys() - _WORKED_OUT:
            return REPEAT
        return "add " + shlex.join(["--set", *(f"{key}={earlier[key]!r}" for key in sorted(changed))])

    def _take_over(self, earlier: Mapping[str, Any]) -> None:
        """A run that failed before its first snapshot, say for lack of memory, may start again with other settings."""
        if (
            self._settings["start"] == "tiny"
            and self.start.exists()
            and _teaching(earlier) != _teaching(self._settings)
        ):
            self.tidy()
            self.start.rename(self.path / f".start{PARTIAL}")  # so that it goes whole, at the next `tidy`
        write_json(self._record, self._settings)


def _is_of_a_run(record: Any) -> bool:
    """Other programs write a run.json too."""
    return isinstance(record, dict) and record.keys() >= _WORKED_OUT and record["format_version"] == FORMAT_VERSION


def _teaching(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key.partition(".")[0] in _TAUGHT_FROM}

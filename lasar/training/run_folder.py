"""A run's folder, which one job holds at a time.

run.json             the format's version, and the settings that decide the weights
snapshots/000200/    the latest state to resume from, until the run ends
checkpoint/          the result; `checkpoint-N/` are those kept on the way
start/               the `tiny` preset, once its encoders are taught
features/            the feature cache
logs/                for TensorBoard
"""

import json
import shutil
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from lasar.folders import PARTIAL, claim_or_resume, holding, read_json, write_json

FORMAT_VERSION = 1
RECORD = "run.json"
_TAUGHT_FROM = ("start", "model", "seed", "teaching_steps", "episodes")  # the settings that `start/` depends on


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
            if not (self.snapshots.exists() or any(self.path.glob("checkpoint*"))):
                self._take_over(read_json(self._record))
            self.begin()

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

    def _take_over(self, earlier: Any) -> None:
        """A run that failed before its first snapshot, say for lack of memory, may start again with other settings."""
        if not (isinstance(earlier, dict) and "episodes_an_update" in earlier):
            return  # somebody else's run.json
        if earlier.get("format_version") != FORMAT_VERSION or earlier == self._settings:
            return
        if (
            self._settings["start"] == "tiny"
            and self.start.exists()
            and _teaching(earlier) != _teaching(self._settings)
        ):
            self.tidy()
            self.start.rename(self.path / f".start{PARTIAL}")  # so that it goes whole, at the next `tidy`
        write_json(self._record, self._settings)


def _teaching(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key.partition(".")[0] in _TAUGHT_FROM}

"""A run's folder, which one job holds at a time.

run.json             the format's version, and the settings that decide the weights
snapshots/000200/    the latest state to resume from, until the run ends
checkpoint/          the result; `checkpoint-N/` are those kept on the way
start/               the `tiny` preset, once its encoders are taught
features/            the feature cache
logs/                for TensorBoard
"""

import shutil
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from lasar.folders import PARTIAL, claim_or_resume, holding

FORMAT_VERSION = 1


class RunFolder:
    """Only the first process calls its methods."""

    def __init__(self, path: Path, settings: Mapping[str, Any]) -> None:
        self.path, self._settings = path, {"format_version": FORMAT_VERSION, **settings}
        self.checkpoint, self.start, self.snapshots = path / "checkpoint", path / "start", path / "snapshots"
        self.features, self.logs, self._record = path / "features", path / "logs", path / "run.json"
        self._held = ExitStack()

    def hold(self) -> None:
        """Refuse a folder that holds anything but this run, or that another job is writing."""
        self._held.enter_context(holding(self._record))
        if self._record.exists():
            self.begin()

    def begin(self) -> None:
        """From here on, the folder is this run's. Until then, a mistake in the settings costs nothing."""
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

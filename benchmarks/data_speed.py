"""The time and memory of `lasar data` and `lasar eval`, as whole commands, at several sizes."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from lasar.mindcraft.store import Store

READ_EPISODES = 100


def run(*arguments: object) -> tuple[float, str]:
    """The command's seconds from start to exit, and a line of its costs."""
    command, started = [sys.executable, "-m", "lasar.cli", *map(str, arguments)], time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        sys.exit(f"{' '.join(command)} failed")
    seconds, megabytes = time.perf_counter() - started, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    cpu = usage.ru_utime + usage.ru_stime
    return seconds, f"{seconds:.1f} s, {cpu:.1f} s of CPU, {megabytes:.0f} MB in the largest process"


def time_data(out: Path, episodes: int, options: list[str]) -> None:
    seconds, costs = run("data", "--out", out, "--episodes", episodes, "--image-size", 64, *options)
    started = time.perf_counter()
    store = Store(out)
    opened = time.perf_counter()
    read = sum(len(store.frames(index)) for index in range(min(READ_EPISODES, len(store))))
    rate = read / (time.perf_counter() - opened)
    frames, size = sum(entry.steps for entry in store.entries), sum(file.stat().st_size for file in out.rglob("*.zip"))
    print(f"data, {episodes:,} episodes: {frames / seconds:,.0f} frames/s, {costs}")
    print(f"  {frames:,} frames in {size / 1e6:,.0f} MB; opens in {opened - started:.3f} s; reads {rate:,.0f} frames/s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to the command.", allow_abbrev=False)
    parser.add_argument("--episodes", type=int, nargs="+", default=[1000, 10_000], metavar="N")
    parser.add_argument("--eval", type=Path, metavar="CHECKPOINT", help="time `lasar eval` of this, not `lasar data`")
    ours, options = parser.parse_known_args()
    for episodes in ours.episodes:
        with tempfile.TemporaryDirectory() as out:
            if ours.eval:
                _, costs = run("eval", ours.eval, "--out", out, "--episodes", episodes, *options)
                print(f"eval, {episodes:,} episodes: {costs}")
            else:
                time_data(Path(out), episodes, options)


if __name__ == "__main__":
    main()

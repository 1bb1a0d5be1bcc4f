"""Interleaved timing: wall clock on the CPU, events on CUDA."""

import contextlib
import math
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping

import torch

SHORTEST_SAMPLE_MS = 2.0
FEWEST_ROUNDS, MOST_ROUNDS = 3, 25

Timed = Callable[[], object]


@contextlib.contextmanager
def keeping_onednn() -> Iterator[None]:
    """Fail if oneDNN ends up off, and turn it on again.

    After one failed product PyTorch turns it off for the whole process, which makes baselines many times slower.
    """
    try:
        yield
        if not torch.backends.mkldnn.enabled:
            raise RuntimeError("oneDNN is off, as PyTorch leaves it after a failed product, so times would be unfair")
    finally:
        torch.backends.mkldnn.enabled = True  # type: ignore[assignment]


@keeping_onednn()
def sample_ms(call: Timed, device: torch.device, repeats: int = 1) -> float:
    """The mean time of calls made back to back."""
    if device.type != "cuda":
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        return 1e3 * (time.perf_counter() - start) / repeats
    begin, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda.synchronize()
    begin.record()
    for _ in range(repeats):
        call()
    end.record()
    end.synchronize()
    return begin.elapsed_time(end) / repeats


def interleaved_ms(calls: Mapping[str, Timed], device: torch.device, seconds: float) -> dict[str, float]:
    """The median time of each call, which must be warm. They take turns, so that drift falls on all alike.

    The two fastest run in every round. One that is far behind stops when it has used `seconds`.
    """
    first = {name: sample_ms(call, device) for name, call in calls.items()}
    repeats = {name: math.ceil(SHORTEST_SAMPLE_MS / max(ms, 1e-3)) for name, ms in first.items()}
    pace = sorted(first.values())[:2][-1]
    rounds = min(max(int(1e3 * seconds / max(pace, SHORTEST_SAMPLE_MS)), FEWEST_ROUNDS), MOST_ROUNDS)
    samples = {name: [ms] for name, ms in first.items()}
    order = list(calls)
    for _ in range(rounds - 1):
        order.reverse()  # Nobody always inherits the same neighbour's cache.
        for name in order:
            if min(samples[name]) <= 1.5 * pace or sum(samples[name]) * repeats[name] < 1e3 * seconds:
                samples[name].append(sample_ms(calls[name], device, repeats[name]))
    return {name: statistics.median_low(times) for name, times in samples.items()}


def graph_replay(call: Timed) -> Timed:
    """Capture `call` in a CUDA graph, on the current stream, which must not be the default one."""
    # A failed capture can spoil the process, so first make sure that the call never waits for the device.
    torch.cuda.set_sync_debug_mode("error")
    try:
        call()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    try:
        call()
    finally:
        graph.capture_end()
    graph.replay()
    return graph.replay


def kernel_times_us(call: Timed, device: torch.device, repeats: int = 3) -> dict[str, float]:
    """Where one call's time goes: by kernel on CUDA, by operator on the CPU."""
    activity = torch.profiler.ProfilerActivity.CUDA if device.type == "cuda" else torch.profiler.ProfilerActivity.CPU
    with torch.profiler.profile(activities=[activity]) as profile:
        sample_ms(call, device, repeats)
    times: Counter[str] = Counter()
    for event in profile.key_averages():
        total = event.self_device_time_total if device.type == "cuda" else event.self_cpu_time_total
        if total:
            name = event.key.replace("at::native::", "").removeprefix("void ")[:70]
            times[f"{name} ×{event.count / repeats:g}"] += total / repeats
    return dict(times.most_common())

"""The report's charts, as SVG."""

import io
import math
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.figure import Figure

from lasar.evaluation.outcomes import Rollout

Curves = Mapping[str, Sequence[tuple[float, float]]]

INK = "#2563c9"
MAX_POINTS = 1500
MAX_ROOMS, MAX_LABEL = 19, 24  # a scan has more kinds of room than there are colours to tell apart


def draw_curves(curves: Curves) -> bytes:
    """One panel for each series of (step, value)."""
    columns = min(len(curves), 4)
    rows = math.ceil(len(curves) / columns)
    figure = Figure(figsize=(2.8 * columns, 2 * rows), layout="constrained")
    for index, (name, points) in enumerate(curves.items(), start=1):
        axes = figure.add_subplot(rows, columns, index)
        axes.plot(*zip(*points, strict=True), color=INK, linewidth=1, marker="." if len(points) < 20 else "")
        axes.set_title(name, fontsize=10, parse_math=False)
        axes.set_xlabel("step", fontsize=8)
    return _svg(figure)


def draw_atlas_usage(counts: Sequence[float]) -> bytes:
    """Each code's share of the hard assignments, most used first, with their perplexity."""
    shares = np.sort(np.array(counts, float))[::-1] / sum(counts)
    used = shares[shares > 0]
    figure = Figure(figsize=(5.6, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="code, by rank", ylabel="share of assignments (%)")
    axes.stairs(100 * shares, fill=True, color=INK)
    perplexity = np.exp(-(used * np.log(used)).sum())
    axes.set_title(f"Atlas: {len(used)} of {len(shares)} codes used, perplexity {perplexity:.0f}", fontsize=10)
    return _svg(figure)


def draw_cognitive_maps(rollouts: Sequence[Rollout]) -> bytes:
    """The first two principal components of m_t, coloured by the room that the agent stood in."""
    samples = [
        (cognitive_map, rollout.episode.scene.regions[region].name)
        for rollout in rollouts
        for cognitive_map, region in zip(rollout.cognitive_maps, rollout.episode.regions, strict=False)
        if region >= 0 and np.isfinite(cognitive_map).all()
    ]
    samples = samples[:: len(samples) // MAX_POINTS + 1]
    figure = Figure(figsize=(5.6, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="first principal component", ylabel="second principal component")
    title = "Cognitive maps, by the room that the agent is in"
    if len(samples) > 1:
        maps, rooms = map(np.array, zip(*samples, strict=True))
        named = [room for room, _ in Counter(filter(None, rooms)).most_common(MAX_ROOMS)]
        rooms = np.where(np.isin(rooms, named), rooms, "other")
        size = np.linalg.norm(maps) or 1.0
        maps -= maps.mean(0)
        # The axes fit any spread, so maps that hardly vary could pass for rich ones.
        title += f"\nThey vary by {100 * np.linalg.norm(maps) / size:.2f}% of their size"
        points = maps @ np.linalg.svd(maps, full_matrices=False).Vh[:2].T
        for index, room in enumerate(np.unique(rooms)):
            colour = colormaps["tab20"](2 * index % 20 + index // 10 % 2)
            x, y = points[rooms == room].T
            axes.scatter(x, y, s=7, color=colour, linewidths=0, label=room[:MAX_LABEL])
        for label in figure.legend(loc="outside right center", fontsize=8, frameon=False, markerscale=2).get_texts():
            label.set_parse_math(False)
    axes.set_title(title, fontsize=10)
    return _svg(figure)


def _svg(figure: Figure) -> bytes:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(labelsize=8)
    buffer = io.BytesIO()
    with rc_context({"svg.hashsalt": "lasar"}):  # with no date and no random ids, a chart's bytes can be repeated
        figure.savefig(buffer, format="svg", metadata={"Date": None})
    return buffer.getvalue()

"""One self-contained HTML page for a run."""

import base64
import io
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from lasar.evaluation.charts import Curves, draw_atlas_usage, draw_cognitive_maps, draw_curves
from lasar.evaluation.metrics import Scores, is_success
from lasar.evaluation.outcomes import Rollout
from lasar.evaluation.protocol import METRES
from lasar.evaluation.replays import choose_replays, ending, floor_plan, shrink
from lasar.evaluation.tables import CONTENDERS, TABLES, contenders_of
from lasar.folders import atomically

MAX_LOSSLESS_PIXELS = 128  # a side; a smaller frame is shown enlarged, where any loss would show


def write_report(
    path: str | Path,
    metrics: Scores,
    rollouts: Sequence[Rollout],
    *,
    curves: Curves | None = None,
    atlas_usage: Sequence[float] = (),
    facts: Mapping[str, object] | None = None,
) -> None:
    """Writes the scores of `compare`, charts, and the first few successes and failures that have frames.

    `curves` holds (step, value) series by name, `atlas_usage` a count for each code (by default the rollouts' own),
    and `facts` anything else worth stating about the run. All text is escaped.
    """
    contenders = contenders_of(metrics)
    tables = [
        (title, rows, {name: scores for name, scores in contenders.items() if rows[0][0] in scores})
        for title, rows in TABLES.items()
    ]
    memory_charts = {}
    if not len(atlas_usage):
        atlas_usage = list(map(sum, zip(*filter(None, (rollout.atlas_usage for rollout in rollouts)), strict=True)))
    if sum(atlas_usage):
        memory_charts["Atlas usage"] = draw_atlas_usage(atlas_usage)
    if any(rollout.cognitive_maps for rollout in rollouts):
        memory_charts["Cognitive maps"] = draw_cognitive_maps(rollouts)
    replays = choose_replays([rollout for rollout in rollouts if len(rollout.episode.frames)])

    templates = Environment(loader=PackageLoader("lasar.evaluation", "."), autoescape=True, undefined=StrictUndefined)
    templates.filters["base64"] = _base64
    page = templates.get_template("report.html").render(
        episodes=metrics["agent"]["episodes"],
        facts=facts or {},
        tables=tables,
        measured={key for scores in contenders.values() for key in scores},
        metres=METRES,
        glossary={name: CONTENDERS[name] for name in contenders if name in CONTENDERS},
        training_chart=draw_curves(curves) if curves else None,
        memory_charts=memory_charts,
        replays=[_replay(rollout) for rollout in replays],
    )
    with atomically(Path(path).expanduser()) as partial:
        partial.write_text(page, encoding="utf-8")


def _replay(rollout: Rollout) -> dict[str, Any]:
    episode = rollout.episode
    steps = [
        {
            "frame": _base64(_webp(shrink(frame))),
            "x": round(pose.position[0], 2),
            "z": round(pose.position[2], 2),
            "yaw": round(math.degrees(pose.yaw)),
            "action": action.name.lower().replace("_", " "),
        }
        for frame, pose, action in zip(episode.frames, episode.poses, episode.actions, strict=False)
    ]
    return {
        "task": episode.task,
        "plan": floor_plan(episode),
        "is_success": is_success(rollout),
        "ending": ending(rollout),
        "answers": rollout.answers,
        "steps": steps,
    }


def _webp(picture: Image.Image) -> bytes:
    buffer = io.BytesIO()
    picture.save(buffer, "WEBP", lossless=max(picture.size) <= MAX_LOSSLESS_PIXELS, quality=60)
    return buffer.getvalue()


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()

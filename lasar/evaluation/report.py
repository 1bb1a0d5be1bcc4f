"""One self-contained HTML page for a run."""

import base64
import io
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from lasar.evaluation.charts import Curves, draw_atlas_usage, draw_cognitive_maps, draw_curves
from lasar.evaluation.metrics import Scores, is_success
from lasar.evaluation.outcomes import Rollout
from lasar.mindcraft import QueryType

REPLAYS_PER_OUTCOME = 4

# Each table's rows: the metric's key, its name and what it means.
TABLES = {
    "Navigation": [
        ("sr", "SR", "stopped within 3 m of the goal"),
        ("spl", "SPL", "success, weighted by path length"),
        ("os", "OS", "came within 3 m"),
        ("ndtw", "nDTW", "fidelity to the route"),
        ("sdtw", "SDTW", "nDTW of successes"),
        ("ne", "NE", "metres from the goal; lower is better"),
    ],
    "Questions": [
        ("qa_acc", "QA-Acc", "correct answers"),
        *((f"qa_acc_{kind}", kind.value, kind.name.lower().replace("_", " ")) for kind in QueryType),
        ("qa_acc_held_out", "QA-Acc, held out", "in wordings never trained on"),
        ("gca", "GCA", "QA-Acc in successful episodes"),
        ("cmc", "CMC", "two wordings agree; any constant answer scores 100"),
        ("cmc_held_out", "CMC, held out", "one of the two was never trained on"),
        ("sr_at_wa", "SR@WA", "SR in episodes with a wrong answer"),
    ],
}


def write_report(
    path: str | Path,
    metrics: Scores,
    rollouts: Sequence[Rollout],
    *,
    curves: Curves | None = None,
    atlas_usage: Sequence[float] = (),
    facts: Mapping[str, object] | None = None,
) -> None:
    """Writes the scores of `compare`, charts, and the first few successes and failures to replay.

    `curves` holds (step, value) series by name, `atlas_usage` a count for each code, and `facts` anything else
    worth stating about the run. All text is escaped.
    """
    contenders = {"agent": metrics["agent"], **metrics["baselines"], "expert": metrics["expert"]}
    tables = {
        title: {name: scores for name, scores in contenders.items() if rows[0][0] in scores}
        for title, rows in TABLES.items()
    }
    memory_charts = {}
    if sum(atlas_usage):
        memory_charts["Atlas usage"] = draw_atlas_usage(atlas_usage)
    if any(rollout.cognitive_maps for rollout in rollouts):
        memory_charts["Cognitive maps"] = draw_cognitive_maps(rollouts)
    successes = [rollout for rollout in rollouts if is_success(rollout)][:REPLAYS_PER_OUTCOME]
    failures = [rollout for rollout in rollouts if not is_success(rollout)][:REPLAYS_PER_OUTCOME]

    templates = Environment(loader=PackageLoader("lasar.evaluation", "."), autoescape=True, undefined=StrictUndefined)
    templates.filters["base64"] = _base64
    page = templates.get_template("report.html").render(
        episodes=metrics["agent"]["episodes"],
        facts=facts or {},
        tables=tables,
        rows=TABLES,
        training_chart=draw_curves(curves) if curves else None,
        memory_charts=memory_charts,
        replays=[_replay(rollout) for rollout in successes + failures],
    )
    Path(path).write_text(page, encoding="utf-8")


def _replay(rollout: Rollout) -> dict[str, Any]:
    episode = rollout.episode
    corners = np.array([corner[::2] for room in episode.scene.regions for corner in (room.low, room.high)])
    steps = [
        {
            "frame": _base64(_png(frame)),
            "x": round(pose.position[0], 2),
            "z": round(pose.position[2], 2),
            "yaw": round(math.degrees(pose.yaw)),
            "action": action.name.lower().replace("_", " "),
        }
        for frame, pose, action in zip(episode.frames, episode.poses, episode.actions, strict=False)
    ]
    return {
        "task": episode.task,
        "scene": episode.scene,
        "is_success": is_success(rollout),
        "error": rollout.distances[-1],
        "answers": rollout.answers,
        "bounds": [*(corners.min(0) - 0.2), *(np.ptp(corners, axis=0) + 0.4)],
        "steps": steps,
    }


def _png(frame: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(frame).save(buffer, "PNG")
    return buffer.getvalue()


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()

"""The names and meanings of metrics and contenders, and a table of scores for a terminal."""

from rich import box
from rich.console import Console
from rich.table import Table

from lasar.evaluation.metrics import Scores
from lasar.mindcraft import QueryType
from lasar.mindcraft.queries import RETROSPECTIVE

# Each table's rows: the metric's key, its name and what it means.
TABLES = {
    "Navigation": [
        ("sr", "SR", "stopped within 3 m of the goal"),
        ("spl", "SPL", "success, weighted by path length"),
        ("os", "OS", "came within 3 m"),
        ("ndtw", "nDTW", "fidelity to the route"),
        ("sdtw", "SDTW", "nDTW of successes"),
        ("ne", "NE", "metres from the goal; lower is better"),
        ("path_length", "Path length", "metres walked"),
    ],
    "Questions": [
        ("qa_acc", "QA-Acc", "correct answers"),
        ("qa_acc_held_out", "QA-Acc, held out", "in wordings never trained on"),
        *((f"qa_acc_{kind}", kind.value, kind.name.lower().replace("_", " ")) for kind in QueryType),
        *(
            (f"qa_acc_{kind}_no_recall", f"{kind}, no recall", "with no past frames to look at")
            for kind in RETROSPECTIVE
        ),
        ("gca", "GCA", "QA-Acc in successful episodes"),
        ("cmc", "CMC", "two wordings agree; any constant answer scores 100"),
        ("cmc_held_out", "CMC, held out", "one of the two was never trained on"),
        ("sr_at_wa", "SR@WA", "SR in episodes with a wrong answer"),
    ],
}
HEADLINES = "sr", "spl", "ndtw", "qa_acc", "gca", "cmc", "sr_at_wa"

CONTENDERS = {
    "random": "draws actions at training's frequencies, and stops after a training episode's mean length",
    "forward": "walks straight for a training route's mean distance, and stops",
    "common_answer": "gives each of the agent's questions its most common answer in training",
    "instruction_only": "answers the agent's questions from the instruction and the step's number",
    "no_images": "an agent that was trained without images, on its own path",
    "no_images_same_questions": "the same, led along the agent's path and asked the agent's questions",
    "expert": "knows the map and the goal: the ceiling for navigation",
}


def contenders_of(metrics: Scores) -> dict[str, Scores]:
    return {"agent": metrics["agent"], **metrics["baselines"], "expert": metrics["expert"]}


def print_scores(metrics: Scores, console: Console | None = None, where: str = "") -> None:
    """The headline metrics, a contender a row. `where` ends the title."""
    title = f"{metrics['agent']['episodes']} episodes{where} (%)"
    table = Table("", title=title, box=box.SIMPLE_HEAD, collapse_padding=True)
    names = {key: name for rows in TABLES.values() for key, name, _ in rows}
    for key in HEADLINES:
        table.add_column(names[key], justify="right", no_wrap=True)
    for name, scores in contenders_of(metrics).items():
        label = f"blind: {name.replace('_', ' ')}" if name in metrics["baselines"] else name
        cells = (f"{100 * scores[key]:.1f}" if key in scores else "" for key in HEADLINES)
        table.add_row(label, *cells, style="bold" if name == "agent" else None)
    (console or Console()).print(table)

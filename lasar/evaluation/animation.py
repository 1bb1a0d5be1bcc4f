"""One replay as an animated image, for a README or a talk."""

import math
from pathlib import Path

import numpy as np
from matplotlib.font_manager import findfont
from PIL import Image, ImageDraw, ImageFont, ImageOps

from lasar.evaluation.metrics import is_success
from lasar.evaluation.outcomes import Answer, Rollout
from lasar.evaluation.replays import AGENT, EXPERT, GOAL, FloorPlan, ending, floor_plan
from lasar.folders import atomically
from lasar.worlds import Point

PANEL, GAP, LINE = 320, 12, 20  # pixels: the camera's side, the margins, and a line of text
WIDTH = 800
MAX_PICTURES = 150  # all are in memory at once, so a longer walk skips steps
INK, RIGHT, WRONG = "#1d2430", "#11733a", "#b42318"
STEP_MS, ANSWER_MS, END_MS = 140, 1400, 4000
ARROW = (0.45, 0.0), (0.38, 2.3), (0.1, math.pi), (0.38, -2.3)  # metres and radians from the agent's pose

Line = tuple[str, str]  # text and its colour


def save_replay(path: str | Path, rollout: Rollout) -> None:
    """Writes an animated WebP: the instruction, the camera, the path, and each question as it is asked."""
    path, episode = Path(path), rollout.episode
    if not len(episode.frames):
        raise ValueError(f"The rollout of {episode.task.id} has no frames: `render_again` gives them back.")
    font = ImageFont.truetype(findfont("DejaVu Sans"), 14)
    heading = [(line, INK) for line in _wrap(episode.instruction, font)]
    asked = [answer for answer in rollout.answers if answer.question == answer.query.question]
    script = [(answer.query.step, line) for answer in asked for line in _exchange(answer, font)]
    if rollout.distances:
        verdict, colour = ("Success", RIGHT) if is_success(rollout) else ("Failure", WRONG)
        script.append((len(episode.frames) - 1, (f"{verdict}: {ending(rollout)}", colour)))

    top = 2 * GAP + LINE * len(heading)
    page = Image.new("RGB", (WIDTH, top + PANEL + 2 * GAP + LINE * len(script)), "white")
    plan = _Plan(page, floor_plan(episode), left=PANEL + 2 * GAP, top=top)
    _write(page, GAP, heading, font)
    plan.draw_route(episode.task.reference, episode.task.goal)

    pictures, durations = [], []
    pauses, stride = {due for due, _ in script} | {len(episode.frames) - 1}, -(-len(episode.frames) // MAX_PICTURES)
    for step, (frame, pose) in enumerate(zip(episode.frames, episode.poses, strict=False)):
        plan.draw_line([before.position for before in episode.poses[max(0, step - 1) : step + 1]], AGENT, 3)
        if step % stride and step not in pauses:
            continue
        page.paste(ImageOps.pad(Image.fromarray(frame), (PANEL, PANEL), Image.Resampling.NEAREST, "white"), (GAP, top))
        pictures.append(picture := page.copy())
        arrow = [plan.at(pose._replace(yaw=pose.yaw + angle).ahead(metres)) for metres, angle in ARROW]
        ImageDraw.Draw(picture).polygon(arrow, AGENT, "white")
        _write(picture, top + PANEL + GAP, [line for due, line in script if due <= step], font)
        durations.append(ANSWER_MS if step in pauses else STEP_MS)
    durations[-1] = END_MS
    with atomically(path) as partial:
        pictures[0].save(
            partial, "WEBP", save_all=True, append_images=pictures[1:], duration=durations, loop=0, lossless=True
        )


class _Plan:
    """Draws a floor plan in the rest of a page's width."""

    def __init__(self, page: Image.Image, plan: FloorPlan, *, left: int, top: int) -> None:
        self._pen = pen = ImageDraw.Draw(page)
        low, high, room = np.array(plan.bounds[:2]), np.array(plan.bounds[2:4]), np.array((WIDTH - GAP - left, PANEL))
        self._scale = (room / (high - low)).min()
        self._origin = (left, top) + room / 2 - self._scale * (low + high) / 2
        for boxes, outline in ((plan.rooms, None), (plan.walls, None), (plan.objects, EXPERT)):
            for x0, z0, x1, z1, fill, _ in boxes:
                pen.rectangle([self.at((x0, 0, z0)), self.at((x1, 0, z1))], fill, outline)
        font = ImageFont.truetype(findfont("DejaVu Sans"), 11)
        for x0, z0, x1, z1, _, name in plan.rooms:
            pen.text(self.at(((x0 + x1) / 2, 0, (z0 + z1) / 2)), name, EXPERT, font, "mm")

    def at(self, point: Point) -> tuple[float, float]:
        x, y = self._origin + self._scale * np.array(point[::2])
        return x, y

    def draw_line(self, points: list[Point], colour: str, width: int) -> None:
        self._pen.line(list(map(self.at, points)), colour, width)

    def draw_route(self, reference: tuple[Point, ...], goal: Point | None) -> None:
        for point in reference:
            self._pen.circle(self.at(point), 1, EXPERT)
        if goal:
            self._pen.circle(self.at(goal), 8, outline=GOAL, width=3)


def _exchange(answer: Answer, font: ImageFont.FreeTypeFont) -> list[Line]:
    mark = "✓" if answer.is_correct else f"✗ ({answer.query.answer})"
    lines = _wrap(f"{answer.question}  →  {answer.text} {mark}", font)
    return [(line, INK if answer.is_correct else WRONG) for line in lines]


def _wrap(text: str, font: ImageFont.FreeTypeFont) -> list[str]:
    lines: list[str] = []
    for word in text.split():
        if lines and font.getlength(f"{lines[-1]} {word}") <= WIDTH - 2 * GAP:
            lines[-1] += f" {word}"
        else:
            lines.append(word)
    return lines


def _write(page: Image.Image, top: int, lines: list[Line], font: ImageFont.FreeTypeFont) -> None:
    for row, (text, colour) in enumerate(lines):
        ImageDraw.Draw(page).text((GAP, top + LINE * row), text, colour, font)

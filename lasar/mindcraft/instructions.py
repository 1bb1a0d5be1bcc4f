"""Instructions for a route: room by room, which way to turn, a landmark, and the room that comes next."""

import itertools
import math
from random import Random

from lasar.worlds import Pose, Simulator

# The upper bound of a turn in degrees, and its wordings.
TURNS = (
    (20, ("go straight", "head straight", "go straight ahead")),
    (55, ("bear {side}", "veer {side}", "turn slightly {side}")),
    (125, ("turn {side}", "take a {side}", "go {side}")),
    (180, ("turn around to the {side}", "turn sharply {side}")),
)
FIRST_LEGS = (
    "{turn} and enter the {next}.",
    "{turn} and walk into the {next}.",
    "{turn} and leave the {room} for the {next}.",
    "{turn}, then go through the door to the {next}.",
)
MIDDLE_LEGS = (
    "{turn}, pass the {landmark} and enter the {next}.",
    "{turn} and walk past the {landmark} into the {next}.",
    "{turn} and go by the {landmark} to the {next}.",
    "{turn}, cross the {room} with the {landmark} and go into the {next}.",
)
LAST_LEGS = (
    "{turn} and stop at the {landmark}.",
    "{turn} and wait by the {landmark}.",
    "{turn}, walk to the {landmark} and stop.",
    "{turn} and stop in front of the {landmark}.",
)


def split_by_room(simulator: Simulator, poses: list[Pose]) -> list[tuple[int, list[Pose]]]:
    """The legs of a walk: each region in turn, with the poses in it."""
    legs = itertools.groupby(poses, lambda pose: simulator.region_at(pose.position))
    return [(region, list(leg)) for region, leg in legs]


def pick_landmark(simulator: Simulator, region: int, leg: list[Pose]) -> int | None:
    """The object of a room that a leg passes nearest to, among those that come before the camera."""
    half_view = math.radians(simulator.embodiment.horizontal_fov) / 2
    distances = {
        index: min(math.dist(pose.position[::2], thing.centre[::2]) for pose in leg)
        for index, thing in enumerate(simulator.scene.objects)
        if thing.region == region and any(abs(pose.bearing(thing.centre)) < half_view for pose in leg)
    }
    return min(distances, key=distances.__getitem__, default=None)


def write_instruction(
    simulator: Simulator, legs: list[tuple[int, list[Pose]]], landmarks: list[int], random: Random
) -> str:
    """One sentence a leg. `landmarks` holds an object for each leg but the first; the last one is the goal."""
    scene, sentences = simulator.scene, []
    for index, (region, leg) in enumerate(legs):
        is_last = index == len(legs) - 1
        bearing = math.degrees(leg[0].bearing(leg[-1].position if is_last else legs[index + 1][1][0].position))
        wordings = next(wordings for bound, wordings in TURNS if abs(bearing) <= bound)
        words = {
            "turn": random.choice(wordings).format(side="left" if bearing > 0 else "right"),
            "room": scene.regions[region].name,
        }
        if index:
            thing = scene.objects[landmarks[index - 1]]
            words["landmark"] = f"{thing.colour} {thing.category}" if thing.colour else thing.category
        if not is_last:
            words["next"] = scene.regions[legs[index + 1][0]].name
        forms = LAST_LEGS if is_last else MIDDLE_LEGS if index else FIRST_LEGS
        sentences.append(random.choice(forms).format(**words).capitalize())
    return " ".join(sentences)

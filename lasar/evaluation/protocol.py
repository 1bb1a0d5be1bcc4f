"""What every evaluation holds to, whatever it drives."""

from lasar.embodiment import Embodiment

QUESTIONS = 6  # at most, an episode
METRES = "ne", "path_length"  # every other metric is a fraction


def require_same_body(agent: Embodiment, other: Embodiment, whose: str) -> None:
    if differences := agent.differences(other):
        raise ValueError(f"The agent's embodiment is not {whose}: {differences}.")

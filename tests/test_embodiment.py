import math

import pytest

from lasar import Embodiment


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("step_length", 0),
        ("step_length", "0.25"),
        ("radius", -0.1),
        ("height", math.inf),
        ("camera_height", math.nan),
        ("turn_angle", 360),
        ("horizontal_fov", 180),
        ("image_height", 224.5),
        ("image_width", True),
        ("image_width", 10**6),
        ("can_look", "no"),
    ],
)
def test_an_impossible_body_is_refused_by_name(name, value):
    with pytest.raises(ValueError, match=f"{name} must be .* got {value!r}"):
        Embodiment(**{name: value})


def test_whole_numbers_serve_as_lengths_and_angles():
    assert Embodiment(step_length=1, turn_angle=30) == Embodiment(step_length=1.0, turn_angle=30.0)

"""What the tests of scans and of benchmark files share."""

import os
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import pytest

from lasar.mindcraft.vlnce import BODIES

needs_habitat = pytest.mark.skipif(
    not find_spec("habitat_sim"), reason="habitat-sim is not installed; docs/benchmarks.md says how to get it"
)


def small(benchmark, height=48, width=64):
    return replace(BODIES[benchmark], image_height=height, image_width=width)


def real_file(name):
    if "LASAR_TEST_DATA" not in os.environ:
        pytest.skip("LASAR_TEST_DATA does not name a folder of real benchmark files")
    return Path(os.environ["LASAR_TEST_DATA"], "r2r_ce", name)

"""The quick examples run, and each asserts its own result."""

import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("name", ["video_memory", "vq_bottleneck", "retrieval_hard_negatives"])
def test_example(name, capsys):
    if name == "vq_bottleneck":
        pytest.importorskip("skimage")
    runpy.run_path(str(EXAMPLES / f"{name}.py"))
    assert capsys.readouterr().out

import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from joblib.externals.loky.process_executor import TerminatedWorkerError

import lasar_kernels
from lasar import doctor
from lasar.cli import main

AGENT_EXTRA = ("numba", "numpy", "PIL", "rich", "safetensors", "scipy", "tokenizers", "transformers")


def lasar_without(modules, *arguments, cwd):
    """Runs the command in a new process, in which `modules` cannot be imported."""
    script = (
        f"import sys; sys.path.insert(0, {str(Path(doctor.__file__).parents[1])!r}); "
        f"sys.modules.update(dict.fromkeys({modules!r})); from lasar.cli import main; sys.exit(main())"
    )
    command = [sys.executable, "-W", "ignore", "-c", script, *arguments]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd)


def test_help_does_not_even_load_torch(tmp_path):
    result = lasar_without(("torch", *AGENT_EXTRA), "--help", cwd=tmp_path)
    assert result.returncode == 0
    assert "demo" in result.stdout and "doctor" in result.stdout


def test_doctor_needs_only_torch(tmp_path):
    result = lasar_without(AGENT_EXTRA, "doctor", cwd=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "native back end" in result.stdout
    assert result.stdout.count(" ok ") >= len(doctor.CHECKS) * len(doctor.TOLERANCES)


def test_demo_names_the_missing_extra_in_one_line(tmp_path):
    result = lasar_without(AGENT_EXTRA, "demo", cwd=tmp_path)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert "pip install 'lasar-kernels[agent]'" in line
    assert not any(tmp_path.iterdir())


def crash(_):
    raise RuntimeError("no compiler")


@pytest.mark.parametrize(
    "fault",
    [lambda out: out * 1.1, lambda out: out * float("nan"), lambda out: 2 * out - out.detach(), crash],
    ids=["output", "nan", "gradient alone", "crash"],
)
def test_doctor_fails_on_a_wrong_kernel(fault, monkeypatch, capsys):
    sound = lasar_kernels.atlas_attention

    def faulty(query, *arguments, **options):
        output = sound(query, *arguments, **options)
        return output if lasar_kernels.backend_for(query) == "reference" else fault(output)

    monkeypatch.setattr(lasar_kernels, "atlas_attention", faulty)
    assert main(["doctor"]) == 1
    failed = {line.split()[0] for line in capsys.readouterr().out.splitlines()[:-1] if "FAILED" in line}
    assert failed == {"atlas_attention"}


@pytest.mark.parametrize(
    ("error", "cause"), [(torch.OutOfMemoryError, "out of memory"), (TerminatedWorkerError, "worker process died")]
)
def test_a_lack_of_memory_gives_one_line_and_a_bug_keeps_its_traceback(error, cause, monkeypatch, capsys):
    monkeypatch.setattr("lasar.commands.demo.run", Mock(side_effect=[error("many\nlines"), RuntimeError("a bug")]))
    assert main(["demo"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    with pytest.raises(RuntimeError, match="a bug"):
        main(["demo"])

import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from joblib.externals.loky.process_executor import TerminatedWorkerError

import lasar_kernels
from lasar import __version__, doctor
from lasar.cli import build_parser, main
from tests.commands import refusal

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
    assert failed == {"atlas_attention", "read"}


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


@pytest.mark.parametrize("allocate", [torch.empty, bytes])
def test_a_lack_of_main_memory_gives_one_line(allocate, monkeypatch, capsys):
    monkeypatch.setattr("lasar.commands.demo.run", lambda _: allocate(2**58))
    assert refusal(capsys, "demo").startswith("lasar demo: ran out of memory")


def test_a_message_of_several_lines_becomes_one_unless_a_traceback_is_asked_for(monkeypatch, capsys):
    monkeypatch.setattr("lasar.commands.demo.run", Mock(side_effect=OSError("cannot read a  b:\n  no such file")))
    assert refusal(capsys, "demo") == "lasar demo: cannot read a  b: no such file"
    for arguments in (["--traceback", "demo"], ["demo", "--traceback"]):
        with pytest.raises(OSError, match="no such file"):
            main(arguments)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "required: COMMAND"),
        ("trian", "invalid choice: 'trian'"),
        ("demo --seed one", "--seed"),
        ("demo --out=", "--out: the path is empty"),
        ("score vlnce", "lasar score vlnce --help"),
    ],
)
def test_a_mistyped_command_gives_one_line(arguments, cause, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


@pytest.mark.parametrize("lines", [1, 100_000], ids=["buffered", "written at once"])
def test_output_to_a_closed_pipe_ends_quietly_and_to_a_full_disk_in_one_line(lines):
    script = (
        "import sys; from lasar.cli import main; from lasar.commands import demo; "
        f"demo.run = lambda _: print('result\\n' * {lines}) or 0; sys.exit(main(['demo']))"
    )
    reader, writer = os.pipe()
    os.close(reader)
    outcomes = []
    for output in (writer, os.open("/dev/full", os.O_WRONLY)):
        result = subprocess.run([sys.executable, "-c", script], stdout=output, stderr=subprocess.PIPE, text=True)
        outcomes.append((result.returncode, result.stderr))
        os.close(output)
    assert outcomes == [(141, ""), (1, "lasar demo: [Errno 28] No space left on device\n")]


def test_a_tilde_that_the_shell_left_is_the_home_folder():
    assert build_parser().parse_args(["demo", "--out=~/demo"]).out == Path.home() / "demo"
    assert build_parser().parse_args(["demo", "--out", "~no one"]).out == Path("~no one")


def test_the_version_is_the_changelogs_latest(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"{__version__}\n"
    assert (Path(__file__).parents[1] / "CHANGELOG.md").read_text().startswith(f"# Changelog\n\n## {__version__}\n")

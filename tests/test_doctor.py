import sys
from unittest.mock import patch

from lasar import doctor
from lasar_kernels import extension


def test_optional_parts_are_listed_as_present_absent_or_broken(tmp_path, monkeypatch, capsys):
    (tmp_path / "flash_attn.py").write_text("raise ImportError('undefined symbol')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "flash_attn", raising=False)
    monkeypatch.setitem(sys.modules, "habitat_sim", None)
    monkeypatch.setattr(doctor, "CHECKS", {})
    assert doctor.examine()
    states = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines() if line)
    assert states["av"][0].isdigit()
    assert states["habitat_sim"].startswith("not installed (for scanned scenes")
    assert "does not load (ImportError: undefined symbol)" in states["flash_attn"]


def test_a_back_end_that_does_not_load_is_a_failure(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "lasar_kernels.extension", None)
    assert not doctor.examine()
    assert "cpu: FAILED to load its back end" in capsys.readouterr().out


def test_every_native_kernel_is_checked():
    with patch.object(extension, "_lasar_native", wraps=extension._lasar_native) as native:
        assert doctor.examine()
    unchecked = set(dir(extension._lasar_native)) - {name for name, _, _ in native.method_calls}
    assert {name for name in unchecked if not name.startswith("_") and "instruction_set" not in name} == set()

import sys

from lasar import doctor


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

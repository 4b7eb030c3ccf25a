import zipfile

import pytest

from tools import gpu_packages


def wheel(folder, name):
    with zipfile.ZipFile(folder / f"{name}-1-py3-none-any.whl", "w") as archive:
        archive.writestr(f"{name}-1.dist-info/METADATA", f"Name: {name}\nVersion: 1\n")


def test_only_what_the_machine_lacks_is_unpacked(tmp_path, monkeypatch):
    wheel(tmp_path, "numpy"), wheel(tmp_path, "carried_along")
    monkeypatch.syspath_prepend(tmp_path / "target")
    monkeypatch.setattr(gpu_packages, "NEEDED", ["numpy", "carried-along"])
    gpu_packages.unpack(tmp_path, tmp_path / "target")
    assert [path.name for path in (tmp_path / "target").iterdir()] == ["carried_along-1.dist-info"]


def test_what_is_still_missing_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_packages, "NEEDED", ["numpy", "left-behind"])
    with pytest.raises(SystemExit, match=r"lacks left-behind\. .*gpu_check\.sh wheels"):
        gpu_packages.unpack(tmp_path / "no-wheels", tmp_path / "target")

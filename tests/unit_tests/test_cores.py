"""Which Megatron Core is imported, and that the rest of `base` imports none."""

import shutil
import sys

import pytest

from tests import jobs, venvs

VERSIONS = """
import megatron.core
from megatron.hotpath.base import cores
print(megatron.core.__version__, cores.imported().version)
"""
IMPORT_BASE = """
import importlib, pkgutil, sys
from megatron.hotpath import base
for module in pkgutil.iter_modules(base.__path__, base.__name__ + "."):
    importlib.import_module(module.name)
print(*sys.modules)
"""


@pytest.mark.parametrize("is_checkout", [False, True], ids=["wheel-in-a-project", "checkout"])
def test_the_version_holds_a_commit_only_if_it_is_megatrons(tmp_path, is_checkout):
    root = tmp_path if is_checkout else tmp_path / ".venv/site-packages"
    venvs.write_files(root, {"megatron/core/__init__.py": "from .package_info import __version__"})
    shutil.copy(venvs.SITE / "megatron/core/package_info.py", root / "megatron/core")
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    venvs.run(*git, "init", cwd=tmp_path)
    venvs.run(*git, "commit", "--allow-empty", "--no-gpg-sign", "-m", "First", cwd=tmp_path)
    commit = venvs.run(*git, "rev-parse", "--short", "HEAD", cwd=tmp_path).stdout.strip()

    env = jobs.environment(first=[root], NO_VCS_VERSION="0")
    cores_own, ours = venvs.run(
        sys.executable, "-c", VERSIONS, cwd=tmp_path, env=env
    ).stdout.split()
    assert cores_own == f"{jobs.INSTALLED}+{commit}"
    assert ours == (cores_own if is_checkout else jobs.INSTALLED)


def test_importing_base_loads_neither_torch_nor_megatron():
    loaded = venvs.run(sys.executable, "-c", IMPORT_BASE, env=jobs.environment()).stdout.split()
    assert "megatron.hotpath.base.cores" in loaded
    assert not {"torch", "megatron.core"}.intersection(loaded)

"""Small environments that borrow torch from ours, and can see neither the checkout nor its Core."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from tests import jobs

SITE = Path(sysconfig.get_path("purelib"))


def run(*command, check=True, timeout=300, **options):
    words = [str(word) for word in command]
    done = subprocess.run(words, capture_output=True, text=True, timeout=timeout, **options)
    assert not (check and done.returncode), f"{words}\n{done.stdout[-4000:]}\n{done.stderr[-4000:]}"
    return done


def environment(**more):
    env = jobs.environment(**more)
    return {name: value for name, value in env.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")}


class Venv:
    def __init__(self, folder, without=()):
        """`without` holds patterns for entries of our site-packages to leave out."""
        run(sys.executable, "-m", "venv", "--without-pip", folder)
        self.python = folder / "bin" / "python"
        self.site = next(folder.glob("lib/python*/site-packages"))
        # Outside the environment, where pip never removes anything.
        self.borrowed = folder.with_name(f"{folder.name}-borrowed")
        self.borrowed.mkdir()
        for entry in SITE.iterdir():
            if not any(map(entry.match, ("megatron*", "__editable__*", *without))):
                (self.borrowed / entry.name).symlink_to(entry)
        (self.site / "borrowed.pth").write_text(f"{self.borrowed}\n")

    def pip_install(self, *arguments):
        run(self.python, "-m", "pip", "install", "-q", *arguments, env=environment())


def fake_distribution(site, name, version, files=None):
    """Enough for pip to list it and uninstall it."""
    info = f"{name.replace('-', '_')}-{version}.dist-info"
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    files = {f"{info}/METADATA": metadata, **(files or {})}
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])
    write_files(site, files)


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
        if text.startswith("#!"):
            (folder / name).chmod(0o755)


def old_resiliency_package(site):
    """As much of the one in NGC 25.06 as Megatron looks at before it refuses."""
    package = "nvidia_resiliency_ext"
    modules = ("core", "cached_metadata_filesystem_reader", "filesystem_async", "state_dict_saver")
    files = {f"{package}/checkpointing/async_ckpt/{name}.py": "" for name in modules}
    files[f"{package}/__init__.py"] = "__version__ = '0.4.0'\n"
    fake_distribution(site, "nvidia-resiliency-ext", "0.4.0", files)


def source_repository(folder):
    """What a clone would hold. Building leaves files behind, so never in the checkout."""
    folder.mkdir()
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md"):
        shutil.copy(jobs.ROOT / name, folder)
    for name in ("megatron", "patches"):
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(jobs.ROOT / name, folder / name, symlinks=True, ignore=ignore)
    env = os.environ | {"GIT_CONFIG_GLOBAL": os.devnull}
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for command in (("init",), ("add", "."), (*identity, "commit", "-m", "test")):
        run("git", *command, cwd=folder, env=env)
    return folder

"""Build things once, into `.cache/simgpu/`."""

import fcntl
import hashlib
import importlib.util
import shutil
from pathlib import Path

FOLDER = Path(__file__).resolve().parents[2] / ".cache" / "simgpu"


def package(name):
    """Return a package's folder without importing it, which takes seconds for torch."""
    return Path(importlib.util.find_spec(name).origin).parent


def built(name, sources, make):
    """Return a folder that `make(folder)` has filled, once for these sources and this torch."""
    inputs = [*sources, package("torch") / "version.py"]
    digest = hashlib.sha256(b"".join(Path(path).read_bytes() for path in inputs))
    folder = FOLDER / f"{name}-{digest.hexdigest()[:12]}"
    FOLDER.mkdir(parents=True, exist_ok=True)
    with open(FOLDER / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            partial = FOLDER / f"{name}-partial"
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            make(partial)
            partial.rename(folder)
    return folder

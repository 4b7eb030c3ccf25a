"""Builds things once, into the user's cache folder."""

import fcntl
import hashlib
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from megatron.hotpath.base.errors import HotpathError

_DEBIAN_PACKAGES = {"cc": "gcc", "c++": "g++", "nm": "binutils", "ldd": "libc-bin"}


def folder() -> Path:
    users = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "megatron-hotpath")
    return Path(os.environ.get("HOTPATH_CACHE_DIR") or users, "simgpu").absolute()


def package(name: str) -> Path:
    """Return a package's folder without importing it, which takes seconds for torch."""
    spec = importlib.util.find_spec(name)
    if spec is None or spec.origin is None:
        raise HotpathError(f"the simulated GPU needs {name}, which is not installed")
    return Path(spec.origin).parent


def need_tools(*tools: str) -> None:
    if missing := [tool for tool in tools if not shutil.which(tool)]:
        packages = " ".join(_DEBIAN_PACKAGES[tool] for tool in missing)
        raise HotpathError(
            f"building the simulated GPU needs {' and '.join(missing)}, which is not on PATH. "
            f"Load a compiler's module, or: apt-get install {packages}"
        )


def say(text: str) -> None:
    print(f"simulated GPU: {text}", file=sys.stderr, flush=True)


def output(*command: str | Path, env: Mapping[str, str] | None = None) -> str:
    """Run one command of a build, and return what it printed."""
    done = subprocess.run(command, env=env, capture_output=True, text=True, errors="replace")
    if done.returncode:
        start = shlex.join(map(str, command[:4]))
        last = "\n".join(done.stderr.strip().splitlines()[-8:])
        raise HotpathError(f"building the simulated GPU failed at `{start} ...`:\n{last}")
    return done.stdout


def built(name: str, inputs: Iterable[bytes], make: Callable[[Path], None]) -> Path:
    """Return a folder that `make` has filled, once for these inputs, this torch and this Python."""
    torch = (package("torch") / "version.py").read_bytes()
    digest = hashlib.sha256(b"".join([*inputs, torch, sysconfig.get_config_var("SOABI").encode()]))
    result = folder() / f"{name}-{digest.hexdigest()[:12]}"
    if result.exists():
        return result
    folder().mkdir(parents=True, exist_ok=True)
    with open(folder() / f"{name}.lock", "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say(f"waiting for another process to build the {name}")
            fcntl.flock(lock, fcntl.LOCK_EX)
        if not result.exists():
            partial = folder() / f"{name}-partial"
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            make(partial)
            partial.rename(result)
    return result

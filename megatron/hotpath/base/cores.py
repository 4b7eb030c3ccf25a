"""Find the version of Megatron Core, and check it against the releases that hotpath supports."""

import importlib
import re
from pathlib import Path
from typing import NamedTuple

from megatron.hotpath.base.errors import HotpathError

OLDEST, NEWEST = (0, 16), (0, 21)
TESTED = "Core {}.{} to {}.{}".format(*OLDEST, *NEWEST)
TORCH_TOO_NEW = (
    "Megatron Core 0.20 and earlier need torch.jit.script, which torch 2.16 removed: "
    "use Core 0.21 or later, or pip install 'torch<2.16'"
)


class ImportedCore(NamedTuple):
    version: str
    folder: Path  # megatron/core


def release(version: str) -> tuple[int, ...]:
    """Return a version's major and minor numbers, or () if it has none.

    The rest is dropped, so that NVIDIA's builds, such as 2.8.0a0, count as the release they name.
    """
    match = re.match(r"(\d+)\.(\d+)", version)
    return (int(match[1]), int(match[2])) if match else ()


def warnings_for(version: str) -> list[str]:
    """Return a warning if this version of Core is newer than every tested one."""
    if release(version) <= NEWEST:
        return []
    return [
        f"Core {version} is newer than any that hotpath is tested on ({TESTED}). A patch is "
        "skipped if the functions that it replaces have changed."
    ]


def explain(error: BaseException) -> HotpathError | None:
    """Return a one-line error in place of one from importing Megatron, if its cause is known."""
    if isinstance(error, AttributeError) and error.name == "script" and "torch.jit" in str(error):
        return HotpathError(TORCH_TOO_NEW)
    return None


def imported() -> ImportedCore:
    """Import Megatron Core, and return its version and folder.

    Use this rather than package metadata, which is wrong where a checkout shadows the wheel, and
    rather than `megatron.core.__version__`. Core runs git in its own folder and appends the commit,
    so a wheel in a project's `.venv` reports that project's commit. The commit is kept here only
    if Megatron is at the top of the repository.
    """
    core = importlib.import_module("megatron.core")
    version, folder = getattr(core, "__version__", "unknown"), Path(core.__path__[0])
    if not (folder.parents[1] / ".git").exists():
        version = version.partition("+")[0]
    return ImportedCore(version, folder)

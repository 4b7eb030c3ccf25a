"""The releases of Megatron Core that hotpath is tested on, and what they need of torch."""

import importlib
import re
from pathlib import Path

from megatron.hotpath.base.errors import HotpathError

OLDEST, NEWEST = (0, 16), (0, 21)
TESTED = "Core {}.{} to {}.{}".format(*OLDEST, *NEWEST)
TORCH_TOO_NEW = (
    "Megatron Core 0.20 and earlier need torch.jit.script, which torch 2.16 removed: "
    "use Core 0.21 or later, or pip install 'torch<2.16'"
)


def release(version: str) -> tuple[int, ...]:
    """Major and minor, or () if unknown. NVIDIA's builds are pre-releases of what they name."""
    match = re.match(r"(\d+)\.(\d+)", version)
    return (int(match[1]), int(match[2])) if match else ()


def warnings_for(version: str) -> list[str]:
    if release(version) <= NEWEST:
        return []
    return [
        f"Core {version} is newer than any that hotpath is tested on ({TESTED}). A patch may miss "
        "what has changed: compare a short run's losses with --hotpath-disable all."
    ]


def explain(error: BaseException) -> HotpathError | None:
    """For an error from importing Megatron, one line, where the cause is a known one."""
    if isinstance(error, AttributeError) and error.name == "script" and "torch.jit" in str(error):
        return HotpathError(TORCH_TOO_NEW)
    return None


def imported() -> tuple[str, Path]:
    """Version and folder. Package metadata would be wrong where a checkout shadows the wheel."""
    core = importlib.import_module("megatron.core")
    version, folder = getattr(core, "__version__", "unknown"), Path(core.__path__[0])
    if not (folder.parents[1] / ".git").exists():
        version = version.partition("+")[0]  # the commit of whatever repository encloses it
    return version, folder

"""Megatron-LM with nothing hidden in the training step.

The public API is `install`, `uninstall`, `region` and `step`. Each is imported on first use, so
that the offline commands never load torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from megatron.hotpath.job.install import install, uninstall
    from megatron.hotpath.job.loops.core_steps import step
    from megatron.hotpath.job.monitors.timers.region import region

__version__ = "0.2.0"
__all__ = ["install", "region", "step", "uninstall"]

_HOMES = {
    "install": "job.install",
    "uninstall": "job.install",
    "region": "job.monitors.timers.region",
    "step": "job.loops.core_steps",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value

"""`hotpath.install()` and `hotpath.uninstall()`."""

import os
import sys
from collections.abc import Sequence

from megatron.hotpath.base import console, settings
from megatron.hotpath.base.errors import HotpathError
from megatron.hotpath.engine import Engine, Patch, current, selection
from megatron.hotpath.job.patches import cpu


def install() -> None:
    """Patch Megatron, whether or not it is imported yet. A second call does nothing.

    Settings come from the HOTPATH_* variables and from our flags, which are removed from
    `sys.argv`. A bad setting ends the process with one line, as a bad flag does in argparse.
    """
    install_with(())


def install_with(extra: Sequence[Patch]) -> None:
    """Install as `install` does, with a tool's own patches outside all others."""
    if current.engine is not None:
        return
    try:
        chosen, rest = settings.parse(sys.argv[1:], os.environ)
        device = [cpu.prepare()] if chosen.device == "cpu" else []
        # The catalog imports torch, so the CPU mode must have hidden the GPUs first.
        from megatron.hotpath.job import catalog

        patches = [*catalog.PATCHES, *device, *extra]
        if folder := os.environ.get(settings.VERIFY_VARIABLE):
            from megatron.hotpath.job.monitors.verify.patch import take_over

            chosen, patches = take_over(folder, chosen, patches)
        off = selection.disabled(patches, chosen)
    except HotpathError as error:
        console.stop(error)
    sys.argv[1:] = rest
    settings.current = chosen
    current.engine = Engine(patches, off, forced=chosen.enable)
    current.engine.install()


def uninstall() -> None:
    """Put every original back. Call it between steps, not inside one."""
    if current.engine is not None:
        current.engine.uninstall()
        current.engine = None
        settings.current = settings.Settings()

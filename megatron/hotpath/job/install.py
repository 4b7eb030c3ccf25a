"""`hotpath.install()` and `hotpath.uninstall()`, and what a run says about its patches."""

import atexit
import importlib
import os
import sys
from pathlib import Path

from megatron.hotpath import __version__
from megatron.hotpath.base import console, settings
from megatron.hotpath.base.errors import HotpathError
from megatron.hotpath.engine import Engine, State, Status, selection

_engine: Engine | None = None
_announced = False


def install() -> None:
    """Patch Megatron, whether or not it is imported yet. A second call does nothing.

    Settings come from the HOTPATH_* variables and from our flags, which are removed from
    `sys.argv`. A bad setting ends the process with one line, as a bad flag does in argparse.
    """
    global _engine
    if _engine is not None:
        return
    try:
        chosen, rest = settings.parse(sys.argv[1:], os.environ)
        device = []
        if chosen.device == "cpu":
            from megatron.hotpath.job import cpu

            device.append(cpu.prepare())
        from megatron.hotpath.job.patches import PATCHES, local_layers

        patches = [*PATCHES, *device]
        off = selection.disabled(patches, chosen)
    except HotpathError as error:
        console.stop(error)
    sys.argv[1:] = rest
    settings.current = chosen
    local_layers.silence_fallback_warnings()
    _engine = Engine(patches, off)
    _engine.install()


def uninstall() -> None:
    """Put every original back. Call it between steps, not inside one."""
    global _engine, _announced
    if _engine is not None:
        _engine.uninstall()
        atexit.unregister(_say_what_ran)
        _engine, _announced = None, False
        settings.current = settings.Settings()


def statuses() -> list[Status]:
    return _engine.statuses() if _engine else []


def imported_megatron() -> tuple[str, Path]:
    """Version and folder. Package metadata would be wrong where a checkout shadows the wheel."""
    core = importlib.import_module("megatron.core")
    version, folder = getattr(core, "__version__", "unknown"), Path(core.__path__[0])
    if not (folder.parents[1] / ".git").exists():
        version = version.partition("+")[0]  # the commit of whatever repository encloses it
    return version, folder


def stop_if_a_wanted_patch_is_skipped() -> None:
    chosen = settings.current
    for status in statuses():
        patch = status.patch
        flags = [flag for flag in patch.asked_by if flag in chosen.given]
        flags += ["--hotpath-enable"] if patch.name in chosen.enable else []
        if status.state is State.SKIPPED and flags:
            why = f"{flags[0]} needs the patch {patch.name}, which cannot apply: {status.detail}"
            console.stop(HotpathError(why))


def announce() -> None:
    """Say once which Megatron this is and what became of each patch."""
    global _announced
    if _announced or _engine is None:
        return
    _announced = True
    stop_if_a_wanted_patch_is_skipped()
    version, folder = imported_megatron()
    lines = [f"megatron-hotpath {__version__} on Megatron Core {version} from {folder}"]
    for status in statuses():
        detail = f" ({status.detail})" if status.detail else ""
        lines.append(f"  {status.patch.name:<17} {status.state}{detail}")
    console.say("\n".join(lines))
    atexit.register(_say_what_ran)


def _say_what_ran() -> None:
    if console.stopped:  # the reason should be the last line
        return
    final = statuses()
    for heading, names in {
        "called": [s.patch.name for s in final if s.called],
        "applied, never called": [s.patch.name for s in final if s.called is False],
        "skipped": [f"{s.patch.name} ({s.detail})" for s in final if s.state is State.SKIPPED],
    }.items():
        if names:
            console.say(f"patches {heading}: {', '.join(names)}")

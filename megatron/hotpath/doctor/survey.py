"""Install hotpath in this process, and report what each patch does to the Megatron found here."""

import contextlib
import importlib
import importlib.util
import sys
import warnings
from typing import Any, NamedTuple

from megatron.hotpath.base import cores
from megatron.hotpath.base.errors import HotpathError
from megatron.hotpath.engine import ANY_LOOP, current
from megatron.hotpath.job.install import install


class _InstalledLoops(NamedTuple):
    imported: list[Any]
    import_errors: dict[str, str]  # by the name of the loop's module


def survey_patches() -> dict[str, Any]:
    """Return the JSON of `hotpath patches`: the Core, the training loops and each patch's state.

    The patches are really installed, and every target is imported, so no state is a guess.
    """
    with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings(action="ignore"):
        try:
            install()
            core = cores.imported()
        except Exception as error:
            raise HotpathError(
                f"cannot import Megatron: {error!r}. Try `hotpath doctor`."
            ) from None
        loops, import_errors = _import_loops()
        problems = [f"cannot import {module}: {error}" for module, error in import_errors.items()]
        assert current.engine is not None
        for other in loops[1:]:
            for name, why in current.engine.failures_under(other.module).items():
                problems.append(f"under {other.name}, {name} cannot apply: {why}")
        current.engine.choose(loops[0].module if loops else ANY_LOOP)
        statuses, modules = current.statuses(), [None, current.engine.loop]
        modules += [loop.module for loop in loops]
    return {
        "format": 1,
        "megatron": {"version": core.version, "path": str(core.folder)},
        "hosts": [loop.name for loop in loops],
        "import_errors": import_errors,
        "patches": [
            {
                "name": status.patch.name,
                "state": status.state.value,
                "detail": status.detail,
                "reason": status.patch.reason,
                "targets": [swap.target for swap in status.patch.swaps if swap.loop in modules],
                "essential": status.patch.essential,
            }
            for status in statuses
        ],
        "warnings": [*cores.warnings_for(core.version), *problems],
    }


def _import_loops() -> _InstalledLoops:
    """Import each training loop whose package is installed."""
    from megatron.hotpath.job.loops import LOOPS

    loops = _InstalledLoops([], {})
    for loop in LOOPS:
        if importlib.util.find_spec(".".join(loop.module.split(".")[:2])):
            try:
                importlib.import_module(loop.module)
                loops.imported.append(loop)
            except Exception as error:
                loops.import_errors[loop.module] = repr(error)
    return loops

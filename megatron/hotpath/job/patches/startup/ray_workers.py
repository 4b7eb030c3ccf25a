"""Passes hotpath and its settings on from a Ray driver to its workers.

Ray starts its workers itself, so neither our launcher nor our flags reach them. On a cluster that
was started earlier, the driver's variables do not either. So `ray.init` gets a set-up hook.
"""

import os
from collections.abc import Callable, Mapping
from typing import Any

from megatron.hotpath.base import console, settings
from megatron.hotpath.engine import Call, Swap

_HOOK = "worker_process_setup_hook"


def _hook_for(variables: Mapping[str, str], theirs: Any) -> Callable[[], None]:
    # Ray sends this function by value. It uses no global, so a worker without hotpath can run it.
    def set_up_worker() -> None:
        import importlib
        import os
        import pkgutil
        import sys

        for name, value in variables.items():
            os.environ.setdefault(name, value)
        if theirs:
            (theirs if callable(theirs) else pkgutil.resolve_name(theirs))()
        try:
            importlib.import_module("megatron.hotpath.worker")
        except ImportError as error:
            print(f"[hotpath] this Ray worker is not watched: {error}", file=sys.stderr)

    return set_up_worker


def _starting_ray(call: Call) -> None:
    given = call.arguments
    address = given.get("address") or os.environ.get("RAY_ADDRESS", "")
    # Ray refuses a second hook beside that of a submitted job.
    has_one = _HOOK in os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "")
    if has_one or given.get("job_config") or str(address).startswith("ray://"):
        console.say(
            "warning: hotpath cannot reach these Ray workers by itself. Have them import "
            "megatron.hotpath.auto, and put the HOTPATH_* variables in their runtime_env."
        )
        return
    runtime = dict(given.get("runtime_env") or {})
    runtime[_HOOK] = _hook_for(dict(settings.current.variables), runtime.get(_HOOK))
    call.kwargs["runtime_env"] = runtime


SWAP = Swap("ray:init", hook=_starting_ray, if_imported=True, optional=True, aliases=False)

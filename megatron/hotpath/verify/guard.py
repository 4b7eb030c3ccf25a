"""Stops a job that `hotpath verify` has started, if it is about to train without hotpath.

Nothing would redirect such a job's checkpoints, or end it. verify puts a copy of this file on
PYTHONPATH as `sitecustomize`, so it runs in every Python that the command starts, however old, and
may use only the standard library. It does nothing to a process that sets up no Megatron job.
"""

from __future__ import annotations

import functools
import importlib.machinery
import importlib.util
import os
import sys
from typing import Any

# The first function that a job calls, in Megatron-LM, in Bridge, and in a loop of the user's own.
_FIRST_CALLS = {
    "megatron.training.arguments": "validate_args",
    "megatron.bridge.training.config": "runtime_config_update",
    "megatron.core.parallel_state": "initialize_model_parallel",
}
_WHY = (
    "hotpath is not installed in the job, or not before Megatron reads its settings, or the job's "
    "hotpath is too old for verify. Start the script with `-m megatron.hotpath.run SCRIPT`, or "
    "call hotpath.install() at its top"
)


def _is_verified() -> bool:
    return "megatron.hotpath.job.monitors.verify.patch" in sys.modules


def _guarded(function: Any) -> Any:
    @functools.wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        if not _is_verified():
            run = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
            partial = os.path.join(run, "problem." + os.urandom(8).hex())
            with open(partial, "w") as file:
                file.write(_WHY)
            os.replace(partial, os.path.join(run, "problem"))
            raise SystemExit("[hotpath] verify: " + _WHY)
        return function(*args, **kwargs)

    return guarded


class _Finder:
    searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _FIRST_CALLS or self.searching or _is_verified():
            return None
        self.searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec is not None:
            execute = spec.loader.exec_module

            def exec_module(module: Any) -> None:
                execute(module)
                if hasattr(module, _FIRST_CALLS[name]):
                    function = getattr(module, _FIRST_CALLS[name])
                    setattr(module, _FIRST_CALLS[name], _guarded(function))

            spec.loader.exec_module = exec_module
        return spec


def _run_the_hidden_sitecustomize() -> None:
    """Run the `sitecustomize` that Python would have run without this one."""
    here = os.path.dirname(os.path.abspath(__file__))
    paths = [os.path.abspath(path) for path in sys.path]
    later = [path for path in paths[paths.index(here) :] if path != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", later)
    if spec is not None and spec.loader is not None:
        module = importlib.util.module_from_spec(spec)
        sys.modules["hotpath_verify_guard"] = sys.modules[__name__]
        sys.modules[__name__] = module
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _Finder())
    _run_the_hidden_sitecustomize()

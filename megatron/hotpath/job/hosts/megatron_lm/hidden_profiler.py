"""Shows Megatron-LM's loop settings in which profiling is off. See common/profiler.py."""

import functools
import sys
from types import ModuleType
from typing import Any

from megatron.hotpath.base.wrapping import Function
from megatron.hotpath.engine import Swap
from megatron.hotpath.job.hosts.host import Host

_CALLERS = ("train", "post_training_step_callbacks")


def _constant(value: Any) -> property:
    return property(lambda _: value)


def _seen_with(real: Any, **shown: Any) -> Any:
    """It shares its attributes with `real`, so what the loop assigns still lands there."""
    properties = {name: _constant(value) for name, value in shown.items()}
    view: Any = object.__new__(type(type(real).__name__, (type(real),), properties))
    view.__dict__ = vars(real)
    return view


def _args(args: Any) -> Any:
    return _seen_with(args, profile=False)


def _run_config(config: Any) -> Any:
    off = _seen_with(config.profiling, use_nsys_profiler=False, use_pytorch_profiler=False)
    return _seen_with(config, profiling=off)


def _hiding(host: Host, getter: str, view_of: Function, optional: bool) -> Swap:
    def replace(original: Function, module: ModuleType) -> Function:
        last: tuple[Any, Any] = (None, None)  # the settings, and their view

        @functools.wraps(original)
        def get() -> Any:
            nonlocal last
            real = original()
            if host.profiler_is_ours:
                caller = sys._getframe(1)
                if caller.f_code.co_name in _CALLERS and caller.f_globals is vars(module):
                    last = last if last[0] is real else (real, view_of(real))
                    return last[1]
            return real

        return get

    return Swap(f"{host.loop}:{getter}", replace, _CALLERS, optional=optional, aliases=False)


def swaps(host: Host) -> list[Swap]:
    return [
        _hiding(host, "get_args", _args, optional=False),
        _hiding(host, "get_run_config", _run_config, optional=True),  # from Core 0.20
    ]

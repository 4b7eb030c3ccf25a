"""Shows a training loop settings in which profiling is off, so that it starts no profiler itself.

The real settings, which checkpoints hold, are never changed.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from megatron.hotpath.base.wrapping import Function
from megatron.hotpath.engine import Swap
from megatron.hotpath.job.loops import BRIDGE, MEGATRON_LM
from megatron.hotpath.job.step import frames

# The functions of each loop that start, step or stop its profilers.
_IN_MEGATRON_LM = ("train", "post_training_step_callbacks")
_IN_BRIDGE = (
    "initialize_pytorch_profiler",
    "handle_profiling_step",
    "handle_profiling_stop",
    "start_nsys_profiler",
    "stop_nsys_profiler",
)

_active = False


@contextlib.contextmanager
def profiler_hidden() -> Iterator[None]:
    global _active
    _active = True
    try:
        yield
    finally:
        _active = False


def _constant(value: Any) -> property:
    return property(lambda _: value)


def _view_of(real: Any, **shown: Any) -> Any:
    """Return a view of `real` that shows other values. Assignments to it still reach `real`."""
    properties = {name: _constant(value) for name, value in shown.items()}
    view: Any = object.__new__(type(type(real).__name__, (type(real),), properties))
    view.__dict__ = vars(real)
    return view


def _args(args: Any) -> Any:
    return _view_of(args, profile=False)


def _run_config(config: Any) -> Any:
    off = _view_of(config.profiling, use_nsys_profiler=False, use_pytorch_profiler=False)
    return _view_of(config, profiling=off)


def _hiding_in(getter: str, make_view: Function, optional: bool) -> Swap:
    callers = {f"{MEGATRON_LM.module}:{name}" for name in _IN_MEGATRON_LM}

    def replace(original: Function) -> Function:
        last: tuple[Any, Any] = (None, None)  # the settings, and their view

        def get() -> Any:
            nonlocal last
            real = original()
            if _active and frames.direct_caller() in callers:
                last = last if last[0] is real else (real, make_view(real))
                return last[1]
            return real

        return get

    return Swap(
        f"{MEGATRON_LM.module}:{getter}",
        replace,
        needs=_IN_MEGATRON_LM,
        optional=optional,
        loop=MEGATRON_LM.module,
        aliases=False,
        stands_for=_IN_MEGATRON_LM,
    )


def _no_rank_profiles(original: Function) -> Function:
    def should_profile_rank(*args: Any, **kwargs: Any) -> bool:
        return original(*args, **kwargs) and not _active

    return should_profile_rank


SWAPS = (
    _hiding_in("get_args", _args, optional=False),
    _hiding_in("get_run_config", _run_config, optional=True),  # from Core 0.20
    Swap(
        "megatron.bridge.training.profiling:should_profile_rank",
        _no_rank_profiles,
        loop=BRIDGE.module,
        stands_for=_IN_BRIDGE,
    ),
)

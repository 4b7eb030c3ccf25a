"""Connects the memory monitors to the job. These swaps are part of the `watchdog` patch.

None of them runs in an ordinary step.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING

from megatron.hotpath.engine import Call, Swap
from megatron.hotpath.job.loops import CORE, Loop, for_each_loop
from megatron.hotpath.job.monitors.watchdog import patch as watchdog

if TYPE_CHECKING:
    from megatron.hotpath.job.monitors.oom.peaks import PeriodPeaks
    from megatron.hotpath.job.monitors.watchdog.watchdog import Watchdog

_PERIODS = {"load": "loading", "evaluate": "evaluation", "save": "saving"}  # by the loop's role

_peaks: "PeriodPeaks | None" = None


def _attach(started: "Watchdog") -> None:
    global _peaks
    from megatron.hotpath.job.monitors.oom import observer, peaks  # they need msgspec

    _peaks = peaks.PeriodPeaks(started)
    started.progress.describe_gpu = observer.Describer(_peaks).describe


def _observe() -> None:
    if watchdog.current:
        from megatron.hotpath.job.monitors.oom import observer

        observer.attach()


@contextlib.contextmanager
def _initializing(loop: Loop, call: Call) -> Iterator[None]:
    yield
    _observe()


@contextlib.contextmanager
def _training(loop: Loop) -> Iterator[None]:
    _observe()
    with _peaks.training() if watchdog.current and _peaks else contextlib.nullcontext():
        yield


def _in_period(
    period: str, loop: Loop, call: Call
) -> contextlib.AbstractContextManager[None] | None:
    return _peaks.during(period) if watchdog.current and _peaks else None


def _loop_swaps(loop: Loop) -> Iterator[Swap]:
    named = loop.functions
    if named.initialize:
        yield loop.hook("initialize", _initializing, provides="memory errors in start-up")
    for role, period in _PERIODS.items():
        if getattr(named, role):
            hook = functools.partial(_in_period, period)
            yield loop.hook(role, hook, provides=f"the peak memory of {period}")
    yield loop.while_training(_training)


watchdog.on_start.append(_attach)

SWAPS = [*for_each_loop(_loop_swaps), *_loop_swaps(CORE)]

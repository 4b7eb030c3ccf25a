"""Decides which names get a real timer, and which timers the periodic table prints."""

from collections.abc import Iterator
from typing import Any

from megatron.hotpath.job.monitors.timers import region
from megatron.hotpath.job.monitors.timers.timer import Timer

NO_LEVEL = None  # the level of a user's timer, whose creator named none
# Our attribute on Megatron's Timers: the names whose level is too high for this run.
_MUTED = "_hotpath_muted"


def lookup(timers: Any, name: str, level: int | None) -> Any:
    """Return the timer for a name that is new, or that comes with a new level.

    The patch itself returns a known timer. Megatron names a level at `start` and none at `stop`, so
    a missing level marks a user's timer only if the name has never come with a level.
    """
    muted = vars(timers).setdefault(_MUTED, set())
    if level is None:
        if name in muted:
            return timers._dummy_timer
        return _register(timers, name, region.timers.get(name) or Timer(name), NO_LEVEL)

    if (timer := timers._timers.get(name)) is not None:
        known = timers._log_levels[name]
        assert known is NO_LEVEL, f"timer {name!r} has level {known}, not {level}"
        if timer.calls or timer._started:
            return timer
        del timers._timers[name], timers._log_levels[name]  # the timer was never started
    assert level <= timers._max_log_level, f"timer {name!r}: there is no level {level}"
    if level > timers._log_level:
        muted.add(name)
        return timers._dummy_timer
    muted.discard(name)
    return _register(timers, name, Timer(name, strict=True, barriers=level == 0), level)


def adopt_regions(timers: Any) -> None:
    """Let `timers.log` find a region by its name."""
    for name, timer in list(region.timers.items()):
        if name not in timers._timers:
            _register(timers, name, timer, NO_LEVEL)


def _register(timers: Any, name: str, timer: Timer, level: int | None) -> Timer:
    timers._timers[name], timers._log_levels[name] = timer, level
    return timer


def to_print(timers: Any, megatrons_too: bool) -> Iterator[Timer]:
    """Yield the regions, the users' timers, and the timers with a level that nothing else reads.

    `megatrons_too` adds levels 1 and 2. Level 0 is for start-up, evaluation and checkpoints.
    """
    yield from list(region.timers.values())
    for name, timer in list(timers._timers.items()):
        if isinstance(timer, Timer) and timer is not region.timers.get(name):
            level = timers._log_levels[name]
            if level is NO_LEVEL or not timer.read or (megatrons_too and level > 0):
                yield timer

"""Which names get a real timer, and which of those the periodic table prints."""

from collections.abc import Iterator
from typing import Any

from megatron.hotpath.job.recording import region
from megatron.hotpath.job.recording.timers.timer import Timer

USERS = None  # the level of a timer whose creator named none
_MUTED = "_hotpath_muted"  # on Megatron's Timers: names whose level is too high for this run


def lookup(timers: Any, name: str, level: int | None) -> Any:
    """Anything but a known timer asked for in the usual way, which the patch answers itself.

    Megatron names a level at `start` and none at `stop`, so a missing level marks a user's timer
    only if the name has never come with one.
    """
    muted = vars(timers).setdefault(_MUTED, set())
    if level is None:
        if name in muted:
            return timers._dummy_timer
        return _register(timers, name, region.timers.get(name) or Timer(name), USERS)

    if (timer := timers._timers.get(name)) is not None:
        known = timers._log_levels[name]
        assert known is USERS, f"timer {name!r} has level {known}, not {level}"
        if timer.calls or timer._started:
            return timer
        del timers._timers[name], timers._log_levels[name]  # it was only looked at
    assert level <= timers._max_log_level, f"timer {name!r}: there is no level {level}"
    if level > timers._log_level:
        muted.add(name)
        return timers._dummy_timer
    muted.discard(name)
    return _register(timers, name, Timer(name, strict=True), level)


def adopt_regions(timers: Any) -> None:
    """Let `timers.log` find a region by its name."""
    for name, timer in list(region.timers.items()):
        if name not in timers._timers:
            _register(timers, name, timer, USERS)


def _register(timers: Any, name: str, timer: Timer, level: int | None) -> Timer:
    timers._timers[name], timers._log_levels[name] = timer, level
    return timer


def to_print(timers: Any, megatrons_too: bool) -> Iterator[Timer]:
    """Regions, users' timers, and those with a level that nothing else reads.

    `megatrons_too` adds levels 1 and 2. Level 0 is for start-up, evaluation and checkpoints.
    """
    yield from list(region.timers.values())
    for name, timer in list(timers._timers.items()):
        if isinstance(timer, Timer) and timer is not region.timers.get(name):
            level = timers._log_levels[name]
            if level is USERS or not timer.read or (megatrons_too and level > 0):
                yield timer

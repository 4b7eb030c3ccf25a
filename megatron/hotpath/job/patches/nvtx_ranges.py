"""NVTX ranges on the step and its parts, and an `--nvtx-ranges` that does what it says.

Upstream has no range above the layers. Its flag does nothing without `--profile`, and switches on
equality with the window's ends, so a run resumed inside the window gets no ranges. We set the
switch from the step's number, at each step.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from megatron.hotpath.engine import Patch, Swap
from megatron.hotpath.formats.phases import Phase
from megatron.hotpath.job.recording.profiling import Profile
from megatron.hotpath.job.step import phases, ranges


class _Ranges(phases.Listener):
    order = phases.Order.RANGES

    def __init__(self) -> None:
        self.window: range | None = None  # None leaves the switch to others
        self._depths: list[int | None] = []

    def enter(self, phase: Phase) -> None:
        if phase is Phase.ITERATION and self.window is not None:
            ranges.switch(phases.step in self.window)
        self._depths.append(ranges.push(phase.value) if ranges.enabled() else None)

    def exit(self, phase: Phase) -> None:
        if (depth := self._depths.pop()) is not None:
            ranges.close_to(depth)


_listener = _Ranges()


def _on_switch(original: Callable[..., Any], module: ModuleType) -> Callable[..., Any]:
    @functools.wraps(original)
    def configure_nvtx_profiling(*args: Any, **kwargs: Any) -> Any:
        # Only now, so that a run without ranges pays nothing for them. The listener outlives the
        # loop, because the last checkpoint and evaluation come after it.
        phases.add(_listener)
        return original(*args, **kwargs)

    return configure_nvtx_profiling


@contextlib.contextmanager
def following(profile: Profile) -> Iterator[None]:
    """Around a training loop: where a profile has ranges, they are on in its steps alone."""
    if profile.nvtx_ranges and profile.on_this_rank:
        _listener.window = profile.steps
    if _listener.window is not None or ranges.enabled():
        phases.add(_listener)
    try:
        yield
    finally:
        if _listener.window is not None and phases.step + 1 not in _listener.window:
            ranges.switch(False)
        _listener.window = None


PATCH = Patch(
    name="nvtx-ranges",
    reason="Upstream has no NVTX range on the step, and --nvtx-ranges needs --profile to work.",
    swaps=(Swap(f"{ranges.SWITCH_MODULE}:configure_nvtx_profiling", _on_switch, (ranges.SWITCH,)),),
    requires=("phases",),
    asked_by=("--nvtx-ranges",),
)

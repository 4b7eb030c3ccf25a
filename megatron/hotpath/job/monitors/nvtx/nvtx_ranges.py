"""Puts NVTX ranges on the step and its phases, and makes `--nvtx-ranges` work on its own.

Upstream has no range above the layers. Its flag does nothing without `--profile`, and switches on
equality with the window's ends, so a run resumed inside the window gets no ranges. We set the
switch from the step's number, at each step.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from megatron.hotpath.engine import Call, Patch, Swap
from megatron.hotpath.formats.phases import Phase
from megatron.hotpath.job.loops import CORE, LOOPS, MEGATRON_LM, Loop
from megatron.hotpath.job.step import phases, ranges


class _Ranges(phases.Listener):
    order = phases.Order.RANGES

    def __init__(self) -> None:
        self.window: range | None = None  # the steps that get ranges. None leaves the switch alone
        self._depths: list[int | None] = []

    def enter(self, phase: Phase) -> None:
        if phase is Phase.ITERATION and self.window is not None:
            ranges.switch(phases.step in self.window)
        self._depths.append(ranges.push(phase.value) if ranges.enabled() else None)

    def exit(self, phase: Phase) -> None:
        if (depth := self._depths.pop()) is not None:
            ranges.close_to(depth)


_listener = _Ranges()


def _on_switch(call: Call) -> None:
    # Listen only from now on, so that a run without ranges pays nothing for them. The listener
    # outlives the loop, because the last checkpoint and evaluation come after it.
    phases.add(_listener)


def _on_for_the_whole_run(args: Any, call: Call) -> None:
    if getattr(args, "nvtx_ranges", False) and not args.profile:
        ranges.switch(True)


@contextlib.contextmanager
def _following_the_profile(loop: Loop) -> Iterator[None]:
    """Turn ranges on in the profiled steps only, if the job asks for them with a profile."""
    profile = loop.profile()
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
    swaps=(
        Swap(
            f"{ranges.SWITCH_MODULE}:configure_nvtx_profiling",
            hook=_on_switch,
            needs=(ranges.SWITCH,),
        ),
        MEGATRON_LM.around_validation(_on_for_the_whole_run),
        *(loop.while_training(_following_the_profile) for loop in (*LOOPS, CORE)),
    ),
    requires=("phases",),
    asked_by=("--nvtx-ranges",),
)

"""NVTX ranges on the step and its parts, and an `--nvtx-ranges` that does what it says.

Upstream has no range above the layers. Its flag does nothing without `--profile`, and switches on
equality with the window's ends, so a run resumed inside the window gets no ranges. We set the
switch from the step's number, at each step.
"""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch

from megatron.hotpath.engine import Patch, Swap
from megatron.hotpath.formats.phases import Phase
from megatron.hotpath.job.patches.step_phases import listening
from megatron.hotpath.job.step import phases, ranges


def _switch(on: bool) -> None:
    importlib.import_module(ranges.SWITCH_MODULE).configure_nvtx_profiling(on)


class _Ranges(phases.Listener):
    def __init__(self) -> None:
        self.window: range | None = None  # None leaves the switch to others
        self._depths: list[int | None] = []

    def enter(self, phase: Phase) -> None:
        if phase is Phase.ITERATION and self.window is not None:
            _switch(phases.step in self.window)
        self._depths.append(ranges.push(phase.value) if ranges.enabled() else None)

    def exit(self, phase: Phase) -> None:
        if (depth := self._depths.pop()) is not None:
            ranges.close_to(depth)


_listener = _Ranges()


def _listen() -> None:
    # For good, not just for the loop: the last checkpoint and evaluation come after it.
    if _listener not in phases.listeners:
        phases.listeners.insert(0, _listener)


def _whole_run(original: Callable[..., Any], module: ModuleType) -> Callable[..., Any]:
    @functools.wraps(original)
    def validate_args(args: Any, *rest: Any, **kwargs: Any) -> Any:
        if getattr(args, "nvtx_ranges", False) and not args.profile:
            _switch(True)
        return original(args, *rest, **kwargs)

    return validate_args


def _on_switch(original: Callable[..., Any], module: ModuleType) -> Callable[..., Any]:
    @functools.wraps(original)
    def configure_nvtx_profiling(*args: Any, **kwargs: Any) -> Any:
        _listen()  # only now, so a run without ranges pays nothing for them
        return original(*args, **kwargs)

    return configure_nvtx_profiling


@contextlib.contextmanager
def _profiled_window(args: Any) -> Iterator[None]:
    profiled = args.profile and getattr(args, "nvtx_ranges", False)
    if profiled and (not args.profile_ranks or torch.distributed.get_rank() in args.profile_ranks):
        # Megatron's profile steps count from 0, and ours from 1.
        _listener.window = range(args.profile_step_start + 1, args.profile_step_end + 1)
        _listen()
    try:
        yield
    finally:
        if _listener.window is not None and phases.step + 1 not in _listener.window:
            _switch(False)
        _listener.window = None


PATCH = Patch(
    name="nvtx-ranges",
    reason="Upstream has no NVTX range on the step, and --nvtx-ranges needs --profile to work.",
    swaps=(
        Swap(f"{ranges.SWITCH_MODULE}:configure_nvtx_profiling", _on_switch, (ranges.SWITCH,)),
        Swap("megatron.training.arguments:validate_args", _whole_run),
        listening(_profiled_window),
    ),
    requires=("phases",),
    asked_by=("--nvtx-ranges",),
)

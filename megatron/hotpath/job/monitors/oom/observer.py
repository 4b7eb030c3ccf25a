"""Notes the state of the GPU when a request for its memory fails.

torch calls the observer just before it raises, on the thread that asked, and after it has released
the allocator's lock. An error from the observer would replace torch's, so none may escape. The job
may yet catch torch's error, so the observer only keeps a note, which holds no tensor. The watchdog
asks for it if the error ends the rank.
"""

import contextlib
import functools
import sys
from typing import Any, NamedTuple

import torch

from megatron.hotpath.formats.memory import Launch, OutOfMemory
from megatron.hotpath.job.monitors.oom import launch, modules
from megatron.hotpath.job.monitors.oom.peaks import PeriodPeaks
from megatron.hotpath.job.step import phases

_DEFAULT_POOL = (0, 0)


class _Observation(NamedTuple):
    step: int
    state: OutOfMemory
    node: modules.BackwardNode | None


_latest: _Observation | None = None


def attach() -> None:
    """Attach the observer, unless that would initialise CUDA. torch has no way to detach it."""
    if torch.cuda.is_initialized():
        _attach_once()


@functools.cache
def _attach_once() -> None:
    with contextlib.suppress(AttributeError, RuntimeError):  # another torch, or another allocator
        torch._C._cuda_attach_out_of_memory_observer(_observe)


def _observe(device: int, asked: int, allowed: int, free: int) -> None:
    global _latest
    _latest = None
    with contextlib.suppress(Exception):
        state = _state_of(device)
        state.asked, state.free = asked, free
        state.allowed = allowed if 0 < allowed < state.total else None
        _latest = _Observation(phases.step, state, modules.backward_node())


def _state_of(device: int) -> OutOfMemory:
    card = torch.cuda.get_device_properties(device)
    held, reserved = torch.cuda.memory_allocated(device), torch.cuda.memory_reserved(device)
    segments: list[dict[str, Any]] = []
    with contextlib.suppress(RuntimeError):  # only torch's own allocator lists its segments
        segments = [each for each in torch.cuda.memory_snapshot() if each["device"] == device]
    return OutOfMemory(
        card.total_memory,
        held,
        reserved,
        in_private_pools=sum(
            each["total_size"] - each["allocated_size"]
            for each in segments
            if tuple(each.get("segment_pool_id", _DEFAULT_POOL)) != _DEFAULT_POOL
        ),
        expandable=any(each.get("is_expandable") for each in segments),
        gpu=card.name,
    )


class Describer:
    """Create it at start-up, while `sys.argv` and `__main__` are still the script's."""

    def __init__(self, peaks: PeriodPeaks) -> None:
        self._peaks = peaks
        self._script, self._words = launch.users_script(), sys.argv[1:]
        self._described: OutOfMemory | None = None

    @functools.cached_property
    def _launch(self) -> Launch | None:
        return launch.describe(self._script, self._words)

    def describe(self, error: BaseException) -> OutOfMemory | None:
        """Return the state of the GPU at an error that says that it is out of memory."""
        if not torch.cuda.is_initialized():
            return None
        node = None
        if not isinstance(error, torch.cuda.OutOfMemoryError):  # cuBLAS, NCCL or CUDA itself
            state = _state_of(torch.cuda.current_device())
            with contextlib.suppress(RuntimeError):
                state.free = torch.cuda.mem_get_info()[0]
        elif _latest and _latest.step == phases.step:
            _, state, node = _latest
            if self._described is state:  # a script that retries inside `except` asks in each phase
                return state
        else:
            return None
        self._described, state.launch = state, self._launch
        state.module, state.module_is_before = modules.at_fault(error, node)
        state.at_rest = self._peaks.at_rest
        state.operation = node.name if node else ""
        return state

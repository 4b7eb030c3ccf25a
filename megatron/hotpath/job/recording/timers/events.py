"""The device's side of a timer: which threads may mark the device, and on which clock."""

import os
import threading
from typing import NamedTuple

import torch

from megatron.hotpath.job.recording.clock import DeviceClock, Event

_clocks: dict[int, DeviceClock] = {}  # an event belongs to the GPU it was first recorded on
os.register_at_fork(after_in_child=_clocks.clear)


class Mark(NamedTuple):
    clock: DeviceClock
    event: Event


def mark() -> Mark | None:
    """Queue an event on the current stream. CUDA must be initialised.

    Only the training thread and autograd's do. On any other, CUDA's current device is GPU 0
    whatever the rank, and an event there could spoil a graph capture.
    """
    training = threading.get_ident() == threading.main_thread().ident
    if not training and torch._C._current_graph_task_id() < 0:
        return None
    index = torch.cuda.current_device()
    if (clock := _clocks.get(index)) is None:
        # Before Megatron picks this rank's GPU, an event would cost every rank a context on GPU 0.
        if not torch._C._cuda_hasPrimaryContext(index):
            return None
        clock = _clocks[index] = DeviceClock(torch.cuda)
    event = clock.mark()
    return None if event is None else Mark(clock, event)


def seconds_between(start: Mark, end: Mark, wait: bool) -> float | None:
    """None if the device is not there yet. Otherwise the marks are used up."""
    clock, pair = start.clock, (start.event, end.event)
    for event in pair:  # they may be on different streams
        if not clock.passed(event):
            if not wait or clock.capturing():
                return None
            event.synchronize()
    seconds = max(clock.elapsed_ms(*pair), 0.0) / 1000
    clock.release(pair)
    return seconds

"""The `step-record` patch: records each step's phases, and the waits for other ranks in them.

Upstream's timers stall the GPU, and cannot tell a slow rank from the ranks that wait for it. The
recorder listens to the phases, and waits.py times the collectives. Neither adds a collective.
"""

import contextlib
import functools
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from megatron.hotpath.base import console, settings
from megatron.hotpath.engine import Call, Patch, Swap, banner
from megatron.hotpath.formats.phases import Phase
from megatron.hotpath.job.loops import CORE, Loop, for_each_loop
from megatron.hotpath.job.monitors.record import (
    compiles,
    experts,
    saves,
    start_up,
    token_ids,
    waits,
)
from megatron.hotpath.job.step import clock, graph_capture, host_gauge, phases

if TYPE_CHECKING:
    from megatron.hotpath.formats.pulse import GpuPosition
    from megatron.hotpath.job.monitors.record.recorder import Recorder

_OPERATIONS = "num_floating_point_operations_so_far"
_CALCULATOR = "megatron.core.num_microbatches_calculator"
_PEAKS = ("allocated_bytes", "reserved_bytes")


class _LoopCounts(phases.Listener):
    """Adds to each step the counts that only the loop knows: tokens, operations and the like."""

    order = phases.Order.WORK  # so that it hears a step end before the recorder does

    def __init__(self, loop: Loop, recorder: "Recorder") -> None:
        self._loop, self._recorder = loop, recorder
        # From Core 0.21, the model's `seq_length` is that of its position embeddings.
        self._length = loop.setting("dataset", "seq_length", loop.setting("model", "seq_length", 0))
        self._operations: float | None = None  # the total after the last step
        self._other_bytes = 0

    def add(self, operations: object) -> None:
        calculator, counts = sys.modules[_CALCULATOR], self._recorder.counts
        counts["microbatches"] = calculator.get_num_microbatches()
        counts["tokens"] = calculator.get_current_running_global_batch_size() * self._length
        counts["skipped_updates"] = 1 if self._loop.skipped_update else 0
        if isinstance(operations, int | float):  # reading a tensor would be a wait
            if self._operations is not None:
                counts["mega_operations"] = round(max(0, operations - self._operations) / 1e6)
            self._operations = operations
        self._add_memory()

    def exit(self, phase: Phase) -> None:
        """Add the counts of a loop on Core. It knows its tokens only from `hotpath.step`."""
        if phase is Phase.ITERATION and CORE.step_is_whole:
            self._recorder.counts["tokens"] = CORE.tokens
            self._recorder.counts["skipped_updates"] = int(CORE.skipped_update)
            self._add_memory()

    def _add_memory(self) -> None:
        # Ask only once, after NCCL has made its buffers: the call takes a lock in the driver.
        if self._recorder.steps == 1 and torch.cuda.is_initialized():
            free, total = torch.cuda.mem_get_info()
            self._other_bytes = max(0, total - free - torch.cuda.memory_reserved())
        self._recorder.counts["other_gpu_bytes"] = self._other_bytes


_counts: _LoopCounts | None = None


def _allocator_counts(device: int) -> dict[str, int]:
    # We never reset the peaks, since Megatron logs them.
    try:
        stats = torch.cuda.memory_stats_as_nested_dict(device)
        peaks = {name: stats[name]["all"]["peak"] for name in _PEAKS}
        held = stats["allocated_bytes"]["all"]["current"]
        return {"allocator_retries": stats["num_alloc_retries"], "held_bytes": held, **peaks}
    except (RuntimeError, KeyError):  # the job does not use torch's caching allocator
        return {}


def _make_recorder(
    loop: Loop, directory: Path | None, timed: start_up.StartUp | None
) -> "Recorder":
    # These need msgspec, and a job that keeps no record can train without it.
    from megatron.hotpath.job.monitors.record import attempt
    from megatron.hotpath.job.monitors.record.core_recorder import CoreRecorder
    from megatron.hotpath.job.monitors.record.recorder import Recorder

    start, shares_a_pass = attempt.describe(loop)
    if timed:
        timed.add_to(start)
    gpu_clock = clock.device_clock()
    gpu = torch.cuda.current_device() if gpu_clock else None
    allocator = None if gpu is None else functools.partial(_allocator_counts, gpu)
    sees_updates = bool(loop.functions.train_step)
    directory = directory and directory.absolute()
    kind = CoreRecorder if loop is CORE else Recorder
    return kind(directory, start, gpu_clock, allocator, shares_a_pass, sees_updates, gpu)


@contextlib.contextmanager
def _recording(loop: Loop) -> Iterator[None]:
    global _counts
    timed = start_up.take()
    directory = settings.current.record_dir(loop.setting("logger", "tensorboard_dir"))
    shown = shlex.quote(str(directory))
    if directory:
        console.say(f"the record goes to {shown}")
    else:
        how = "set HOTPATH_DIR" if loop is CORE else "add --hotpath-dir DIR"
        console.say(f"no record is kept: {how} for `hotpath report` and `status`")
        if not loop.wandb():  # the rank that has W&B times its steps for the dashboard
            yield
            return
    waits.recorder = recorder = _make_recorder(loop, directory, timed)
    _counts = _LoopCounts(loop, recorder)
    compiles.reset()
    counting = phases.listening(_counts) if loop is CORE else contextlib.nullcontext()
    try:
        with host_gauge.running(), phases.listening(recorder), counting:
            yield
    finally:
        waits.recorder = _counts = None
        recorder.close()
        if recorder.steps and directory:
            console.say(f"To see where the time went: hotpath report {shown}")
        elif loop is CORE and not (hasattr(sys, "last_exc") or CORE.exit_request):
            banner.fault(
                "step-record", "no update was seen. Put each step in `with hotpath.step():`"
            )


def gpu_position() -> "GpuPosition | None":
    """Return how far the GPU has got in this step, for the watchdog."""
    return recorder.gpu_position() if (recorder := waits.recorder) else None


def _add_counts(loop: Loop, call: Call) -> None:
    if _counts and loop.running:
        _counts.add(call.arguments.get(_OPERATIONS))


def _loop_swaps(loop: Loop) -> tuple[Swap, ...]:
    return (
        *start_up.swaps(loop),
        *saves.swaps(loop),
        loop.hook(
            "decide_exit",
            _add_counts,
            parameters=(_OPERATIONS,),
            provides="tokens, operations and skipped updates in the record",
        ),
        loop.while_training(token_ids.checking),
        loop.while_training(_recording),
    )


PATCH = Patch(
    name="step-record",
    reason="Records each rank's phases and waits in every step, for `hotpath report`.",
    swaps=(
        *waits.SWAPS,
        *compiles.SWAPS,
        *experts.SWAPS,
        *graph_capture.swaps(),
        *for_each_loop(_loop_swaps),
        *start_up.swaps(CORE),
        CORE.while_training(_recording),
    ),
    requires=("phases",),
    asked_by=("--hotpath-dir",),
    needs_loop=True,
    on_uninstall=start_up.discard,
)

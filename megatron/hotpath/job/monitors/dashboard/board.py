"""Averages the record's steps over each logging interval, and gives the means to the writers.

The record's thread does the sums, and writes to TensorBoard. A step's times on the GPU are known
only in the next step, and W&B drops a value whose step has passed. So the training thread gives W&B
the steps that are known by then, in the logging step's own row.
"""

import contextlib
import threading
import time
from typing import Any

from megatron.hotpath.base import console
from megatron.hotpath.formats.phases import OCCASIONAL, Phase
from megatron.hotpath.formats.record import Start, Step
from megatron.hotpath.formats.step_figures import Averager, StepFigures
from megatron.hotpath.job.monitors.dashboard.goodput import RunningGoodput

_NEVER_WAITING = (*OCCASIONAL, Phase.GC.key)  # the record times no wait in these


def _scalars(figures: StepFigures, goodput: float | None) -> dict[str, float]:
    waits = {p: s for p, s in figures.wait_seconds.items() if p not in _NEVER_WAITING}
    found = {
        "step_ms": 1000 * figures.step_seconds,
        **{f"phase_ms/{phase}": 1000 * s for phase, s in figures.phase_seconds.items()},
        "wait_ms/total": 1000 * sum(waits.values()),
        **{f"wait_ms/{phase}": 1000 * s for phase, s in waits.items()},
        "goodput": goodput,
        "skipped_updates": figures.skipped_share,
        "tokens_per_second": figures.tokens_per_second,
        "tflops_per_gpu": figures.tflops_per_gpu,
        "mfu": figures.mfu,
        **{f"memory_gib/{kind}": size / 2**30 for kind, size in figures.memory_bytes.items()},
    }
    return {f"hotpath/{name}": value for name, value in found.items() if value is not None}


class _Tally:
    """One attempt's sums. The two writers get means over different steps."""

    def __init__(self, start: Start, not_before: float) -> None:
        self.goodput = RunningGoodput(start, not_before)
        self.for_tensorboard, self.for_wandb = Averager(start), Averager(start)


class Board:
    _closed_at = 0.0  # a job may restart inside its process

    def __init__(
        self, tensorboard: Any, *, has_wandb: bool, log_interval: int, tensorboard_interval: int
    ) -> None:
        # The steps between two points: TensorBoard's logging steps, at least a log interval apart.
        self.interval = log_interval + -log_interval % tensorboard_interval
        self._tensorboard, self._has_wandb = tensorboard, has_wandb
        self._tensorboard_interval = tensorboard_interval
        self._tally: _Tally | None = None
        self._due = 0  # the step of TensorBoard's next point
        self._lock = threading.Lock()  # for what both threads use. It is never held over a write

    def observe(self, start: Start, steps: list[Step]) -> None:
        """Add the steps that have finished. The record's thread calls this."""
        if self._tally is None:
            self._tally = _Tally(start, Board._closed_at)
        for step in steps:
            if step.step > self._due:
                self._write(self._due)  # if that step was not recorded, its point is still due
                self._due = step.step + -step.step % self.interval
            with self._lock:
                self._tally.goodput.add(step)
                if self._has_wandb:
                    self._tally.for_wandb.add(step)
            if self._tensorboard:
                self._tally.for_tensorboard.add(step)
                if step.step == self._due:
                    self._write(step.step)

    def log_to(self, wandb: Any, step: int) -> None:
        """Add the steps since the last call to W&B's row for `step`."""
        if not (self._has_wandb and self._tally):
            return
        with self._lock:
            figures, goodput = self._tally.for_wandb.take(), self._tally.goodput.share()
        if figures is None:
            return
        try:
            wandb.log(_scalars(figures, goodput) | {"hotpath/last_step": figures.last_step}, step)
        except Exception as error:  # whatever the error, training goes on
            self._has_wandb = False
            _warn("W&B", error)

    def close(self) -> None:
        """Write the last interval, which may be short. Call it when the record has closed."""
        Board._closed_at = time.time()
        last = self._tally and self._tally.for_tensorboard.last
        if last and last.step % self._tensorboard_interval == 0:
            self._write(last.step)
        if last and self._tensorboard:
            with contextlib.suppress(Exception):  # the job's own writes report a full disk
                self._tensorboard.flush()

    def _write(self, step: int) -> None:
        if not (self._tensorboard and self._tally):
            return
        if (figures := self._tally.for_tensorboard.take()) is None:
            return
        scalars = _scalars(figures, self._tally.goodput.share())
        try:
            from tensorboard.compat.proto.summary_pb2 import Summary

            # One event holds them all. `add_scalar` makes one for each, and may be held or wrapped.
            values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
            if file := self._tensorboard.file_writer:  # None if the script has closed the writer
                file.add_summary(Summary(value=values), step, figures.last_time)
        except Exception as error:  # whatever the error, the record goes on
            self._tensorboard = None
            _warn("TensorBoard", error)


def _warn(writer: str, error: Exception) -> None:
    with contextlib.suppress(OSError, ValueError):  # the log may be on the same full disk
        console.warn(f"{writer} gets no more hotpath/ scalars: {type(error).__name__}")

"""Switches the audit on for its steps, and prints it after the last of them."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist

from megatron.hotpath.base import console, settings
from megatron.hotpath.engine import current
from megatron.hotpath.formats.phases import Phase
from megatron.hotpath.job.monitors.audit import calls, listing, waits, workers
from megatron.hotpath.job.monitors.audit.sites import SiteCounter
from megatron.hotpath.job.step import phases


@contextlib.contextmanager
def watching(gpu: bool) -> Iterator[SiteCounter]:
    """Audit this process during the block."""
    counter = SiteCounter()
    with contextlib.ExitStack() as undo:
        undo.enter_context(waits.explicit(counter))
        if not gpu:
            from megatron.hotpath.job.monitors.audit.would_wait import on_a_cpu

            undo.enter_context(on_a_cpu(counter))
        watched = undo.enter_context(calls.watching(counter))
        if gpu:
            undo.enter_context(waits.on_a_gpu(counter, watched))
        yield counter


class AuditWindow(phases.Listener):
    def __init__(
        self, steps: range, loop: str = "", deliver: Callable[[list[str], str], None] | None = None
    ) -> None:
        """Audit `steps`, and have rank 0 print the result of all ranks.

        `loop` is as in the record. If it is set, a step ends at its update, and the audit goes on
        until the next step begins: the loop reads and logs its numbers in between.

        With `deliver`, nothing is printed: each rank passes it its own audit's lines and digest.
        """
        self._steps, self._loop, self._deliver = steps, loop, deliver
        self._rank = dist.get_rank() if dist.is_initialized() else 0
        self._gpu = settings.current.device == "cuda"
        self._undo = contextlib.ExitStack()
        self._counter: SiteCounter | None = None
        self._workers = workers.WorkerAudit()
        self._first = self._last = 0
        self._outer_exception = sys.exception()  # training may run inside a script's `except`

    def enter(self, phase: Phase) -> None:
        if phase is Phase.ITERATION and phases.step > self._steps[-1]:
            self._finish(together=True)
        elif phase is Phase.ITERATION and self._counter is None and phases.step in self._steps:
            self._first = phases.step
            self._workers = self._undo.enter_context(workers.watching())
            self._counter = self._undo.enter_context(watching(self._gpu))
        if phase is Phase.ITERATION and self._counter is not None:
            phases.watched[phases.step], self._last = "audit", phases.step

    def exit(self, phase: Phase) -> None:
        if phase is Phase.ITERATION and phases.step >= self._steps[-1] and not self._loop:
            self._finish(together=True)

    def close(self) -> None:
        self._finish(together=not self._loop)  # such a loop ends at exit, with its groups gone

    def _finish(self, *, together: bool) -> None:
        phases.remove(self)
        counter, self._counter = self._counter, None
        if counter is None:
            return
        self._undo.close()
        # Copy the sites, since another thread may still be inside its last callback.
        own = listing.RankAudit(dict(counter.sites), self._workers, counter.calls_on_our_threads)
        if together and sys.exception() is self._outer_exception and not self._deliver:
            everyone: list[Any] = [None] * dist.get_world_size()
            dist.all_gather_object(everyone, own)
            ranks = dict(enumerate(everyone))
        else:  # other ranks may not be here, and a collective could hang
            ranks = {self._rank: own}
        if self._deliver or self._rank == 0:
            states = {status.patch.name: str(status.state) for status in current.statuses()}
            steps = range(self._first, self._last + 1)
            lines = list(listing.lines(ranks, steps, states, self._gpu, self._loop))
            if self._deliver:
                self._deliver(lines, own.digest())
            else:
                console.say("\n".join(lines))

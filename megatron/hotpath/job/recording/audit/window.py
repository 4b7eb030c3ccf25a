"""Switches the audit on for its steps, and prints it after the last."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist

from megatron.hotpath.base import console, settings
from megatron.hotpath.engine import current
from megatron.hotpath.formats.phases import Phase
from megatron.hotpath.job.recording.audit import calls, listing, waits, workers
from megatron.hotpath.job.recording.audit.ledger import Ledger
from megatron.hotpath.job.step import phases


@contextlib.contextmanager
def watching(gpu: bool) -> Iterator[Ledger]:
    ledger = Ledger()
    with contextlib.ExitStack() as undo:
        undo.enter_context(waits.explicit(ledger))
        if not gpu:
            from megatron.hotpath.job.recording.audit.would_wait import on_a_cpu

            undo.enter_context(on_a_cpu(ledger))
        watched = undo.enter_context(calls.watching(ledger))
        if gpu:
            undo.enter_context(waits.on_a_gpu(ledger, watched))
        yield ledger


class AuditWindow(phases.Listener):
    order = phases.Order.AUDIT

    def __init__(self, steps: range, deliver: Callable[[list[str]], None] | None = None) -> None:
        """With `deliver`, the audit is this rank's alone, and is not printed."""
        self._steps, self._deliver = steps, deliver
        self._gpu = settings.current.device == "cuda"
        self._undo = contextlib.ExitStack()
        self._ledger: Ledger | None = None
        self._workers = workers.Heard()
        self._first = 0
        self._handling = sys.exception()  # training may run inside a script's `except`

    def enter(self, phase: Phase) -> None:
        if phase is Phase.ITERATION and self._ledger is None and phases.step in self._steps:
            self._first = phases.step
            self._workers = self._undo.enter_context(workers.watching())
            self._ledger = self._undo.enter_context(watching(self._gpu))
        if phase is Phase.ITERATION and self._ledger is not None:
            phases.watched[phases.step] = "audit"

    def exit(self, phase: Phase) -> None:
        if phase is Phase.ITERATION and phases.step >= self._steps[-1]:
            self.close()

    def close(self) -> None:
        phases.remove(self)
        ledger, self._ledger = self._ledger, None
        if ledger is None:
            return
        self._undo.close()
        # A copy, since another thread may be inside its last callback.
        own = dict(ledger.sites), self._workers
        if sys.exception() is self._handling and not self._deliver:
            everyone: list[Any] = [None] * dist.get_world_size()
            dist.all_gather_object(everyone, own)
            ranks = dict(enumerate(everyone))
        else:  # other ranks may not be here, and a collective could hang
            ranks = {dist.get_rank(): own}
        if self._deliver or dist.get_rank() == 0:
            states = {status.patch.name: str(status.state) for status in current.statuses()}
            steps = range(self._first, phases.step + 1)
            sites = {rank: seen[0] for rank, seen in ranks.items()}
            heard = {rank: seen[1] for rank, seen in ranks.items()}
            lines = list(listing.lines(sites, steps, states, self._gpu, heard))
            self._deliver(lines) if self._deliver else console.say("\n".join(lines))

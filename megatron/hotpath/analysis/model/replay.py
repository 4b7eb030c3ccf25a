"""The step that some work would take. docs/report.md gives the method.

A step is its slowest lane, then the slowest optimizer, then the transfers. A lane is its pipeline,
and then the longest that one of its ranks spent in the loop's own code and in garbage collection.
"""

import numpy as np

from megatron.hotpath.analysis.model import pipeline
from megatron.hotpath.analysis.model.layout import Layout
from megatron.hotpath.analysis.model.work import Work, work_of
from megatron.hotpath.analysis.sources.run import Batch, Run
from megatron.hotpath.analysis.steps import Grid, Series, members_of, quantile, worst

_AFTER_THE_PASSES = ("grad_sync", "gate", "optimizer", "logging", "other")
_TOO_LONG = 1.1
_PIECE = 1 << 21  # figures replayed at once, which bounds the memory


class Model:
    def __init__(self, run: Run) -> None:
        self.run, self.layout = run, Layout(run.starts)
        self.work = work_of(run, self.layout)
        # A transfer's true length is the wait of the last rank to arrive, which is the least wait.
        self.transfer_ms = self._true_length(self._after_the_passes())
        self.hop_ms = self._true_length(self._least_gaps())
        self.in_pass_ms = self._transfers_in_passes()
        self.turns_ms: Series = np.zeros(len(run.steps))
        if run.traced:  # which can tell a wait within the step from a transfer
            least = self.transfer_ms + worst(self.in_pass_ms.sum(axis=0))
            share = np.minimum(1, run.traced.true_ms / np.fmax(least, 1e-9))
            self.transfer_ms, self.in_pass_ms = self.transfer_ms * share, self.in_pass_ms * share
            self.turns_ms = run.traced.turns_ms
        self.pipelined = self.layout.stage_count > 1
        self.replayed = self.replay(self.work)
        # A fork's schedule may have less of a bubble, and in a graph the passes hold the waits.
        if self.pipelined and np.median(self.replayed) > _TOO_LONG * run.step_ms:
            self.pipelined = False
            self.replayed = self.replay(self.work)

    def replay(self, work: Work, *, transfers: bool = True, bubble: bool = True) -> Series:
        step_ms, bubble = np.empty(len(self.run.steps)), bubble and self.pipelined
        for batch, piece in self.pieces():
            columns, ms = batch.columns[piece], self.passes(work, batch, piece, transfers)
            hop_ms = self.hop_ms[columns] * transfers
            lanes = pipeline.length(batch.schedule, ms, hop_ms) if bubble else pipeline.busiest(ms)
            step_ms[columns] = self.with_the_rest(lanes, work, columns)
        return step_ms + self.transfer_ms * transfers + self.turns_ms * (work.even is not True)

    def pieces(self) -> list[tuple[Batch, slice]]:
        found = []
        for batch in self.run.batches:
            width = max(1, _PIECE // (batch.schedule.passes * self.layout.rows.size))
            found += [(batch, slice(at, at + width)) for at in range(0, len(batch.columns), width)]
        return found

    def passes(self, work: Work, batch: Batch, piece: slice, transfers: bool = True) -> Grid:
        """By direction, place, stage, lane and step. A group's pass is its slowest member's."""
        columns, count = batch.columns[piece], batch.schedule.passes
        own = np.stack([work.ms["forward"][:, columns], work.ms["backward"][:, columns]])
        ms = _shares(work, batch, piece) * own[:, None]
        ms[0] += work.ms["data"][:, columns] / count
        ms = self.layout.by_group(ms)
        if transfers:
            ms += self.in_pass_ms[:, None, :, None][..., columns] / count
        return np.broadcast_to(ms, (2, count, *ms.shape[2:]))

    def with_the_rest(self, lanes: Grid, work: Work, columns: np.ndarray) -> Series:
        """From the length of each lane's pipeline to the step, but for the last transfers."""
        between = self.layout.by_group(work.ms["loop"][:, columns] + work.ms["gc"][:, columns])
        slowest = (lanes + between.max(axis=0)).max(axis=0)
        return np.asarray(slowest + work.ms["optimizer"][:, columns].max(axis=0))

    def _true_length(self, waits: Grid) -> Series:
        if not (self.run.whole or self.run.traced):  # the last to arrive may be a missing one
            return np.zeros(len(self.run.steps), np.float32)
        least = waits.min(axis=0)
        return np.nan_to_num(np.where(np.isnan(least), quantile(least, 0.5, axis=0), least))

    def _after_the_passes(self) -> Grid:
        return np.asarray(sum(self.run.wait_ms[name] for name in _AFTER_THE_PASSES))

    def _least_gaps(self) -> Grid:
        """With a single microbatch, no stage ever finds its input ready."""
        return self.run.least_gap_ms * (self.run.counts["microbatches"] > 1)

    def _transfers_in_passes(self) -> Grid:
        """By direction, stage and step: what a stage's passes took beyond their slowest member."""
        run = self.run
        found = np.zeros((2, self.layout.stage_count, len(run.steps)), np.float32)
        whole = np.stack([run.phase_ms["forward"] + run.phase_ms["data"], run.phase_ms["backward"]])
        waits = np.stack([run.wait_ms["forward"] + run.wait_ms["data"], run.wait_ms["backward"]])
        if not ((run.whole or run.traced) and np.nanmax(waits) > 0):
            return found
        shortest = -self.layout.by_group(-whole)
        for batch, piece in self.pieces():
            columns = batch.columns[piece]
            working = self.passes(self.work, batch, piece, transfers=False).sum(axis=1)
            found[..., columns] = np.fmin.reduce(shortest[..., columns] - working, axis=2)
        for rows in members_of(self.layout.stages):
            stage = self.layout.stages[rows[0]]
            found[:, stage] = np.minimum(found[:, stage], waits[:, rows].min(axis=1))
        return np.nan_to_num(found).clip(0)


def _shares(work: Work, batch: Batch, piece: slice) -> Grid:
    """Each pass's share of its rank's time in that direction."""
    schedule = batch.schedule
    alike = np.full((1, 1, 1, 1), 1 / schedule.passes, np.float32)
    if batch.passes is None or (work.even is True and (schedule.chunks == 1 or work.even_chunks)):
        return alike
    shares = batch.passes[..., piece] + 1e-6  # so a rank that does not tell has them all alike
    shares /= shares.sum(axis=1, keepdims=True)
    by_chunk = shares.reshape(2, schedule.chunks, schedule.microbatches, *shares.shape[2:])
    if work.even is False and not work.even_chunks:
        return shares
    means = by_chunk.mean(axis=2, keepdims=True)
    if work.even is not False:
        where = True if work.even is True else work.even[:, batch.columns[piece]]
        np.copyto(by_chunk, means, where=where)
    if work.even_chunks:
        by_chunk *= alike / means
    return by_chunk.reshape(shares.shape)

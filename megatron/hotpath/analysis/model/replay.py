"""Computes how long a step would take with given work.

A step is its slowest lane, then the slowest optimizer, then the transfers. A lane is its pipeline,
and then the longest that one of its ranks spent in the loop's own code and in garbage collection.
"""

import numpy as np

from megatron.hotpath.analysis.grids import (
    Grid,
    Series,
    max_over_ranks,
    mean,
    quantile,
    rows_by_group,
)
from megatron.hotpath.analysis.model import pipeline
from megatron.hotpath.analysis.model.layout import Layout
from megatron.hotpath.analysis.model.work import IN_PASSES, Work, work_of
from megatron.hotpath.analysis.sources.run import Batch, Run

_AFTER_THE_PASSES = ("grad_sync", "gate", "optimizer", "logging", "other")
_MAX_OVERSHOOT = 1.1  # a replay this many times the real step has the wrong schedule
_PIECE_SIZE = 1 << 21  # the number of figures replayed at once, which bounds the memory


class StepModel:
    """A run's work and transfers, and `replayed`, the step times that they give."""

    def __init__(self, run: Run) -> None:
        self.run, self.layout = run, Layout(run.starts)
        self.work = work_of(run, self.layout)
        # A transfer's true length is the wait of the last rank to arrive, which is the least wait.
        self.transfer_ms = self._least_wait(self._after_the_passes())
        self.hop_ms = self._least_wait(self._least_gaps())
        self.in_pass_ms = self._transfers_in_passes()
        self.turns_ms: Series = np.zeros(len(run.steps))
        if run.traced:  # a trace tells a wait for a peer from the transfer itself
            least = self.transfer_ms + max_over_ranks(self.in_pass_ms.sum(axis=0))
            share = np.minimum(1, run.traced.true_ms / np.fmax(least, 1e-9))
            self.transfer_ms, self.in_pass_ms = self.transfer_ms * share, self.in_pass_ms * share
            self.turns_ms = run.traced.turns_ms
        self.pipelined = self.layout.stage_count > 1
        # The share by which each step's real lanes lay further apart than its replayed ones.
        self._stretch: Series = np.zeros(len(run.steps))
        self.replayed = self.replay(self.work)
        if run.traced and self.pipelined:
            self._stretch = self._measure_stretch()
            self.replayed = self.replay(self.work)
        # Replay without the bubble if it makes the step too long. A fork's schedule may have a
        # smaller bubble, and in a CUDA graph the recorded passes already include the waits.
        if self.pipelined and np.median(self.replayed) > _MAX_OVERSHOOT * run.step_ms:
            self.pipelined = False
            self.replayed = self.replay(self.work)

    def replay(self, work: Work, *, transfers: bool = True, bubble: bool = True) -> Series:
        """Return each step's length with this work, optionally without transfers or the bubble."""
        step_ms, bubble = np.empty(len(self.run.steps)), bubble and self.pipelined
        for batch, piece in self.pieces():
            columns, ms = batch.columns[piece], self.passes(work, batch, piece, transfers)
            hop_ms = self.hop_ms[columns] * transfers
            lanes = pipeline.length(batch.schedule, ms, hop_ms) if bubble else pipeline.busiest(ms)
            if bubble:
                lanes = lanes + self._stretch[columns] * (lanes - lanes.min(axis=0))
            step_ms[columns] = self.step_from_lanes(lanes, work, columns)
        return (
            step_ms
            + self.transfer_ms * transfers
            + self.turns_ms * (work.even_microbatches is not True)
        )

    def pieces(self) -> list[tuple[Batch, slice]]:
        """Split each batch size's steps into slices that are small enough to replay at once."""
        found = []
        for batch in self.run.batches:
            width = max(1, _PIECE_SIZE // (batch.schedule.passes * self.layout.rows.size))
            found += [(batch, slice(at, at + width)) for at in range(0, len(batch.columns), width)]
        return found

    def passes(self, work: Work, batch: Batch, piece: slice, transfers: bool = True) -> Grid:
        """Return the passes' lengths by direction, place, stage, lane and step.

        A group's pass is as long as its slowest member's.
        """
        columns, count = batch.columns[piece], batch.schedule.passes
        own = np.stack([work.ms["forward"][:, columns], work.ms["backward"][:, columns]])
        ms = _shares(work, batch, piece) * own[:, None]
        ms[0] += work.ms["data"][:, columns] / count
        ms = self.layout.by_group(ms)
        if transfers:
            ms += self.in_pass_ms[:, None, :, None][..., columns] / count
        return np.broadcast_to(ms, (2, count, *ms.shape[2:]))

    def step_from_lanes(self, lanes: Grid, work: Work, columns: np.ndarray) -> Series:
        """Add the loop, garbage collection and the optimizer to each lane's pipeline length.

        The result is the step without the transfers that follow the passes.
        """
        between = self.layout.by_group(work.ms["loop"][:, columns] + work.ms["gc"][:, columns])
        slowest = (lanes + between.max(axis=0)).max(axis=0)
        return np.asarray(slowest + work.ms["optimizer"][:, columns].max(axis=0))

    def _measure_stretch(self) -> Series:
        """Return by what share the replay understates the slowest lane's lag behind the fastest.

        A trace without labels does not show which passes were slow, so the replay must guess. But
        the first stage begins and ends a lane, which gives the lane's real length. The result
        covers no more than the part of the step that the replay lacks.
        """
        run, replayed_lag = self.run, np.zeros(len(self.run.steps))
        for batch, piece in self.pieces():
            columns, ms = batch.columns[piece], self.passes(self.work, batch, piece)
            lanes = pipeline.length(batch.schedule, ms, self.hop_ms[columns])
            replayed_lag[columns] = np.ptp(lanes, axis=0)
        in_lane = run.own_ms(*IN_PASSES) + run.wait_ms["pipeline"]
        real_lag = np.ptp(self.layout.by_group(in_lane)[0], axis=0)
        lacking = np.minimum(real_lag - replayed_lag, mean(run.ordinary_ms, axis=0) - self.replayed)
        return np.asarray(np.nan_to_num(lacking / np.fmax(replayed_lag, 1e-6)).clip(0, 1))

    def _least_wait(self, waits: Grid) -> Series:
        if not (
            self.run.has_all_ranks or self.run.traced
        ):  # the last rank to arrive may be missing
            return np.zeros(len(self.run.steps), np.float32)
        least = waits.min(axis=0)
        return np.nan_to_num(np.where(np.isnan(least), quantile(least, 0.5, axis=0), least))

    def _after_the_passes(self) -> Grid:
        return np.asarray(sum(self.run.wait_ms[name] for name in _AFTER_THE_PASSES))

    def _least_gaps(self) -> Grid:
        """Return each rank's shortest wait before a pass, which is the length of one transfer.

        With a single microbatch no stage ever finds its input ready, so that length is unknown, and
        0.
        """
        return self.run.least_gap_ms * (self.run.counts["microbatches"] > 1)

    def _transfers_in_passes(self) -> Grid:
        """Return the communication inside passes, by direction, stage and step.

        That is the time that a stage's passes took beyond the work of their slowest member.
        """
        run = self.run
        found = np.zeros((2, self.layout.stage_count, len(run.steps)), np.float32)
        whole = np.stack([run.phase_ms["forward"] + run.phase_ms["data"], run.phase_ms["backward"]])
        waits = np.stack([run.wait_ms["forward"] + run.wait_ms["data"], run.wait_ms["backward"]])
        if not ((run.has_all_ranks or run.traced) and np.nanmax(waits) > 0):
            return found
        shortest = -self.layout.by_group(-whole)
        for batch, piece in self.pieces():
            columns = batch.columns[piece]
            working = self.passes(self.work, batch, piece, transfers=False).sum(axis=1)
            found[..., columns] = np.fmin.reduce(shortest[..., columns] - working, axis=2)
        for rows in rows_by_group(self.layout.stages):
            stage = self.layout.stages[rows[0]]
            found[:, stage] = np.minimum(found[:, stage], waits[:, rows].min(axis=1))
        return np.nan_to_num(found).clip(0)


def _shares(work: Work, batch: Batch, piece: slice) -> Grid:
    """Return each pass's share of its rank's time in that direction."""
    schedule = batch.schedule
    alike = np.full((1, 1, 1, 1), 1 / schedule.passes, np.float32)
    if batch.passes is None or (
        work.even_microbatches is True and (schedule.chunks == 1 or work.even_chunks)
    ):
        return alike
    # A rank that recorded no passes gets equal shares from the small constant.
    shares = batch.passes[..., piece] + 1e-6
    shares /= shares.sum(axis=1, keepdims=True)
    by_chunk = shares.reshape(2, schedule.chunks, schedule.microbatches, *shares.shape[2:])
    if work.even_microbatches is False and not work.even_chunks:
        return shares
    means = by_chunk.mean(axis=2, keepdims=True)
    if work.even_microbatches is not False:
        where = (
            True
            if work.even_microbatches is True
            else work.even_microbatches[:, batch.columns[piece]]
        )
        np.copyto(by_chunk, means, where=where)
    if work.even_chunks:
        by_chunk *= alike / means
    return by_chunk.reshape(shares.shape)

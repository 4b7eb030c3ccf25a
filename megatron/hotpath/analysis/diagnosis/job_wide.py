"""Finds causes that slow all ranks alike.

No rank stands out from its peers, so these causes show only against other steps, or in the
counters. Each is subtracted from the replayed step in which the ranks' own causes are fixed.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from megatron.hotpath.analysis.diagnosis import host_counters, trends
from megatron.hotpath.analysis.diagnosis.candidates import (
    Candidate,
    name_phase,
    name_rank,
    name_steps,
    ranks_of,
)
from megatron.hotpath.analysis.diagnosis.thresholds import MIN_RECURRENCES, Thresholds
from megatron.hotpath.analysis.grids import (
    Grid,
    Mask,
    Series,
    max_over_ranks,
    mean,
    quantile,
    rolling_sum,
)
from megatron.hotpath.analysis.model.replay import StepModel
from megatron.hotpath.analysis.model.work import PARTS, Work
from megatron.hotpath.analysis.setups import setup_of
from megatron.hotpath.analysis.sources.run import Run
from megatron.hotpath.base.text import name_numbers
from megatron.hotpath.formats.advice import table
from megatron.hotpath.formats.advice.remedy import sentences
from megatron.hotpath.formats.advice.setup import Setup

# A loop on Core may spend this much of a step between the phases, on its loss or on clipping.
_OWN_LOOPS_SHARE = 0.25
_NEARBY = 5  # counters are summed over this many steps, since the kernel's clock is coarse
_TICK_MS = 10  # the kernel's clock tick. One or two ticks land in system time by chance


class GrownPhase(NamedTuple):
    phase: str
    ranks: list[int]


class JobWideCauses:
    def __init__(
        self, model: StepModel, work: Work, step_ms: Series, thresholds: Thresholds
    ) -> None:
        self.model, self.run, self.work, self.thresholds = model, model.run, work, thresholds
        self.step_ms = step_ms  # the replayed step, without the causes found so far
        self.loop_ms = _median_over_ranks(work.ms["loop"])
        self.queued_ms = _median_over_ranks(self.run.counts["cpu_wait_us"]) / 1000
        self._taken = np.zeros_like(step_ms)
        own_work_ms = _OWN_LOOPS_SHARE * self.run.step_ms if self.run.starts[0].loop else 0
        self._most_loop_ms = max(thresholds.unexplained, own_work_ms)

    def candidates(self) -> Iterator[Candidate]:
        """Yield each cause that is found, and subtract its cost before looking for the next."""
        for find in (self._allocator, self._file_io, self._periodic_stall, self._slowdown):
            if found := find():
                assert isinstance(found.fix, np.ndarray)
                if self.run.per_step(found.fix) >= self.thresholds.cost:
                    self.step_ms, self._taken = self.step_ms - found.fix, self._taken + found.fix
                    yield found
                elif found.certain:
                    yield found

    def excess_loop_ms(self) -> Series:
        """Return each step's time in the loop's own code, if that is too long to be normal.

        The code between the phases should take almost no time.
        """
        loop_ms = self.loop_ms - self._taken
        # A profiler slows that code.
        if np.median(loop_ms) < self._most_loop_ms or self.run.traced:
            return np.zeros_like(loop_ms)
        return np.asarray(loop_ms - self.thresholds.cost).clip(0)

    def ideal_ms(self) -> float:
        """Return the mean of the remaining step time, over each batch size's undisturbed steps."""
        left, total = self.step_ms - self.excess_loop_ms(), 0.0
        for batch in self.run.batches:
            ms = self.run.in_each_step(left)[self.run.steps_of(batch)]
            total += len(ms) * ms[ms <= np.quantile(ms, 0.25) + self.thresholds.burst].mean()
        return float(total / len(self.run.all_steps))

    def _beyond_other_steps(self, marked: Mask) -> Series | None:
        """Return how much longer each marked step is than the median unmarked step.

        Return None if too few steps are unmarked.
        """
        lost, known = np.zeros_like(self.step_ms), False
        for batch in self.run.batches:
            ms, here = self.step_ms[batch.columns], marked[batch.columns]
            if (~here).sum() >= max(MIN_RECURRENCES, len(ms) / 10):
                lost[batch.columns], known = (ms - np.median(ms[~here])).clip(0) * here, True
        return lost if known else None

    def _allocator(self) -> Candidate | None:
        run, retries = self.run, np.nan_to_num(self.run.counts["allocator_retries"])
        steps = retries.any(axis=0)
        totals, count, when = run.total(retries), int(steps.sum()), name_steps(run, steps)
        if run.sample:
            totals, numbers = _retries_in_all_steps(run)
            count, when = len(numbers), f"in {name_numbers('step', numbers, 4)}"
        if count < 2:
            return None
        top, lost = int(totals.argmax()), self._beyond_other_steps(steps)
        return Candidate(
            "allocator",
            ranks_of(run, totals > 0),
            f"The CUDA allocator ran out of memory, emptied its cache and tried again "
            f"{when}; each retry waits for the GPU. {name_rank(run, top)} "
            f"had the most: {totals[top]:,.0f}.",
            host_counters.memory_advice(run),
            self.step_ms * 0 if lost is None else lost,
            certain=True,
        )

    def _file_io(self) -> Candidate | None:
        run, thresholds = self.run, self.thresholds
        kernel_ms, heavy_file_traffic = (
            _median_over_ranks(host_counters.system_call_ms(run)),
            host_counters.heavy_file_traffic(run),
        )
        # A host that is ahead of its GPU spends system time in the driver, which costs nothing.
        host_sets_pace = (
            _median_over_ranks(host_counters.starved_share(run)) > 0.5 if run.on_device else True
        )
        kernel, step, loop = (
            rolling_sum(ms, _NEARBY) for ms in (kernel_ms, self.step_ms, self.loop_ms)
        )
        kernel = np.where(kernel > 2 * _TICK_MS, kernel, 0)
        writing = _median_over_ranks(run.counts["dirtied_bytes"]) > 0
        in_the_loop = (self.loop_ms >= self._most_loop_ms) & (writing | (kernel >= 0.1 * loop))
        if run.per_step(in_the_loop) > 0.5:  # the kernel's clock is too coarse to rule out the rest
            in_the_loop = self.loop_ms >= thresholds.cost
        asleep_ms = _median_over_ranks(self._asleep_ms()) * (writing & host_sets_pace)
        bulk = _median_over_ranks(heavy_file_traffic.astype(np.float32)) > 0
        anywhere = (
            bulk | host_sets_pace & (kernel >= 0.1 * step) | (asleep_ms >= thresholds.unexplained)
        )
        # With one rank in each stage, no rank has a peer against which it could look late.
        anywhere |= heavy_file_traffic.any(axis=0) & (
            len(run.ranks) == self.model.layout.stage_count
        )
        if (steps := anywhere | in_the_loop).sum() < 2:
            return None
        lost = (
            np.fmax(kernel_ms + asleep_ms, (self.loop_ms - thresholds.cost) * in_the_loop) * steps
        )
        basis = " With no other steps to compare, the cost is a lower bound."
        if (compared := self._beyond_other_steps(steps)) is not None:
            compared = np.where(anywhere, compared, np.minimum(compared, self.loop_ms))
            lost, basis = np.fmax(compared, lost * host_sets_pace), ""
        rows = (
            heavy_file_traffic.any(axis=1)
            if heavy_file_traffic.any()
            else np.ones(len(run.ranks), bool)
        )
        top = int(rows.argmax())
        calls = host_counters.describe_file_calls(run, top, steps)
        evidence = f"{name_rank(run, top)} {calls} on its training threads {name_steps(run, steps)}"
        evidence += ", and so did the others." if rows.sum() > 1 else "."
        if in_the_loop.any():
            evidence += f" Most of it is in {name_phase(run, self._loop_phase())}."
        return Candidate(
            "file_io",
            ranks_of(run, rows),
            evidence + basis,
            host_counters.audit_advice(run, steps),
            np.minimum(lost, 0.95 * self.step_ms),
            certain=run.per_step(bulk) >= 0.9,
        )

    def _asleep_ms(self) -> Grid:
        """Return at least how much of its own time a rank neither ran nor queued for a core."""
        awake = (self.run.counts["cpu_us"] + self.run.counts["cpu_wait_us"]) / 1000
        own = np.asarray(sum(ms for part, ms in self.work.ms.items() if part != "data"))
        return np.where(self.run.counts["cpu_us"] > 0, own - awake, 0).clip(0)

    def _loop_phase(self) -> str:
        return max(PARTS["loop"], key=lambda name: np.nansum(self.run.own_ms(name)))

    def _periodic_stall(self) -> Candidate | None:
        run = self.run
        by_step = np.zeros(len(run.all_steps))
        for batch in run.batches:
            here = run.steps_of(batch)
            by_step[here] = trends.spikes(run.in_each_step(self.step_ms)[here], self.thresholds)
        if (found := trends.period(by_step, run.all_steps)) is None:
            return None
        every = found.every
        stalls = np.bincount(run.columns, by_step * found.stalled) / run.weights
        steps = stalls > 0
        phase, ranks = self.what_grew(steps, ~steps)
        return Candidate(
            "periodic_stall",
            ranks,
            f"Every {every} steps the job stalls for {by_step[found.stalled].mean():,.0f} ms, in "
            f"{name_phase(self.run, phase)}: {name_steps(self.run, steps)}.",
            _for_a_period(setup_of(self.run), every),
            stalls,
        )

    def _slowdown(self) -> Candidate | None:
        # Judge only the latest batch size, because steps are meant to grow while it ramps up.
        run = self.run
        latest = run.steps_of(run.batches[-1])
        columns = run.columns[latest]
        ms, cpu_wait_ms = self.step_ms[columns], self.queued_ms[columns] * (not self.run.on_device)
        found = trends.growth(ms, self.thresholds)
        if found is None or trends.growth(ms - cpu_wait_ms, self.thresholds) is None:
            return None
        first = np.asarray(run.all_steps)[latest][found.column]
        in_batch, late = np.isin(range(len(run.steps)), columns), np.asarray(run.steps) >= first
        since, before = in_batch & late, in_batch & ~late
        phase, ranks = self.what_grew(since, before)
        return Candidate(
            "slowdown",
            ranks,
            f"It began at step {first}: a step, less the other "
            f"causes, took {found.before_ms:,.1f} ms until then, and "
            f"{'has grown to' if found.gradual else 'now takes'} {found.now_ms:,.1f} ms. What grew "
            f"most is {name_phase(self.run, phase)}.",
            "Look for something that grows with each step, such as a list, a cache or a hook added "
            "again and again; then for GPUs that throttle as they warm."
            if found.gradual
            else "Look for what changed at that step: the data, a schedule, a restart on other "
            "nodes, or the network. `hotpath capture DIR profile` shows a step as it is now.",
            (self.step_ms - found.before_ms) * since,
        )

    def what_grew(self, slow: Mask, usual: Mask) -> GrownPhase:
        """Return the phase that grew most from the `usual` to the `slow` steps, and its ranks."""
        run = self.run
        waits = self.model.transfer_ms + max_over_ranks(self.model.in_pass_ms.sum(axis=0))
        everyone = np.broadcast_to(waits, run.total_ms.shape)
        parts = {**self.work.ms, "waiting for other ranks": everyone}
        grown = {name: mean(ms[:, slow], 1) - mean(ms[:, usual], 1) for name, ms in parts.items()}
        part = max(grown, key=lambda name: grown[name].max())
        ranks = ranks_of(run, grown[part] >= grown[part].max() / 2)
        if part == "loop":
            by_phase = {name: mean(run.own_ms(name), axis=0) for name in PARTS[part]}
            part = max(by_phase, key=lambda p: by_phase[p][slow].mean() - by_phase[p][usual].mean())
        return GrownPhase(part, ranks)


def _for_a_period(setup: Setup, every: int) -> str:
    logs = {"log_interval": table.LOG_LESS_OFTEN, "tensorboard_log_interval": table.FEWER_SCALARS}
    ways = [logs[name].worded(setup) for name in logs if setup.get(name) == every]
    suspects = "a callback, or a monitor on the node"
    if setup.other_loop or not setup.known:  # the log's interval was not recorded
        suspects = f"logging, {suspects}"
    logs_less = table.LOG_LESS_OFTEN.worded(setup) if setup.other_loop else ""
    return sentences(
        setup,
        f"The job logs every {every} steps, so {' and '.join(ways)}." if ways else "",
        f"Look for what {'else ' if ways else ''}is done every {every} steps: {suspects}.",
        f"If it is logging, {logs_less}." if logs_less else "",
        f"`hotpath capture DIR audit --steps {min(every, 100)}` lists the file calls and host "
        "waits.",
    )


def _retries_in_all_steps(run: Run) -> tuple[Series, set[int]]:
    """Return each rank's allocator retries and their latest steps, leaving out the warm-up."""
    totals, numbers = np.zeros(len(run.ranks)), set[int]()
    left_out, rows = {*run.warm_up, *run.watched}, {rank: i for i, rank in enumerate(run.ranks)}
    for part in (part for attempt in run.shown for part in attempt.parts):
        if (steps := set(part.retried) - left_out) and part.start.rank in rows:
            totals[rows[part.start.rank]] += part.retries
            numbers |= steps
    return totals, numbers


def _median_over_ranks(grid: Grid) -> Series:
    return np.nan_to_num(quantile(grid, 0.5, axis=0))

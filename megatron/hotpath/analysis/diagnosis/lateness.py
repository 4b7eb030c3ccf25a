"""Finds the ranks that arrive late again and again, and the reason for each.

All ranks show the same step time, because the early ones wait. What differs is a rank's own time.
Lateness that moves between ranks is no rank's fault, and is left to `balance`.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from megatron.hotpath.analysis.diagnosis import host_counters
from megatron.hotpath.analysis.diagnosis.candidates import (
    Candidate,
    name_phase,
    name_rank,
    name_steps,
    ranks_of,
)
from megatron.hotpath.analysis.diagnosis.thresholds import MIN_RECURRENCES, Thresholds
from megatron.hotpath.analysis.findings import Cause
from megatron.hotpath.analysis.grids import (
    Grid,
    Mask,
    peer_baseline,
    quantile,
    rolling_sum,
    rows_by_group,
)
from megatron.hotpath.analysis.model.replay import StepModel
from megatron.hotpath.analysis.model.work import PARTS, Fix, Work
from megatron.hotpath.analysis.setups import setup_of
from megatron.hotpath.analysis.sources.run import Run
from megatron.hotpath.formats.advice import table, variables
from megatron.hotpath.formats.advice.remedy import either, sentences

_COMPUTE = ("forward", "backward", "optimizer")
_STRETCH = 11  # the length, in steps, of a run of late steps that counts as steady
_NEARBY = 5  # counters are summed over this many steps, since the kernel's clock is coarse


def persistent_lateness(
    delay_ms: Grid,
    cpu_wait_ms: Grid | float,
    peer_groups: Sequence[Hashable],
    thresholds: Thresholds,
    run: Run,
) -> Grid:
    """Return the part of each rank's delay that keeps coming back to that rank.

    A delay counts if it is steady, fills a long stretch of steps, or comes in more bursts than the
    rank's peers have. Time in `cpu_wait_ms` does not help a delay to pass the thresholds, but it is
    part of the delay that is returned.
    """
    ranks, steps = delay_ms.shape
    # Of many ranks, the worst is this many standard errors late by chance.
    standard_errors = 2 + math.sqrt(2 * math.log(ranks))
    medians = quantile(delay_ms, 0.5, axis=1)[:, None]
    usual = peer_baseline(medians, peer_groups)
    scatter = peer_baseline(
        run.per_step_by_rank(abs(delay_ms - medians))[:, None], peer_groups, 0.5
    )
    proven_ms, delay_ms = delay_ms - cpu_wait_ms - usual, delay_ms - usual
    least = np.maximum(thresholds.steady, standard_errors * 2 * scatter / math.sqrt(steps))
    steady = (quantile(proven_ms, 0.5, axis=1)[:, None] >= least) & (steps >= thresholds.min_steps)
    steady &= quantile(delay_ms, 0.25, axis=1)[:, None] > 0
    high = proven_ms >= np.maximum(thresholds.burst / 2, 2 * scatter)
    amid_many = rolling_sum(high.astype(np.float32), _STRETCH) >= _STRETCH - 2
    stretches = high & (rolling_sum(amid_many.astype(np.float32), _STRETCH) > 0)
    # If most ranks have such a stretch at some time, the work moves between ranks. Otherwise the
    # ranks with a stretch are to blame.
    steady = steady | stretches & (stretches.any(axis=1).sum() <= max(2, ranks / 2))

    bursts = (proven_ms >= thresholds.burst) & ~steady
    counts, totals = bursts.sum(axis=1), np.where(bursts, proven_ms, 0).sum(axis=1)
    free = (~steady).sum(axis=1)  # a rank has no bursts in the steps in which it is steadily late
    for rows in map(np.array, rows_by_group(peer_groups)):
        for row in rows[counts[rows] >= MIN_RECURRENCES]:
            size = totals[row] / counts[row]
            peers = rows[(rows != row) & (free[rows] >= steps / 4)]
            others = totals[peers] / size * free[row] / free[peers]  # in bursts of this rank's size
            expected = np.minimum(others, np.median(others) + 1).mean() if len(others) else 0
            bursts[row] &= counts[row] > expected + standard_errors * math.sqrt(expected) + 1
    bursts &= (counts >= MIN_RECURRENCES)[:, None]
    kept = np.where(steady | bursts, delay_ms, 0).clip(0)
    costly = run.per_step_by_rank(kept) >= thresholds.cost
    if steps < MIN_RECURRENCES:  # in so few steps, most ranks are behind some other by chance
        beyond = (medians - peer_baseline(medians, peer_groups, 0.5))[:, 0]
        costly &= beyond >= 0.75 * beyond.max()
    return np.where(costly[:, None], kept, 0)


class _Explanation(NamedTuple):
    evidence: str
    advice: str


class LateRanks:
    """Sorts the late ranks by cause: allocator, file I/O, CPU contention, or else straggler."""

    def __init__(self, model: StepModel, work: Work, thresholds: Thresholds) -> None:
        self.model, self.run, self.work, self.thresholds = model, model.run, work, thresholds
        self.stages, self.everyone = model.layout.stages, [0] * len(model.run.ranks)
        self.queued = self._beyond_peers(self.run.counts["cpu_wait_us"] / 1000)
        self.new_pages = self._beyond_peers(self.run.counts["minor_faults"])
        counts, roles, sizes = self.run.counts, self.run.roles, Counter(self.run.roles)
        self.alone = np.array([sizes[role] == 1 for role in roles])[:, None]
        self.extra = {
            name: counts[name] - np.where(self.alone, 0, peer_baseline(counts[name], roles))
            for name in (*host_counters.ORDINARY_FILE_TRAFFIC, "major_faults")
        }

    def candidates(self) -> Iterator[Candidate]:
        ms, run, thresholds = self.work.ms, self.run, self.thresholds
        computing = np.asarray(sum(ms[part] for part in _COMPUTE))
        delay_ms = computing - peer_baseline(computing, self.stages)
        delay_ms += ms["loop"] - peer_baseline(ms["loop"], self.everyone)
        late = persistent_lateness(delay_ms, 0.0, self.stages, thresholds, run)
        # Blame this rank for a delay that comes with allocator retries or heavy file traffic, even
        # if other ranks are late in other steps.
        retried = run.counts["allocator_retries"] > 0
        has_clear_cause = (delay_ms >= thresholds.burst) & (
            retried | host_counters.heavy_file_traffic(run, self.extra)
        )
        if has_clear_cause.any():
            late = np.where(has_clear_cause, delay_ms, late)
            delay_ms = np.where(has_clear_cause, 0, delay_ms)
            late = np.fmax(late, persistent_lateness(delay_ms, 0.0, self.stages, thresholds, run))
        if not late.any():
            return
        beyond_queueing = persistent_lateness(delay_ms, self.queued, self.stages, thresholds, run)
        signs: dict[Cause, Mask] = {
            "allocator": retried,
            "file_io": self._makes_file_calls(late),
            "cpu_contention": self._queues_for_a_core(late),
        }
        for cause, marked in signs.items():
            # On a GPU, the other members of a late rank's group may look late with it.
            spread = self.model.layout.group_max(marked * 1.0) > 0 if run.on_device else marked
            lost = np.where(spread, late, 0)
            if (rows := self._costly(np.where(marked, late, 0))).any():
                late = late - lost
                yield self._candidate(cause, rows, lost)
        late = np.where(beyond_queueing > 0, late, 0)
        if (rows := self._costly(late)).any():
            yield self._candidate("straggler", rows, np.where(rows[:, None], late, 0))

    def _beyond_peers(self, grid: Grid) -> Grid:
        return np.nan_to_num(grid - peer_baseline(grid, self.stages)).clip(0)

    def _costly(self, lost: Grid) -> Mask:
        """Mark the ranks that lose enough time, in enough steps, for a finding."""
        return (self.run.per_step_by_rank(lost) >= self.thresholds.cost) & (
            (lost > 0).sum(axis=1) >= self.thresholds.min_steps
        )

    def _explains(self, ms: Grid, share: float, late: Grid) -> Mask:
        """Mark the late steps around which `ms` amounts to at least `share` of the lateness."""
        nearby = rolling_sum(np.where(late > 0, ms, 0), _NEARBY)
        return (nearby >= share * rolling_sum(late, _NEARBY)) & (late > 0)

    def _queues_for_a_core(self, late: Grid) -> Mask:
        """Mark the late steps that queueing for a CPU core explains.

        Ranks that share a few cores all queue, and some a little more than others. So a rank must
        queue at least twice as long as its peers.
        """
        cpu_wait_ms = self.run.counts["cpu_wait_us"] / 1000
        marked = self._explains(self.queued, 0.5, late) & (2 * self.queued >= cpu_wait_ms)
        return marked & self._explains(
            self.queued, 1.5, np.where(late > 0, self.thresholds.steady, 0)
        )

    def _makes_file_calls(self, late: Grid) -> Mask:
        """Mark the steps in which a rank has more file activity than its peers."""
        run, extra, alone = self.run, self.extra, self.alone
        # On a network filesystem one small call can take any time, so it counts if it comes with
        # nearly every delay. A log line would also do that, but it seldom dirties a new page.
        with_every_delay = [
            quantile(np.where(late > 0, extra[name], np.nan), 0.2, axis=1) >= 1
            for name in ("read_calls", "major_faults", "dirtied_bytes")
        ]
        in_the_kernel = self._beyond_peers(host_counters.system_call_ms(run))
        in_the_kernel = (in_the_kernel - host_counters.NEW_PAGE_MS * self.new_pages).clip(0)
        return np.asarray(
            host_counters.heavy_file_traffic(run, extra)
            | np.any(with_every_delay, axis=0)[:, None] & ~alone
            | self._explains(in_the_kernel, 0.2, late)
        )

    def _candidate(self, cause: Cause, rows: Mask, lost: Grid) -> Candidate:
        run, ms = self.run, self.work.ms
        over = {p: (ms[p] - self._baseline(p, ms[p])).clip(0) for p in (*_COMPUTE, "loop")}
        share = lost / np.fmax(sum(over.values()), 1e-6)
        fix = Fix({part: grid * share for part, grid in over.items()}, evens_microbatches=lost > 0)

        top = int(np.where(rows, run.total(lost), -1).argmax())
        # A rank that is late in most steps is charged for its jitter in the others too.
        steps = lost[top] > np.median(lost[top]) / 5
        part = max(over, key=lambda name: over[name][top, steps].sum())
        phase = max(PARTS[part], key=lambda name: np.nansum(run.own_ms(name)[top, steps]))
        late_ms = run.per_step(np.where(steps, lost[top], np.nan))
        evidence = (
            f"{name_rank(run, top)} arrived {late_ms:,.1f} ms after its peers "
            f"{name_steps(run, steps)}, losing most of it in {name_phase(run, phase)}. "
        )
        more, advice = self._explain(cause, rows, top, steps, late_ms)
        return Candidate(cause, ranks_of(run, rows), (evidence + more).strip(), advice, fix)

    def _baseline(self, part: str, grid: Grid) -> Grid:
        return peer_baseline(grid, self.stages if part in _COMPUTE else self.everyone)

    def _blocking_variables(self, top: int) -> str:
        """Return the advice to unset the variables that slow this rank, unless all have them."""
        setup, starts = setup_of(self.run), self.run.starts

        def advice(row: int) -> str:
            own = replace(setup, environment=starts[row].environment)
            return sentences(own, *variables.SLOW_THE_HOST)

        found = advice(top)
        return found if found and any(advice(row) != found for row in range(len(starts))) else ""

    def _explain(
        self, cause: Cause, rows: Mask, top: int, steps: Mask, late_ms: float
    ) -> _Explanation:
        """Return the evidence and the advice for `top`, which is the row that loses most."""
        run, layout = self.run, self.model.layout
        if cause == "allocator":
            retries = run.total(run.counts["allocator_retries"][top])
            return _Explanation(
                f"Its CUDA allocator ran out of memory and tried again {retries:,.0f} times.",
                host_counters.memory_advice(run),
            )
        if cause == "file_io":
            calls = host_counters.describe_file_calls(run, top, steps)
            return _Explanation(
                f"Its training threads {calls} in each.", host_counters.audit_advice(run, steps)
            )
        if cause == "cpu_contention":
            cores = f" It may run on cores {cpus}." if (cpus := run.starts[top].cpus) else ""
            more = "give each rank more cores (--cpus-per-task under Slurm)"
            ways = either(setup_of(run), "look for other processes", more, table.FEWER_WORKERS)
            return _Explanation(
                f"It queued for a CPU core {self.queued[top, steps].mean():,.1f} ms longer than "
                f"its peers did.{cores}",
                f"On its node, {ways}.",
            )
        if blocking := self._blocking_variables(top):
            return _Explanation("Its environment differs from its peers'.", blocking)
        pages = self.new_pages[top, steps].mean()
        kernel_ms = self._beyond_peers(run.counts["kernel_us"] / 1000)[top, steps].mean()
        if min(kernel_ms, host_counters.NEW_PAGE_MS * pages) >= late_ms / 2:
            return _Explanation(
                f"It had {pages:,.0f} more page faults than its peers, and spent {kernel_ms:,.0f} "
                "ms longer in the kernel, in each.",
                "Find the host memory that only this rank allocates in every step, and reuse it.",
            )
        evidence = ""
        if run.traced:
            if len(run.steps) + len(run.warm_up) == 1:
                evidence = (
                    "With one step to go by, a profiler that started late looks the same: record "
                    "four steps or more to be sure."
                )
            return _Explanation(
                evidence,
                "Look at the late rank, not at those that wait: its GPU gaps, and its busy time "
                "against its peers'. Gaps with work queued point to another process on its GPU. "
                "If it is only slower, check its GPU's clocks and its host.",
            )
        group = [row for row, key in enumerate(layout.groups) if key == layout.groups[top]]
        if run.on_device and len(group) > 1 and rows[group].all():
            evidence = "Its tensor or expert group is late together: a profile tells them apart."
        has_experts = run.starts[top].expert_group is not None
        experts = " its experts get more tokens, or" if has_experts else ""
        return _Explanation(
            evidence,
            "Look at what only this rank does: `hotpath capture DIR audit` lists its file calls "
            "and host waits, and `hotpath capture DIR modules` times its layers. If the code is "
            f"the same, see whether{experts} its GPU is throttled. If nothing else shows, swap "
            "the node.",
        )

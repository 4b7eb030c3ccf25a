"""Turns a job's traces into the `Run` that a step record would give, for the same diagnosis."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from megatron.hotpath.analysis.grids import Grid, quantile
from megatron.hotpath.analysis.sources.run import Batch, Run, Traced
from megatron.hotpath.analysis.sources.traces import topology
from megatron.hotpath.analysis.sources.traces.arrivals import StepLateness
from megatron.hotpath.analysis.sources.traces.job import TracedJob
from megatron.hotpath.analysis.sources.traces.summary import COUNT, RankSummary, TraceStep
from megatron.hotpath.formats.phases import OCCASIONAL, PHASES
from megatron.hotpath.formats.record import COUNTS
from megatron.hotpath.formats.schedule import Schedule

_MOST_UNKNOWN = 0.02  # a step's waits are trusted if missing kernels cover at most this share
_WARMING_UP = 1.1  # a first step is warm-up if it takes this many times as long as later steps


class _RankStep(NamedTuple):
    summary: RankSummary
    step: TraceStep
    complete: bool  # False if kernels are missing from the step, or the file is cut in it


class _PhaseTimes(NamedTuple):
    own_us: dict[str, float]
    wait_us: dict[str, float]


def steps_after_warm_up(summaries: Sequence[RankSummary], drop_first: bool = False) -> list[int]:
    """Return the step numbers, without up to two first steps that are slower than the rest.

    With `drop_first`, the first of several steps is left out even if it is not slow.
    """
    lengths: dict[int, list[float]] = {}
    for step in (step for summary in summaries for step in summary.steps):
        occasional_us = sum(step.work.own_us.get(phase, 0) for phase in OCCASIONAL)
        lengths.setdefault(step.number, []).append(step.elapsed_us - occasional_us)
    numbers = sorted(lengths)
    us = [float(np.median(lengths[number])) for number in numbers]
    if len(us) < 2 or not (drop_first or us[0] > _WARMING_UP * np.median(us[1:])):
        return numbers
    # The second step of a job is slow too, if it turns the overlaps on.
    return numbers[
        1 + (numbers[0] <= 1 and len(us) > 4 and us[1] > _WARMING_UP * np.median(us[2:])) :
    ]


def as_run(job: TracedJob) -> Run:
    summaries, starts = job.ranks, job.starts
    coupled = any(any(step.work.wait_us.values()) for s in summaries for step in s.steps)
    # Ranks start their profilers at different times, which in step one looks like lateness.
    steps = steps_after_warm_up(summaries, drop_first=coupled and len(summaries) > 1)
    on_device = any(summary.device for summary in summaries)
    cells = _usable_steps(summaries, steps, on_device)
    rows = sorted({row for row, _ in cells})
    columns = sorted({column for _, column in cells})
    schedule = topology.schedule(summaries, starts)
    lateness = {(each.rank, step.step): step for each in job.arrivals for step in each.steps}
    has_all_ranks = len(rows) == starts[0].world_size

    shape = len(summaries), len(steps)
    own, waits = ({p: np.full(shape, np.nan, np.float32) for p in PHASES} for _ in range(2))
    counts = {name: np.zeros(shape, np.float32) for name in COUNTS}
    for_peers, least_gap = np.full(shape, np.nan), np.full(shape, np.nan)
    passes = np.zeros((2, schedule.passes, *shape), np.float32)
    shown = {phase for _, step, _ in cells.values() for phase in step.work.own_us}
    for cell, (summary, step, complete) in cells.items():
        late = lateness.get((summary.rank, step.number), StepLateness(step.number))
        transfers = step.work.transfers
        between_stages = schedule.stages > 1 or bool(
            transfers and transfers.sure and not has_all_ranks
        )
        spent, waited = _phases(step, late, shown, between_stages, complete)
        for phase in PHASES:
            own[phase][cell], waits[phase][cell] = spent[phase] / 1000, waited[phase] / 1000
        for_peers[cell] = late.for_peers_us / 1000 * complete
        least_gap[cell] = transfers.least_us / 1000 if transfers and schedule.stages > 1 else 0
        counts["starved_us"][cell] = step.work.starved_us
        counts["gc_pauses"][cell] = summary.gc.by_step.get(step.number, [0])[COUNT]
        _put_passes(passes[:, :, *cell], step, schedule)
    counts["microbatches"] += schedule.microbatches

    def kept(grid: Grid) -> Grid:
        return grid[..., rows, :][..., columns]

    total = kept(np.asarray(sum(own.values()) + sum(waits.values())))
    own, waits = ({p: kept(grid) for p, grid in each.items()} for each in (own, waits))
    # A rank whose only step is shorter than the others' began it late.
    if len(columns) == 1 and coupled and schedule.stages == 1:
        own["other"] += np.nanmax(total) - total
    phase_ms = {phase: own[phase] + waits[phase] for phase in PHASES}
    in_collectives = np.asarray(sum(ms for phase, ms in waits.items() if phase != "pipeline"))
    return Run(
        directory=summaries[0].file.parent,
        starts=[starts[row] for row in rows],
        steps=[steps[column] for column in columns],
        warm_up=sorted({step.number for s in summaries for step in s.steps} - set(steps)),
        on_device=on_device,
        phase_ms=phase_ms,
        wait_ms=waits,
        host_ms=phase_ms,
        counts={name: kept(grid) for name, grid in counts.items()},
        least_gap_ms=kept(least_gap),
        batches=[Batch(schedule, np.arange(len(columns)), kept(passes) if passes.any() else None)],
        traced=Traced(
            true_ms=quantile(in_collectives - kept(for_peers), 0, axis=0).clip(0),
            turns_ms=quantile(kept(for_peers), 0, axis=0),
            coupled=coupled,
            unlabelled={"forward", "backward"} - shown,
        ),
    )


def _usable_steps(
    summaries: Sequence[RankSummary], steps: list[int], on_device: bool
) -> dict[tuple[int, int], _RankStep]:
    """Return the ranks' steps by row and column.

    An incomplete step is kept only if it is incomplete on every rank.
    """
    column, cells = {number: i for i, number in enumerate(steps)}, {}
    for row, summary in enumerate(summaries):
        filled = [step for step in summary.steps if step.device or not on_device]
        for step in summary.steps:
            complete = step.work.unknown_us <= _MOST_UNKNOWN * step.elapsed_us
            complete &= bool(step.device or not on_device)
            complete &= not (summary.cut and len(filled) > 1 and step is filled[-1])
            if step.number in column:
                cells[row, column[step.number]] = _RankStep(summary, step, complete)
    somewhere = {at for (_, at), (*_, complete) in cells.items() if complete}
    return {
        cell: found for cell, found in cells.items() if found.complete or cell[1] not in somewhere
    }


def _phases(
    step: TraceStep, late: StepLateness, shown: set[str], between_stages: bool, complete: bool
) -> _PhaseTimes:
    """Return one rank's own time and waits in a step, for every phase of a record."""
    own, waits = (dict.fromkeys(PHASES, 0.0) | us for us in (step.work.own_us, step.work.wait_us))
    if not between_stages:
        waits["other"], waits["pipeline"] = waits["other"] + waits["pipeline"], 0
    # Time in a collective after the peers have left it is not a wait for them. Nor can the waits of
    # an incomplete step be trusted. Both count as the rank's own time.
    in_collectives = sum(waits.values()) - waits["pipeline"]
    share = min(1.0, late.lingering_us / max(in_collectives, 1e-9))
    for phase in PHASES:
        moved = waits[phase] * (share * (phase != "pipeline") if complete else 1)
        own[phase], waits[phase] = own[phase] + moved, waits[phase] - moved
    if "forward" not in shown:
        forward = 1.0 if "backward" in shown else 1 / 3
        own["forward"] += own["other"] * forward
        own["backward"] += own["other"] * (1 - forward)
        own["other"] = 0
    return _PhaseTimes(own, waits)


def _put_passes(into: Grid, step: TraceStep, schedule: Schedule) -> None:
    if all(len(us) == schedule.passes for us in step.work.pass_us):
        for backward, us in enumerate(step.work.pass_us):
            into[backward, schedule.places(backward=bool(backward))] = us.clip(0) / 1000

"""The traces of a job as the run that a step record would give, for the same diagnosis."""

from collections.abc import Sequence

import numpy as np

from megatron.hotpath.analysis.sources.run import Batch, Run, Traced
from megatron.hotpath.analysis.sources.traces import places
from megatron.hotpath.analysis.sources.traces.arrivals import StepLateness
from megatron.hotpath.analysis.sources.traces.job import Job
from megatron.hotpath.analysis.sources.traces.model import COUNT, RankSummary, TraceStep
from megatron.hotpath.analysis.steps import Grid, quantile
from megatron.hotpath.formats.phases import OCCASIONAL, PHASES
from megatron.hotpath.formats.record import COUNTS
from megatron.hotpath.formats.schedule import Schedule

_MOST_UNKNOWN = 0.02  # of a step, if its waits are to be believed
_WARMING_UP = 1.1  # times the later steps


def after_warm_up(summaries: Sequence[RankSummary], at_least: int = 0) -> list[int]:
    """The steps' numbers, less up to two at the start that are slower than those after them."""
    lengths: dict[int, list[float]] = {}
    for step in (step for summary in summaries for step in summary.steps):
        now_and_then = sum(step.work.own_us.get(phase, 0) for phase in OCCASIONAL)
        lengths.setdefault(step.number, []).append(step.elapsed_us - now_and_then)
    numbers = sorted(lengths)
    us = [float(np.median(lengths[number])) for number in numbers]
    if len(us) < 2 or not (at_least or us[0] > _WARMING_UP * np.median(us[1:])):
        return numbers
    # The second step of a job is slow too, if it turns the overlaps on.
    return numbers[
        1 + (numbers[0] <= 1 and len(us) > 4 and us[1] > _WARMING_UP * np.median(us[2:])) :
    ]


def as_run(job: Job) -> Run:
    summaries, starts = job.ranks, job.starts
    coupled = any(any(step.work.wait_us.values()) for s in summaries for step in s.steps)
    # Ranks start their profilers at different times, which in step one looks like lateness.
    steps = after_warm_up(summaries, at_least=coupled and len(summaries) > 1)
    on_device = any(summary.device for summary in summaries)
    cells = _believable(summaries, steps, on_device)
    rows = sorted({row for row, _ in cells})
    columns = sorted({column for _, column in cells})
    schedule = places.schedule(summaries, starts)
    lateness = {(each.rank, step.step): step for each in job.arrivals for step in each.steps}
    whole = len(rows) == starts[0].world_size

    shape = len(summaries), len(steps)
    own, waits = ({p: np.full(shape, np.nan, np.float32) for p in PHASES} for _ in range(2))
    counts = {name: np.zeros(shape, np.float32) for name in COUNTS}
    for_peers, least_gap = np.full(shape, np.nan), np.full(shape, np.nan)
    passes = np.zeros((2, schedule.passes, *shape), np.float32)
    shown = {phase for _, step, _ in cells.values() for phase in step.work.own_us}
    for cell, (summary, step, sound) in cells.items():
        late = lateness.get((summary.rank, step.number), StepLateness(step.number))
        transfers = step.work.transfers
        between_stages = schedule.stages > 1 or bool(transfers and transfers.sure and not whole)
        spent, waited = _phases(step, late, shown, between_stages, sound)
        for phase in PHASES:
            own[phase][cell], waits[phase][cell] = spent[phase] / 1000, waited[phase] / 1000
        for_peers[cell] = late.for_peers_us / 1000 * sound
        least_gap[cell] = transfers.least_us / 1000 if transfers and schedule.stages > 1 else 0
        counts["starved_us"][cell] = step.work.starved_us
        counts["gc_pauses"][cell] = summary.gc.by_step.get(step.number, [0])[COUNT]
        _put_passes(passes[:, :, *cell], step, schedule)
    counts["microbatches"] += schedule.microbatches

    def kept(grid: Grid) -> Grid:
        return grid[..., rows, :][..., columns]

    total = kept(np.asarray(sum(own.values()) + sum(waits.values())))
    own, waits = ({p: kept(grid) for p, grid in each.items()} for each in (own, waits))
    if len(columns) == 1 and coupled and schedule.stages == 1:  # a short step began late
        own["other"] += np.nanmax(total) - total
    phase_ms = {phase: own[phase] + waits[phase] for phase in PHASES}
    in_collectives = np.asarray(sum(ms for phase, ms in waits.items() if phase != "pipeline"))
    return Run(
        directory=summaries[0].file.parent,
        starts=[starts[row] for row in rows],
        steps=[steps[column] for column in columns],
        warm_up=sorted({step.number for s in summaries for step in s.steps} - set(steps)),
        watched=[],
        on_device=on_device,
        phase_ms=phase_ms,
        wait_ms=waits,
        host_ms=phase_ms,
        counts={name: kept(grid) for name, grid in counts.items()},
        least_gap_ms=kept(least_gap),
        batches=[Batch(schedule, np.arange(len(columns)), kept(passes) if passes.any() else None)],
        attempts=[],
        shown=[],
        warnings=[],
        traced=Traced(
            true_ms=quantile(in_collectives - kept(for_peers), 0, axis=0).clip(0),
            turns_ms=quantile(kept(for_peers), 0, axis=0),
            coupled=coupled,
            unlabelled={"forward", "backward"} - shown,
        ),
    )


def _believable(
    summaries: Sequence[RankSummary], steps: list[int], on_device: bool
) -> dict[tuple[int, int], tuple[RankSummary, TraceStep, bool]]:
    """By row and column. A step that lacks kernels is kept only if it does so on every rank."""
    column, cells = {number: i for i, number in enumerate(steps)}, {}
    for row, summary in enumerate(summaries):
        filled = [step for step in summary.steps if step.device or not on_device]
        for step in summary.steps:
            sound = step.work.unknown_us <= _MOST_UNKNOWN * step.elapsed_us
            sound &= bool(step.device or not on_device)
            sound &= not (summary.cut and len(filled) > 1 and step is filled[-1])
            if step.number in column:
                cells[row, column[step.number]] = summary, step, sound
    somewhere = {at for (_, at), (*_, sound) in cells.items() if sound}
    return {cell: found for cell, found in cells.items() if found[2] or cell[1] not in somewhere}


def _phases(
    step: TraceStep, late: StepLateness, shown: set[str], between_stages: bool, sound: bool
) -> tuple[dict[str, float], dict[str, float]]:
    """Own time and waits."""
    own, waits = (dict.fromkeys(PHASES, 0.0) | us for us in (step.work.own_us, step.work.wait_us))
    if not between_stages:
        waits["other"], waits["pipeline"] = waits["other"] + waits["pipeline"], 0
    # No peer is to blame for a collective that goes on after it has left.
    in_collectives = sum(waits.values()) - waits["pipeline"]
    share = min(1.0, late.lingering_us / max(in_collectives, 1e-9))
    for phase in PHASES:
        moved = waits[phase] * (share * (phase != "pipeline") if sound else 1)
        own[phase], waits[phase] = own[phase] + moved, waits[phase] - moved
    if "forward" not in shown:
        forward = 1.0 if "backward" in shown else 1 / 3
        own["forward"] += own["other"] * forward
        own["backward"] += own["other"] * (1 - forward)
        own["other"] = 0
    return own, waits


def _put_passes(into: Grid, step: TraceStep, schedule: Schedule) -> None:
    if all(len(us) == schedule.passes for us in step.work.pass_us):
        for backward, us in enumerate(step.work.pass_us):
            into[backward, schedule.places(backward=bool(backward))] = us.clip(0) / 1000

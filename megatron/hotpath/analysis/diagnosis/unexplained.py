"""Says where the time that no cause explains is spent, and how to look there."""

from typing import NamedTuple

import numpy as np

from megatron.hotpath.analysis.diagnosis.candidates import name_phase, name_steps
from megatron.hotpath.analysis.diagnosis.job_wide import JobWideCauses
from megatron.hotpath.analysis.diagnosis.thresholds import Thresholds
from megatron.hotpath.analysis.findings import Finding
from megatron.hotpath.analysis.grids import Series, mean
from megatron.hotpath.analysis.model.replay import StepModel
from megatron.hotpath.analysis.model.work import PARTS, Work
from megatron.hotpath.base.text import name_numbers
from megatron.hotpath.formats.phases import OCCASIONAL

_ADVICE_BY_PHASE = {
    "forward": "`hotpath capture DIR modules` gives the time of each layer.",
    "backward": "`hotpath capture DIR modules` gives the time of each layer.",
    "other": "`hotpath capture DIR audit` lists the file calls and host waits there.",
    "logging": "`hotpath capture DIR audit` lists the file calls and host waits there.",
    "data": "`hotpath capture DIR audit` lists the file calls and host waits there.",
}
_DEFAULT_ADVICE = "`hotpath capture DIR profile` shows what the ranks and their GPUs do there."
_TRACE_ADVICE = "See the longest GPU gaps. Profile all ranks, with stacks, for four steps or more."


class OneSlowStep(NamedTuple):
    """A step's time beyond the next slowest step, and the warning about it."""

    ms: float
    warning: str


def one_slow_step(
    model: StepModel, work: Work, step_ms: Series, thresholds: Thresholds
) -> OneSlowStep | None:
    """Return a trace's slowest step, if it is much slower than all the others.

    A trace is too short to tell whether such a step recurs, so it gets a warning and no finding.
    """
    run, slow = model.run, np.arange(len(step_ms)) == step_ms.argmax()
    if (
        not run.traced
        or slow.all()
        or (ms := step_ms.max() - step_ms[~slow].max()) < thresholds.burst
    ):
        return None
    phase, ranks = JobWideCauses(model, work, step_ms, thresholds).what_grew(slow, ~slow)
    return OneSlowStep(
        float(ms),
        f"Step {run.steps[int(step_ms.argmax())]} took {ms:,.1f} ms longer than any other, in "
        f"{name_phase(run, phase)} on {name_numbers('rank', ranks)}. It happened once, so it is no "
        "cost per step: a longer trace or `hotpath report` shows whether it recurs.",
    )


def unexplained_finding(job_wide: JobWideCauses, ms: float) -> Finding:
    """Return the finding for `ms` of unexplained time, naming the place that holds most of it.

    That is the loop's own code, irregular slow steps, waits that the replay lacks, or many small
    differences between ranks.
    """
    run, thresholds = job_wide.run, job_wide.thresholds
    slow = np.zeros(len(run.steps), bool)
    for batch in run.batches:
        step_ms = job_wide.step_ms[batch.columns]
        slow[batch.columns] = step_ms > np.quantile(step_ms, 0.25) + thresholds.burst
    in_the_loop = run.per_step(job_wide.excess_loop_ms())
    in_slow_steps = run.per_step(job_wide.step_ms) - in_the_loop - job_wide.ideal_ms()
    waiting = run.per_step(mean(run.ordinary_ms, axis=0) - job_wide.model.replayed)
    scattered = ms - in_the_loop - in_slow_steps - waiting

    if (most := max(in_the_loop, in_slow_steps, waiting, scattered)) == in_the_loop:
        phase = max(PARTS["loop"], key=lambda name: np.nansum(run.own_ms(name)))
        where = f"The ranks spend {in_the_loop:,.1f} ms of every step in {name_phase(run, phase)}."
    elif most == in_slow_steps and slow.any():
        phase, _ = job_wide.what_grew(slow, ~slow)
        steps = name_steps(run, slow)
        where = f"The job was slower {steps}, with no period, in {name_phase(run, phase)}."
    elif most == waiting:
        waits = {p: np.nansum(grid) for p, grid in run.wait_ms.items() if p not in OCCASIONAL}
        waited = max(waits, key=lambda name: waits[name])
        phase, where = "", f"Ranks wait {waiting:,.1f} ms longer than the replay, most in {waited}."
        where += (
            "" if run.has_all_ranks else " They may be waiting for a rank that is missing here."
        )
    else:
        own = {name: run.own_ms(name) for names in PARTS.values() for name in names}
        phase = max(own, key=lambda name: mean(abs(own[name] - mean(own[name], 0)), 1).max())
        where = (
            f"It is many small differences between ranks, the largest in {name_phase(run, phase)}."
        )
    share = ms / run.per_step(mean(run.total_ms, axis=0))
    return Finding(
        "unexplained",
        [],
        ms,
        f"No known cause accounts for {share:.0%} of the step. " + where,
        _TRACE_ADVICE if run.traced else _ADVICE_BY_PHASE.get(phase, _DEFAULT_ADVICE),
    )

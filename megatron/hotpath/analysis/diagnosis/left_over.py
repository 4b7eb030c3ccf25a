"""The finding for time that no cause explains: where it is, and how to look there."""

from typing import NamedTuple

import numpy as np

from megatron.hotpath.analysis.diagnosis.floors import Floors
from megatron.hotpath.analysis.diagnosis.shared_waste import SharedWaste
from megatron.hotpath.analysis.diagnosis.suspects import phase_name, when
from megatron.hotpath.analysis.findings import Finding
from megatron.hotpath.analysis.model.replay import Model
from megatron.hotpath.analysis.model.work import PARTS, Work
from megatron.hotpath.analysis.steps import Series, mean
from megatron.hotpath.base.text import name_numbers
from megatron.hotpath.formats.phases import OCCASIONAL

_CAPTURES = {
    "forward": "`hotpath capture DIR modules` gives the time of each layer.",
    "backward": "`hotpath capture DIR modules` gives the time of each layer.",
    "other": "`hotpath capture DIR audit` lists the file calls and host waits there.",
    "logging": "`hotpath capture DIR audit` lists the file calls and host waits there.",
    "data": "`hotpath capture DIR audit` lists the file calls and host waits there.",
}
_ELSE = "`hotpath capture DIR profile` shows what the ranks and their GPUs do there."
_IN_A_TRACE = "See the longest GPU gaps. Profile all ranks, with stacks, for four steps or more."


class SlowStep(NamedTuple):
    ms: float
    warning: str


def one_slow_step(model: Model, work: Work, step_ms: Series, floors: Floors) -> SlowStep | None:
    """In a trace, which is too short to tell whether it recurs."""
    run, slow = model.run, np.arange(len(step_ms)) == step_ms.argmax()
    if not run.traced or slow.all() or (ms := step_ms.max() - step_ms[~slow].max()) < floors.burst:
        return None
    phase, ranks = SharedWaste(model, work, step_ms, floors).what_grew(slow, ~slow)
    return SlowStep(
        float(ms),
        f"Step {run.steps[int(step_ms.argmax())]} took {ms:,.1f} ms longer than any other, in "
        f"{phase_name(run, phase)} on {name_numbers('rank', ranks)}. It happened once, so it is no "
        "cost per step: a longer trace or `hotpath report` shows whether it recurs.",
    )


def unexplained(shared: SharedWaste, ms: float) -> Finding:
    run, floors = shared.run, shared.floors
    slow = np.zeros(len(run.steps), bool)
    for batch in run.batches:
        step_ms = shared.step_ms[batch.columns]
        slow[batch.columns] = step_ms > np.quantile(step_ms, 0.25) + floors.burst
    spare = float(shared.spare_ms().mean())
    in_slow_steps = float(shared.step_ms.mean()) - spare - shared.ideal_ms()
    waiting = float((mean(run.ordinary_ms, axis=0) - shared.model.replayed).mean())
    small = ms - spare - in_slow_steps - waiting

    if (most := max(spare, in_slow_steps, waiting, small)) == spare:
        phase = max(PARTS["loop"], key=lambda name: np.nansum(run.own_ms(name)))
        said = f"The ranks spend {spare:,.1f} ms of every step in {phase_name(run, phase)}."
    elif most == in_slow_steps and slow.any():
        phase, _ = shared.what_grew(slow, ~slow)
        said = f"The job was slower {when(run, slow)}, with no period, in {phase_name(run, phase)}."
    elif most == waiting:
        waits = {p: np.nansum(grid) for p, grid in run.wait_ms.items() if p not in OCCASIONAL}
        waited = max(waits, key=lambda name: waits[name])
        phase, said = "", f"Ranks wait {waiting:,.1f} ms longer than the replay, most in {waited}."
        said += "" if run.whole else " They may be waiting for a rank that is missing here."
    else:
        own = {name: run.own_ms(name) for names in PARTS.values() for name in names}
        phase = max(own, key=lambda name: mean(abs(own[name] - mean(own[name], 0)), 1).max())
        said = (
            f"It is many small differences between ranks, the largest in {phase_name(run, phase)}."
        )
    return Finding(
        "unexplained",
        [],
        ms,
        f"No known cause accounts for {ms / mean(run.total_ms, axis=0).mean():.0%} of the step. "
        + said,
        _IN_A_TRACE if run.traced else _CAPTURES.get(phase, _ELSE),
    )

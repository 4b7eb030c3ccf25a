"""Accounts for wall-clock time, from the first attempt's launch to the last step."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from megatron.hotpath.analysis.sources.records import course
from megatron.hotpath.analysis.sources.records.rank_file import RankAttempt
from megatron.hotpath.analysis.sources.run import Run
from megatron.hotpath.formats.phases import OCCASIONAL


@dataclass
class Goodput:
    """Seconds by one rank's clock. The fields add up to the whole time."""

    training: float = 0
    start_up: float = 0  # includes what the warm-up steps took beyond an ordinary step
    saves: float = 0
    evaluation: float = 0
    between_attempts: float = 0
    repeated_steps: float = 0  # steps that a later attempt ran again
    skipped_updates: float = 0  # steps that made no update
    other: float = 0  # between steps, such as writing a profile
    # The rest is only in a loop on Core. There, `evaluation` has all the forward-only passes.
    outside: float = 0
    offload: float = 0
    other_models: float = 0  # their training, in the same processes

    @property
    def shares(self) -> dict[str, float]:
        """Each field's share of the whole time."""
        whole = sum(vars(self).values()) or 1
        return {name: seconds / whole for name, seconds in vars(self).items()}

    @property
    def share(self) -> float | None:
        whole = sum(vars(self).values())
        return (self.training + self.other_models) / whole if whole > 0 else None


def goodput(run: Run, parts: Sequence[RankAttempt], *, all_attempts: bool) -> Goodput:
    """Return the goodput of all attempts, or only of the attempt that is shown.

    It covers every step of those attempts, whichever steps the user chose. `parts` are one rank's
    attempts, read in brief.
    """
    found = Goodput()
    if not all_attempts:
        parts = [part for part in parts if part.start in (p.start for p in run.shown[0].parts)]
    ended = None
    for index, part in enumerate(parts):
        launched = min(t for t in (part.start.launched, part.start.time) if t is not None)
        if ended is not None:
            # A job may restart inside its process, which was then launched before the last attempt
            # ended.
            launched = min(max(launched, ended), part.start.time)
            found.between_attempts += max(0, launched - ended)
        found.start_up += part.start.time - launched
        later = [each.start.first_step for each in parts[index + 1 :] if _resumes(each)]
        _add_steps(found, part, min(later, default=np.inf))
        ended = max(part.last_time + _add_both_ends(found, part), ended or 0)
    for phase, ms in run.early_ms.items():
        waited = min(found.training, float(run.total(ms[0])) / 1000)
        found.training -= waited
        _add(found, phase, waited)
    return found


def _resumes(part: RankAttempt) -> bool:
    return bool(part.steps) and not part.start.counts_from_1


def _add(found: Goodput, phase: str, seconds: float) -> None:
    vars(found)["saves" if phase == "checkpoint" else phase] += seconds


def _add_both_ends(found: Goodput, part: RankAttempt) -> float:
    """Account for a loop on Core's time before its first step and after its last update.

    Either may be a rollout, so each counts as `outside` up to the longest time that the loop spent
    there between two steps. Return the seconds after the last update.
    """
    if not (part.start.loop and part.steps):
        return 0.0
    longest = float(course.of(part).outside_ms.max()) / 1000
    first_rollout = min(longest, part.start.ready_us / 1e6, found.start_up)
    found.start_up -= first_rollout
    end = part.notes.ends.get(part.model or 1)
    after = {phase: end.us.get(phase, 0) / 1e6 if end else 0.0 for phase in OCCASIONAL}
    for phase, seconds in after.items():
        _add(found, phase, seconds)
    shutdown = max(0.0, after["outside"] - longest)
    found.outside += first_rollout - shutdown
    found.other += shutdown
    return sum(after.values())


def _add_steps(found: Goodput, part: RankAttempt, redone_from: float) -> None:
    if not part.steps:
        return
    steps = course.of(part)
    numbers, warming = steps.steps, steps.warming_up
    seconds = np.array([getattr(steps, f"{p}_ms") for p in ("ordinary", *OCCASIONAL)], float) / 1000
    ordinary = seconds[0]
    usual = np.median(ordinary[~warming]) if not warming.all() else ordinary.min()
    useful = np.where(warming, np.minimum(ordinary, usual), ordinary)
    found.start_up += float((ordinary - useful).sum())
    for phase, each in zip(OCCASIONAL, seconds[1:], strict=True):
        _add(found, phase, float(each.sum()))
    kept, skipped = numbers < redone_from, steps.skipped_updates > 0
    found.training += float(useful[kept & ~skipped].sum())
    found.skipped_updates += float(useful[kept & skipped].sum())
    found.repeated_steps += float(useful[~kept].sum())
    found.other += max(0, part.last_time - part.start.time - float(seconds.sum()))

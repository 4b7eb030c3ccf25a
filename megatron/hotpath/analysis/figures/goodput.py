"""Accounts for wall-clock time, from the first attempt's launch to the last step."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from megatron.hotpath.analysis.sources.records import course
from megatron.hotpath.analysis.sources.records.rank_file import RankAttempt
from megatron.hotpath.analysis.sources.run import Run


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

    @property
    def share(self) -> float | None:
        whole = sum(vars(self).values())
        return self.training / whole if whole > 0 else None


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
        later = [each.start.first_step for each in parts[index + 1 :] if each.steps]
        _add_steps(found, part, min(later, default=np.inf))
        ended = max(part.last_time, ended or 0)
    return found


def _add_steps(found: Goodput, part: RankAttempt, redone_from: float) -> None:
    if not part.steps:
        return
    steps = course.of(part)
    numbers, warming = steps.steps, steps.warming_up
    seconds = np.array([steps.ordinary_ms, steps.checkpoint_ms, steps.evaluation_ms], float) / 1000
    ordinary, saves, evaluation = seconds
    usual = np.median(ordinary[~warming]) if not warming.all() else ordinary.min()
    useful = np.where(warming, np.minimum(ordinary, usual), ordinary)
    found.start_up += float((ordinary - useful).sum())
    found.saves += float(saves.sum())
    found.evaluation += float(evaluation.sum())
    kept, skipped = numbers < redone_from, steps.skipped_updates > 0
    found.training += float(useful[kept & ~skipped].sum())
    found.skipped_updates += float(useful[kept & skipped].sum())
    found.repeated_steps += float(useful[~kept].sum())
    found.other += max(0, part.last_time - part.start.time - float(seconds.sum()))

"""Finds steps whose update was skipped: they take a whole step's time, and train nothing.

fp16 skips its first updates while the loss scale falls to a size that works. Later it skips one or
two each time that it tries a larger scale. Neither is a finding in a run of some length.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from megatron.hotpath.analysis.diagnosis.thresholds import MIN_RECURRENCES
from megatron.hotpath.analysis.findings import Finding
from megatron.hotpath.analysis.grids import Mask
from megatron.hotpath.analysis.setups import setup_of
from megatron.hotpath.analysis.sources.records import course
from megatron.hotpath.analysis.sources.records.rank_file import RankAttempt
from megatron.hotpath.analysis.sources.run import Run
from megatron.hotpath.base.text import name_numbers
from megatron.hotpath.formats.advice import table
from megatron.hotpath.formats.advice.remedy import sentences

_SETTLING = 40  # steps. Megatron's first scale is 2**32, and each skip halves it
_SHARE_WITH_SETTLING, _SHARE_AFTER_SETTLING = 1 / 3, 0.05
_IN_A_ROW = 10


def find(run: Run, in_brief: Sequence[RankAttempt], window: range) -> Iterator[Finding]:
    """Yield a finding if too many of the steps in `window` made no update, warm-up included."""
    if not run.has_count("skipped_updates"):
        return
    shown = [attempt.parts[0].start for attempt in run.shown]
    if not (parts := [p for p in in_brief if p.start in shown and p.steps]):
        return
    whole = course.joined(parts)
    settling = np.logical_and.accumulate(whole.skipped_updates > 0)
    settling &= np.arange(len(settling)) < _SETTLING * bool(shown[-1].settings.get("fp16", True))
    chosen = (whole.steps >= window.start) & (whole.steps < window.stop)
    steps, skipped = whole.steps[chosen], whole.skipped_updates[chosen] > 0
    later = skipped & ~settling[chosen]
    keeps_skipping = _longest_streak(later) >= _IN_A_ROW or _is_much(later, _SHARE_AFTER_SETTLING)
    if keeps_skipping or _is_much(skipped, _SHARE_WITH_SETTLING):
        evidence = (
            f"{skipped.sum():,} of {len(steps):,} updates were skipped "
            f"({name_numbers('step', steps[skipped], limit=4)}). Those steps trained nothing, and "
            "are no goodput."
        )
        yield Finding("skipped_updates", [], None, evidence, _advice(run, keeps_skipping))


def warnings(run: Run) -> Iterator[str]:
    """Yield a warning for an fp16 job whose record cannot show its skipped updates."""
    if run.shown[-1].start.settings.get("fp16") and not run.has_count("skipped_updates"):
        yield (
            "This job uses fp16, which skips an update when a gradient overflows. A record of this "
            "format does not count skipped updates, so goodput includes any that there were. See "
            "`number of skipped iterations` in the job's log."
        )


def _is_much(skipped: Mask, share: float) -> bool:
    return bool(skipped.sum() > MIN_RECURRENCES and skipped.mean() >= share)


def _longest_streak(marked: Mask) -> int:
    return int(np.diff(np.flatnonzero(~np.pad(marked, 1))).max()) - 1


def _advice(run: Run, keeps_skipping: bool) -> str:
    setup = setup_of(run)
    norm, scale = "`grad norm`", "`loss scale`"
    if setup.other_loop:  # its log has other words
        norm, scale = "the gradient norm", "the loss scale"
    if not setup.has("fp16"):
        return (
            f"See {norm} in the job's log at those steps. An optimizer skips an update if the "
            "gradients are not finite, or their norm is over its threshold."
        )
    if setup.has("loss_scale"):
        return sentences(setup, "The gradients overflow.", table.DYNAMIC_LOSS_SCALE, table.BF16)
    if not keeps_skipping:
        why = "The loss scale began too high, and each skip only halves it."
        wait = "The skips end once it is low enough." if setup.other_loop else ""
        return sentences(setup, why, wait, table.LOWER_LOSS_SCALE, table.BF16)
    why = (
        f"The gradients keep overflowing. If {scale} in the job's log keeps falling, the model "
        "is diverging: lower the learning rate."
    )
    return sentences(setup, why, table.LONGER_SCALE_WINDOW, table.BF16)

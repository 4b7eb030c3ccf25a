"""Splits start-up and a save into parts, and each part into a rank's own time and its waits."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from megatron.hotpath.analysis.grids import Series, quantile
from megatron.hotpath.analysis.sources.records.rank_file import RankAttempt
from megatron.hotpath.analysis.sources.run import Run
from megatron.hotpath.formats.phases import OCCASIONAL
from megatron.hotpath.formats.record import SAVE_PARTS, START_UP_PARTS, Start

_LEAST_LATE_LAUNCH_SECONDS = 1.0


@dataclass(frozen=True)
class PartSummary:
    """One part's seconds. The fields are keys of the JSON."""

    seconds: float  # the mean over ranks, so the parts add up to the whole
    wait_seconds: float  # how much of that was waiting for other ranks
    slowest_rank: int | None  # by own time; None if no rank has more than the others
    slowest_rank_seconds: float | None


class Parts(NamedTuple):
    """Seconds by part and rank."""

    starts: Sequence[Start]
    own: dict[str, Series]
    waits: dict[str, Series]

    def summary(self) -> dict[str, PartSummary]:
        found = {}
        for part, own in self.own.items():
            wait, top = float(np.mean(self.waits.get(part, 0))), int(own.argmax())
            stands_out = own[top] > own.min() or (len(own) == 1 and own[top] > 0)
            slowest = (self.starts[top].rank, float(own[top])) if stands_out else (None, None)
            if seconds := float(own.mean()) + wait:
                found[part] = PartSummary(seconds, wait, *slowest)
        return found


def of_start_up(run: Run) -> Parts:
    """Return the parts of the latest attempt's start-up, from its launch to its first step's end.

    Before format 3, all that precedes the first step is `other`.
    """
    judged = set(run.ranks)
    ranks = [part for part in run.shown[-1].parts if part.start.rank in judged]
    starts = [part.start for part in ranks]
    if not starts:
        return Parts([], {}, {})
    spent = [_by_part(_start_up_us(start)) for start in starts]
    waited = [_by_part(start.start_up_wait_us) for start in starts]
    total, waits = (
        {part: np.array([us[part] for us in each]) / 1e6 for part in each[0]}
        for each in (spent, waited)
    )
    waits = {part: np.minimum(waits[part], total[part]) for part in total}
    # Ranks wait for each other at the rendezvous in no collective. The last to come does not wait.
    waits["rendezvous"] = total["rendezvous"] - total["rendezvous"].min()
    own = {part: total[part] - waits[part] for part in total}
    own["rendezvous"][:] = total["rendezvous"].min()
    # All ranks begin to train together, so a rank with a shorter start-up was launched later.
    late = (whole := np.asarray(sum(total.values()))).max() - whole
    if late.max() >= _LEAST_LATE_LAUNCH_SECONDS and all(start.start_up_us for start in starts):
        own = {"launch": late} | own
    own["first_step"], waits["first_step"] = _first_step(run, ranks)
    return Parts(starts, own, waits)


def _start_up_us(start: Start) -> dict[str, int]:
    if "other" in start.start_up_us:  # what follows the set-up of a loop on Core may be a rollout
        return start.start_up_us | {"other": max(0, start.start_up_us["other"] - start.ready_us)}
    if start.start_up_us or start.launched is None or not 0 <= start.launched <= start.time:
        return start.start_up_us
    return {"other": round(1e6 * (start.time - start.launched))}


def _by_part(us: dict[str, int]) -> dict[str, int]:
    known = {part: us.get(part, 0) for part in START_UP_PARTS}
    return known | {"other": sum(us.values()) - sum(known.values())}


def _first_step(run: Run, ranks: Sequence[RankAttempt]) -> tuple[Series, Series]:
    """Return by how many seconds each rank worked and waited longer than in its usual step."""
    rows = np.searchsorted(run.ranks, [part.start.rank for part in ranks])
    usual, usual_own = (quantile(ms, 0.5, axis=1)[rows] for ms in (run.ordinary_ms, run.own_ms()))
    whole, waits = np.zeros((2, len(ranks)))
    for index, part in enumerate(ranks):
        for phase, (us, wait_us) in zip(part.start.phases, part.first_times, strict=False):
            if phase not in OCCASIONAL:
                whole[index] += us / 1000
                waits[index] += wait_us / 1000
    longer = (whole - usual).clip(0)
    own = (whole - waits - usual_own).clip(0, longer)
    return own / 1000, (longer - own) / 1000


def of_a_save(run: Run) -> Parts:
    """Return the parts of the mean save. There are none if the record has no notes on saves."""
    names, rows = (*SAVE_PARTS, "other"), {rank: row for row, rank in enumerate(run.ranks)}
    us, saves = np.zeros((len(names) + 1, len(rows))), np.zeros(len(rows))
    for part in (part for attempt in run.shown for part in attempt.parts):
        if (row := rows.get(part.start.rank)) is not None:
            us[:, row] += [*(part.notes.save_own_us[n] for n in names), part.notes.save_wait_us]
            saves[row] += part.notes.saves
    if not saves.any():
        return Parts([], {}, {})
    *own, waits = us / np.maximum(saves, 1) / 1e6
    by_name = dict(zip(names, own, strict=True)) | {"waiting": np.zeros(len(rows))}
    return Parts(run.starts, by_name, {"waiting": waits})

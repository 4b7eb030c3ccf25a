"""Finds the time that training stood still for checkpoints, and the ranks that the rest waited for.

A save ends with a barrier, so it takes equally long on all ranks. What differs is their own time.
"""

import numpy as np

from megatron.hotpath.analysis.diagnosis.candidates import (
    Candidate,
    name_rank,
    name_steps,
    ranks_of,
)
from megatron.hotpath.analysis.diagnosis.thresholds import Thresholds
from megatron.hotpath.analysis.figures import parts
from megatron.hotpath.analysis.grids import Mask, Series, max_over_ranks, mean
from megatron.hotpath.analysis.setups import setup_of
from megatron.hotpath.analysis.sources.run import Run
from megatron.hotpath.base.text import name_numbers
from megatron.hotpath.formats.advice import table
from megatron.hotpath.formats.advice.remedy import sentences

_FIRST_FORMAT_WITH_WAITS = 3
_DOING = {
    "state": "collecting its state",
    "write": "writing",
    "finish": "finishing an asynchronous save",
    "other": "on the rest, such as planning and copying",
}


def candidate(run: Run, thresholds: Thresholds) -> Candidate:
    """Return the candidate for the time that training stood still for checkpoints."""
    saving = run.phase_ms["checkpoint"]
    by_step = max_over_ranks(saving)
    long_enough = by_step >= thresholds.cost
    evidence = (
        f"Training stood still for a checkpoint {name_steps(run, long_enough)}, "
        f"for {_lengths(by_step[long_enough])} ms."
    )
    rows, writers_hold_up = (saving >= thresholds.cost).any(axis=1), False
    if run.starts[0].format < _FIRST_FORMAT_WITH_WAITS:
        if len(rows) > 1:
            evidence += " A record of this format cannot tell which ranks wrote and which waited."
    elif not run.traced and long_enough.any():
        own = run.total(np.where(long_enough, run.own_ms("checkpoint"), 0))
        whole = run.total(np.where(long_enough, saving, 0))
        if not run.has_all_ranks and own.max() < whole.max() / 2:
            rows = np.zeros_like(rows)
            evidence += " These ranks mostly waited, for a rank whose record is missing."
        else:
            save = parts.of_a_save(run)
            # Look at the writing first, because rank 0 also plans for all ranks while they write.
            writers_hold_up = bool(save.own) and not _slowest(*_on_storage(save)).all()
            times, least = _on_storage(save) if writers_hold_up else (own, float(whole.max()) / 3)
            rows = _slowest(times, least)
            if save.own:
                evidence += _describe_parts(run, save, int(times.argmax()), rows)
    advice = _advice(run, writers_hold_up)
    return Candidate("checkpoint", ranks_of(run, rows), evidence, advice, mean(saving, axis=0))


def _on_storage(save: parts.Parts) -> tuple[Series, float]:
    """Return each rank's seconds on the storage, and the least difference in them that matters."""
    return save.own["write"] + save.own["finish"], float(np.max(sum(save.own.values()))) / 5


def _slowest(times: Series, least_lead: float) -> Mask:
    """Mark the ranks that take much longer than the usual rank, or all ranks if none does."""
    lead = times.max() - np.quantile(times, 0.25, method="lower")
    return np.asarray((times >= times.max() - lead / 2) | (lead < least_lead))


def _lengths(ms: Series) -> str:
    if len(ms) > 4:
        return f"{ms.min():,.0f} to {ms.max():,.0f}"
    took = [f"{each:,.0f}" for each in ms]
    return " and ".join(filter(None, [", ".join(took[:-1]), *took[-1:]]))


def _describe_parts(run: Run, save: parts.Parts, top: int, rows: Mask) -> str:
    """Return where the slowest rank's mean save went, and how long the other ranks waited."""
    ms = {words: 1000 * save.own[part][top] for part, words in _DOING.items()}
    spent = [
        f"{each:,.0f} ms {words}"
        for words, each in sorted(ms.items(), key=lambda item: -item[1])
        if each >= sum(ms.values()) / 20
    ]
    text = f" {name_rank(run, top)} took longest, with this in each save: {'; '.join(spent)}."
    if not rows.all():
        waiting = name_numbers("rank", ranks_of(run, ~rows)).capitalize()
        text += f" {waiting} waited {1000 * save.waits['waiting'][~rows].mean():,.0f} ms."
    return text


def _advice(run: Run, writers_hold_up: bool) -> str:
    setup = setup_of(run)
    return sentences(
        setup,
        "Look at the slow rank's path to the storage, and not at the ranks that wait."
        if writers_hold_up
        else "Faster storage shortens a save.",
        "Saves are in the background already, but training still stops to plan and to copy them."
        if setup.has("async_save")
        else table.ASYNC_SAVE,
        table.SAVE_LESS_OFTEN,
    )

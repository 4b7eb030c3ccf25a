"""Finds the time that `torch.compile` takes in steps after the warm-up."""

import re
from typing import NamedTuple

import numpy as np

from megatron.hotpath.analysis.diagnosis.candidates import (
    Candidate,
    name_rank,
    name_steps,
    ranks_of,
)
from megatron.hotpath.analysis.diagnosis.thresholds import MIN_RECURRENCES, Thresholds
from megatron.hotpath.analysis.grids import Grid, max_over_ranks, peer_baseline, quantile
from megatron.hotpath.analysis.model.replay import StepModel
from megatron.hotpath.analysis.model.work import NOT_GC, Fix, split_among_parts
from megatron.hotpath.analysis.sources.run import Run
from megatron.hotpath.base.redaction import without_credentials
from megatron.hotpath.base.text import counted, one_line
from megatron.hotpath.formats.record import Compile


class Recompiles(NamedTuple):
    candidate: Candidate
    recurs: bool


def find(model: StepModel, thresholds: Thresholds) -> Recompiles | None:
    """Return the candidate for compiles, and whether they recur.

    torch compiles a function again when it first meets a second shape, so one or two are normal.
    """
    run = model.run
    if not (compile_ms := np.nan_to_num(run.counts["compile_us"]) / 1000).any():
        return None
    by_rank, steps = run.per_step_by_rank(compile_ms), compile_ms.any(axis=0)
    top = int(by_rank.argmax())
    lost = _exposed_on_gpus(model, compile_ms) if run.on_device else compile_ms
    notes = _notes(run)
    evidence = (
        f"torch.compile compiled again {name_steps(run, steps)}. {name_rank(run, top)} spent "
        f"{by_rank[top]:,.1f} ms per step in "
        f"{counted(round(float(run.total(run.counts['compiles'][top]))), 'compile')}."
    )
    named = [note for note in notes[top] if note.function]
    worst = max(named, key=lambda note: note.us, default=None)
    candidate = Candidate(
        "recompile",
        ranks_of(run, by_rank >= by_rank[top] / 4),
        evidence + (_describe(worst) if worst else ""),
        _advice(has_reason=not worst or bool(worst.reason)),
        Fix(_by_part(model, lost, notes), evens_microbatches=lost > 0),
    )
    recurs = run.total(steps) >= MIN_RECURRENCES
    costly = run.per_step(max_over_ranks(lost)) >= thresholds.cost
    return Recompiles(candidate, bool(recurs and costly))


def _notes(run: Run) -> list[list[Compile]]:
    """Return each row's notes on compiles."""
    by_rank: dict[int, list[Compile]] = {rank: [] for rank in run.ranks}
    for part in (part for attempt in run.shown for part in attempt.parts):
        by_rank.get(part.start.rank, []).extend(part.notes.compiles.values())
    return list(by_rank.values())


def _exposed_on_gpus(model: StepModel, compile_ms: Grid) -> Grid:
    """Return the GPU time that the host's compiles cost.

    Queued kernels hide some of a compile, and a rank's wait for a member of its group looks like
    work. So the cost is measured against steps or peers with no compile, where there are any.
    """
    held_up = model.layout.group_max(compile_ms)
    own = np.asarray(sum(model.work.ms[part] for part in NOT_GC))
    undisturbed = np.where(held_up > 0, np.nan, own)
    usual = peer_baseline(undisturbed, model.layout.stages, 0.5)
    for batch in model.run.batches:
        ms = undisturbed[:, batch.columns]
        enough = (~np.isnan(ms)).sum(axis=1, keepdims=True) >= MIN_RECURRENCES
        median = quantile(ms, 0.5, axis=1)[:, None]
        usual[:, batch.columns] = np.where(enough, median, usual[:, batch.columns])
    return np.where(np.isnan(usual), compile_ms, np.minimum(held_up, own - usual).clip(0))


def _by_part(model: StepModel, lost: Grid, notes: list[list[Compile]]) -> dict[str, Grid]:
    """Split the lost time among the parts of the step, as the notes say and as far as it fits."""
    us = np.array(
        [
            [sum(note.us for note in each if note.phase in phases) for each in notes]
            for phases in NOT_GC.values()
        ],
        np.float32,
    )
    us = np.where(us.any(axis=0), us, us.sum(axis=1, keepdims=True))
    room = np.stack([model.work.ms[part] for part in NOT_GC])
    return split_among_parts(lost, (us / np.fmax(us.sum(axis=0), 1))[..., None] * lost, room)


def _describe(note: Compile) -> str:
    # torch puts the earlier compile's number before the guard that failed, and a comment after it.
    guard = re.sub(r"^\d+/\d+: ", "", note.reason).partition("  # ")[0].strip()
    function, where, reason = (
        one_line(without_credentials(text[:300])).replace("`", "'")
        for text in (note.function, note.where, guard)
    )
    why = (
        f"torch's reason is a failed guard: `{reason}`."
        if reason
        else "To torch it was a new function each time."
    )
    return f" The costliest function is `{function}`, at {where}. {why}"


def _advice(has_reason: bool) -> str:
    if not has_reason:
        return "Call torch.compile once, outside the step, and do not reset torch's compiler."
    return (
        "Give the function the same shapes and Python values in every call: pad its inputs, pass a "
        "changing number as a tensor, or compile it with dynamic=True. Or else leave it "
        "uncompiled."
    )

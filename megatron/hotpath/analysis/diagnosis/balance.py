"""Finds work that is spread unevenly over ranks and microbatches, or over a pipeline's stages."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from megatron.hotpath.analysis.diagnosis.candidates import Candidate, name_phase, ranks_of
from megatron.hotpath.analysis.grids import peer_mean, quantile, rows_by_group
from megatron.hotpath.analysis.model.predictions import Prediction
from megatron.hotpath.analysis.model.replay import StepModel
from megatron.hotpath.analysis.model.work import Fix, Work
from megatron.hotpath.analysis.setups import setup_of
from megatron.hotpath.formats.advice import rules, table
from megatron.hotpath.formats.advice.remedy import sentences


def uneven_work(model: StepModel, work: Work) -> Candidate:
    """Return the candidate for lateness that moves between ranks or microbatches.

    Its fix gives each rank the mean work of its peers in that step, in equally long microbatches.
    """
    run, stages = model.run, model.layout.stages
    peers: dict[str, Sequence[Hashable]] = {"data": run.roles, "loop": [0] * len(stages)}
    over = {
        part: work.ms[part] - peer_mean(work.ms[part], peers.get(part, stages))
        for part in ("data", "forward", "backward", "optimizer", "loop")
    }
    behind = np.asarray(sum(over.values()))
    part = max(over, key=lambda name: over[name].max(axis=0).sum())
    times_last = np.bincount(run.in_each_step(behind.argmax(axis=0)))
    if (behind_ms := run.per_step(behind.max(axis=0))) > 0.01 * run.step_ms:
        evidence = (
            f"The last rank to arrive is {behind_ms:,.1f} ms behind the mean, most "
            f"of it in {name_phase(run, 'other' if part == 'loop' else part)}. It changes from "
            f"step to step: {(times_last > 0).sum()} ranks have been last, and none in more than "
            f"{times_last.max()} of {len(run.all_steps)} steps. No node is at fault."
        )
    elif model.turns_ms.mean() > 0.01 * run.step_ms:
        evidence = (
            f"Within a step the ranks take turns to be late, so that each waits at least "
            f"{model.turns_ms.mean():,.1f} ms for the others. No node is at fault."
        )
    else:
        evidence = "Microbatches differ in length, and others wait for the long ones."
    setup = setup_of(run)
    advice = sentences(
        setup,
        "Give ranks and microbatches equal work.",
        "With packed sequences, balance them by the sum of their squared lengths."
        if rules.packed(setup) or setup.other_loop or not setup.known
        else "",
        table.BALANCING_LOSS,
        table.EXPERT_CAPACITY,
        "`hotpath capture DIR modules` shows which part varies.",
    )
    return Candidate("uneven_work", [], evidence, advice, Fix(over, evens_microbatches=True))


def stage_imbalance(model: StepModel, work: Work, predictions: list[Prediction]) -> Candidate:
    """Return the candidate for the pipeline stage that works longest.

    Its fix scales each stage's passes, so that all stages take equally long in a typical step.
    """
    run, stages = model.run, np.array(model.layout.stages)
    members = rows_by_group(stages.tolist())
    over = {part: np.zeros_like(work.ms[part]) for part in ("forward", "backward")}
    for part, saved in over.items():
        by_stage = np.array([work.ms[part][rows].mean(axis=0) for rows in members])
        scales = quantile(by_stage.mean(axis=0) / np.fmax(by_stage, 1e-6), 0.5, axis=1)
        for rows, scale, ms in zip(members, scales, by_stage, strict=True):
            saved[rows] = work.ms[part][rows] * (1 - scale) if ms.any() else 0
    excess = run.per_step_by_rank(np.asarray(sum(over.values())))
    excess = peer_mean(excess[:, None], stages.tolist())[:, 0]
    top = int(excess.argmax())
    stage, last = int(stages[top]), model.layout.stage_count - 1
    phase = max(over, key=lambda name: over[name][top].sum())
    moves = [each for each in predictions if each.change == "move_layer"]
    setup = replace(setup_of(run), slow_stage=stage)
    advice = "Take work off that stage."
    if not moves and not setup.has_room("gpu"):
        advice += " Before you move a layer, free GPU memory for it."
    elif fewer := sentences(setup, table.FEWER_LAYERS):
        advice = f"{fewer.removesuffix('.')}, or take other work off it."
    return Candidate(
        "stage_imbalance",
        ranks_of(run, excess >= excess[top] / 2),
        f"Pipeline stage {stage} (of 0-{last}) works {excess[top]:,.1f} ms per step longer than "
        f"the mean stage, most of it in {name_phase(run, phase)}. The other stages wait for it.",
        advice + describe_gains(moves),
        Fix(over, evens_chunks=True),
    )


def describe_gains(predictions: list[Prediction]) -> str:
    """Return a sentence to append to advice, or nothing if there is no prediction."""
    gains = "; ".join(f"{each.gain_ms:,.1f} ms with {each.how}" for each in predictions)
    return f" For the same tokens, the replay gains {gains}." if gains else ""

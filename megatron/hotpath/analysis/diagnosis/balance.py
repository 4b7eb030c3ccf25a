"""Work that is spread unevenly: over ranks and microbatches, or over a pipeline's stages."""

from collections.abc import Hashable, Sequence

import numpy as np

from megatron.hotpath.analysis.diagnosis.suspects import Suspect, phase_name, ranks_of
from megatron.hotpath.analysis.model.changes import Prediction
from megatron.hotpath.analysis.model.replay import Model
from megatron.hotpath.analysis.model.work import Cure, Work
from megatron.hotpath.analysis.steps import members_of, peer_mean, quantile


def uneven_work(model: Model, work: Work) -> Suspect:
    """The cure gives each rank the mean of its peers in that step, and evens its microbatches."""
    run, stages = model.run, model.layout.stages
    peers: dict[str, Sequence[Hashable]] = {"data": run.roles, "loop": [0] * len(stages)}
    over = {
        part: work.ms[part] - peer_mean(work.ms[part], peers.get(part, stages))
        for part in ("data", "forward", "backward", "optimizer", "loop")
    }
    behind = np.asarray(sum(over.values()))
    part = max(over, key=lambda name: over[name].max(axis=0).sum())
    lasts = np.bincount(behind.argmax(axis=0))
    if behind.max(axis=0).mean() > 0.01 * run.step_ms:
        evidence = (
            f"The last rank to arrive is {behind.max(axis=0).mean():,.1f} ms behind the mean, most "
            f"of it in {phase_name(run, 'other' if part == 'loop' else part)}. It changes from "
            f"step to step: {(lasts > 0).sum()} ranks have been last, and none in more than "
            f"{lasts.max()} of {len(run.steps)} steps. No node is at fault."
        )
    elif model.turns_ms.mean() > 0.01 * run.step_ms:
        evidence = (
            f"Within a step the ranks take turns to be late, so that each waits at least "
            f"{model.turns_ms.mean():,.1f} ms for the others. No node is at fault."
        )
    else:
        evidence = "Microbatches differ in length, and others wait for the long ones."
    advice = (
        "Give ranks and microbatches equal work. With packed sequences, balance them by the sum of "
        "their squared lengths. With experts, see --moe-router-load-balancing-type and "
        "--moe-expert-capacity-factor. `hotpath capture DIR modules` shows which part varies."
    )
    return Suspect("uneven_work", [], evidence, advice, Cure(over, evens=True))


def stage_imbalance(model: Model, work: Work, predictions: list[Prediction]) -> Suspect:
    """The cure scales each stage's passes, so that in a typical step all stages are alike."""
    run, stages = model.run, np.array(model.layout.stages)
    members = members_of(stages.tolist())
    over = {part: np.zeros_like(work.ms[part]) for part in ("forward", "backward")}
    for part, saved in over.items():
        by_stage = np.array([work.ms[part][rows].mean(axis=0) for rows in members])
        scales = quantile(by_stage.mean(axis=0) / np.fmax(by_stage, 1e-6), 0.5, axis=1)
        for rows, scale, ms in zip(members, scales, by_stage, strict=True):
            saved[rows] = work.ms[part][rows] * (1 - scale) if ms.any() else 0
    excess = np.asarray(sum(over.values())).mean(axis=1)
    excess = peer_mean(excess[:, None], stages.tolist())[:, 0]
    top = int(excess.argmax())
    stage, last = int(stages[top]), model.layout.stage_count - 1
    flag = {
        0: "--decoder-first-pipeline-num-layers",
        last: "--decoder-last-pipeline-num-layers",
    }.get(stage, "--pipeline-model-parallel-layout")
    phase = max(over, key=lambda name: over[name][top].sum())
    moves = [each for each in predictions if each.change == "move_layer"]
    return Suspect(
        "stage_imbalance",
        ranks_of(run, excess >= excess[top] / 2),
        f"Pipeline stage {stage} (of 0-{last}) works {excess[top]:,.1f} ms per step longer than "
        f"the mean stage, most of it in {phase_name(run, phase)}. The other stages wait for it.",
        f"Give that stage fewer layers with {flag}, or take other work off it.{gains(moves)}",
        Cure(over, evens_chunks=True),
    )


def gains(predictions: list[Prediction]) -> str:
    said = "; ".join(f"{each.gain_ms:,.1f} ms with {each.how}" for each in predictions)
    return f" For the same tokens, the replay gains {said}." if said else ""

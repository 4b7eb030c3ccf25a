"""Finds costs that are part of the ideal step, because only another set-up would remove them."""

from collections.abc import Iterator

import numpy as np

from megatron.hotpath.analysis.diagnosis import host_counters
from megatron.hotpath.analysis.diagnosis.balance import describe_gains
from megatron.hotpath.analysis.diagnosis.candidates import ranks_of
from megatron.hotpath.analysis.diagnosis.thresholds import MIN_RECURRENCES, MOSTLY_IDLE
from megatron.hotpath.analysis.findings import Finding
from megatron.hotpath.analysis.grids import max_over_ranks, mean, quantile
from megatron.hotpath.analysis.model.predictions import PipelineAnalysis, Prediction
from megatron.hotpath.analysis.model.replay import StepModel
from megatron.hotpath.analysis.setups import setup_of
from megatron.hotpath.analysis.sources.run import Run
from megatron.hotpath.formats.advice import table, variables
from megatron.hotpath.formats.advice.remedy import sentences
from megatron.hotpath.formats.advice.setup import Setup

_MIN_SHARE = 0.1  # of the step, for a finding
_MIN_GRADIENTS_SHARE = 0.25  # of the communication, for advice about data parallelism
_MIN_COMM_SHARE_ON_CPUS = 1 / 3  # higher, since a CPU's transfers take the cores that would compute
_FREE_THE_HOST = "Give each rank cores of its own, and take Python work out of the layers."


def pipeline_bubble(
    model: StepModel, pipeline: PipelineAnalysis, predictions: list[Prediction]
) -> Iterator[Finding]:
    """Yield a finding if the stages spend a large share of the step waiting for each other."""
    step_ms = model.run.per_step(model.replayed)
    cost = step_ms - model.run.per_step(model.replay(model.work, bubble=False))
    if cost < _MIN_SHARE * step_ms:
        return
    schedule = pipeline.schedule
    least, most = (pick(pipeline.stages, key=lambda s: s.idle_ms) for pick in (min, max))
    low, high = f"{least.idle_ms:,.1f} ms", f"{most.idle_ms:,.1f} ms"
    spread = f"from {low} on stage {least.stage} to {high} on stage {most.stage}"
    if round(least.idle_ms, 1) == round(most.idle_ms, 1):
        spread = f"{low} on each"
    microbatches = "microbatches" if schedule.microbatches > 1 else "microbatch"
    setup = setup_of(model.run)
    # The replay knows each stage's own layers, so it may rule out what the settings allow.
    divides = any(each.change == "virtual_stages" for each in predictions)
    advice = sentences(
        setup,
        table.LARGER_BATCH,
        table.VIRTUAL_STAGES if divides or table.VIRTUAL_STAGES.lacks_room(setup) else "",
        "Fewer stages wait less."
        if setup.has_room("layers")
        else "The GPUs have no room for fewer stages.",
    )
    yield Finding(
        "pipeline_bubble",
        [],
        cost,
        f"With {schedule.stages} stages and {schedule.microbatches} {microbatches}, "
        "stages wait for each other for "
        f"{np.mean([stage.idle_ms for stage in pipeline.stages]) / step_ms:.0%} of the step: "
        f"{spread}.",
        advice + describe_gains(predictions),
    )


def exposed_comm(model: StepModel) -> Iterator[Finding]:
    """Yield a finding if even the last rank to arrive waits long for communication."""
    run, replayed = model.run, model.replayed
    in_passes = max_over_ranks(model.in_pass_ms.sum(axis=0))
    comm_ms, share = model.transfer_ms + in_passes, _MIN_SHARE
    comm_ms = (
        comm_ms
        + model.hop_ms * 2 * max_over_ranks(run.counts["microbatches"]) * run.starts[0].chunks
    )
    gradients_share = float(model.transfer_ms.sum() / max(comm_ms.sum(), 1e-9))
    if not run.on_device:
        comm_ms, share = (
            comm_ms - max_over_ranks(run.counts["cpu_wait_us"]) / 1000,
            _MIN_COMM_SHARE_ON_CPUS,
        )
    if run.starts[0].world_size == 1 or np.median(comm_ms) < share * np.median(replayed):
        return
    evidence = (
        f"Even the last rank to arrive waits, with no computation to hide it: "
        f"{run.per_step(model.transfer_ms):,.1f} ms per step for gradients and the update, "
        f"{run.per_step(in_passes):,.1f} ms inside forward and backward, and "
        f"{run.per_step(model.hop_ms):,.1f} ms for each transfer between stages."
    )
    if not run.has_all_ranks:
        evidence += " That is at most: it includes any wait for ranks that are not here."
    yield Finding(
        "exposed_comm",
        run.ranks,
        run.per_step(replayed - model.replay(model.work, transfers=False)),
        evidence,
        _for_communication(run, gradients_share),
    )


def _for_communication(run: Run, gradients_share: float) -> str:
    """Return the advice for exposed communication, of which that share is for the update."""
    setup = setup_of(run)
    links = sentences(setup, *variables.SLOW_THE_HOST, *variables.SLOW_THE_LINKS)
    queues = sentences(setup, *variables.SHARE_A_QUEUE)
    if gradients_share < _MIN_GRADIENTS_SHARE and _splits_the_model(run):
        overlaps = ("tp_comm_overlap", "overlap_p2p_comm", "overlap_moe_expert_parallel_comm")
        return sentences(setup, links, queues if setup.has(*overlaps) else "") or sentences(
            setup,
            "Most of it is between ranks that share the model, so split the model less if it fits.",
            "Keep each tensor or expert group within a node." if setup.nodes > 1 else "",
            table.NCCL_LOG,
        )
    if links or queues:
        return sentences(setup, table.OVERLAP, links, queues)
    is_on = setup.has("overlap_grad_reduce") and not table.OVERLAP.fits(setup)
    return sentences(
        setup,
        "The overlap is on already." if is_on else table.OVERLAP,
        table.LARGER_BATCH,
        table.NCCL_LOG,
        "" if run.traced else "`hotpath capture DIR profile` shows each collective.",
    )


def _splits_the_model(run: Run) -> bool:
    return any(
        start.stages > 1
        or {start.tensor_group, start.context_group, start.expert_group} - {None, start.rank}
        for start in run.starts
    )


def launch_bound(run: Run, on_calls_ms: float) -> Iterator[Finding]:
    """Yield a finding if most ranks' GPUs finish kernels faster than their hosts launch them.

    `on_calls_ms` is the idle time already charged to the host's file calls, waits and allocations.
    A record cannot tell how long the kernels alone would take, so only a trace gives a cost.
    """
    if not run.on_device or len(run.steps) + bool(run.traced) < MIN_RECURRENCES:
        return
    idle_ms = run.counts["starved_us"] / 1000 - on_calls_ms
    starved_share = idle_ms / run.ordinary_ms if run.traced else host_counters.starved_share(run)
    rows = quantile(starved_share, 0.5, axis=1) >= (MOSTLY_IDLE if run.traced else 0.8)
    # Require most ranks: where a group waits for one slow host, that host alone looks the same.
    if rows.mean() < 0.5 + 0.5 / len(rows) or _in_one_graph(run):
        return
    advice = _for_a_slow_host(setup_of(run))
    share = min(1.0, float(mean(starved_share[rows], axis=1).mean()))
    if run.traced:
        cost = float(mean(idle_ms[rows], axis=1).min())
        evidence = (
            f"The GPU is idle for {share:.0%} of the step in short gaps, with nothing queued. So "
            "the host sets the pace, though the profiler slows it too."
        )
    else:
        cost = None
        evidence = (
            f"In {share:.0%} of the passes, the GPU finished as soon as the host had launched the "
            "last kernel. So the host sets the pace."
        )
        advice += " `hotpath capture DIR profile` measures how long the GPU is idle."
    yield Finding("launch_bound", ranks_of(run, rows), cost, evidence, advice)


def _for_a_slow_host(setup: Setup) -> str:
    if causes := sentences(setup, *variables.SLOW_THE_HOST):
        return causes
    if setup.other_loop:  # its record cannot show whether it could use CUDA graphs
        return sentences(setup, table.LARGER_MICROBATCH, _FREE_THE_HOST)
    return sentences(setup, table.WHOLE_GRAPH, table.LAYER_GRAPHS, table.LARGER_MICROBATCH) or (
        f"Neither more CUDA graphs nor larger microbatches fit this job. {_FREE_THE_HOST}"
    )


def _in_one_graph(run: Run) -> bool:
    """Return whether a record has no backward time, as when the whole step is one CUDA graph."""
    forward, backward = (np.nanmedian(run.host_ms[name]) for name in ("forward", "backward"))
    return bool(forward and not backward and not run.traced)


def blind_spots(model: StepModel) -> Iterator[str]:
    """Yield a warning for each thing that the model cannot see in this run."""
    if _in_one_graph(model.run):
        yield (
            "Backward counts as forward here, as under a CUDA graph of the whole iteration. Waits "
            "for other ranks inside it are not seen, so a slow GPU can be missed: take a profile."
        )
    elif model.layout.stage_count > 1 and not model.pipelined:
        yield "The steps are shorter than a 1F1B schedule allows, so no bubble is replayed."

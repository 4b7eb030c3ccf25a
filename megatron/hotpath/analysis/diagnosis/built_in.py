"""Causes that are part of the ideal step. Only another set-up of the job would remove them."""

from collections.abc import Iterator

import numpy as np

from megatron.hotpath.analysis.diagnosis import host_trouble
from megatron.hotpath.analysis.diagnosis.balance import gains
from megatron.hotpath.analysis.diagnosis.floors import RECURRING
from megatron.hotpath.analysis.diagnosis.suspects import ranks_of
from megatron.hotpath.analysis.findings import Finding
from megatron.hotpath.analysis.model.changes import Pipelines, Prediction
from megatron.hotpath.analysis.model.replay import Model
from megatron.hotpath.analysis.sources.run import Run
from megatron.hotpath.analysis.steps import mean, quantile, worst

_WORTH_A_FINDING = 0.1  # of the step
_ON_CPUS = 1 / 3  # for transfers, which there take the cores that would compute
_MOSTLY_IDLE = 0.3


def pipeline_bubble(
    model: Model, pipelines: Pipelines, predictions: list[Prediction]
) -> Iterator[Finding]:
    replayed = model.replayed
    cost = float((replayed - model.replay(model.work, bubble=False)).mean())
    if cost < _WORTH_A_FINDING * replayed.mean():
        return
    schedule, step_ms = pipelines.schedule, float(replayed.mean())
    least, most = (pick(pipelines.stages, key=lambda s: s.idle_ms) for pick in (min, max))
    low, high = f"{least.idle_ms:,.1f} ms", f"{most.idle_ms:,.1f} ms"
    spread = f"from {low} on stage {least.stage} to {high} on stage {most.stage}"
    if low == high:
        spread = f"{low} on each"
    yield Finding(
        "pipeline_bubble",
        [],
        cost,
        f"With {schedule.stages} stages and {schedule.microbatches} microbatch"
        f"{'es' * (schedule.microbatches > 1)}, stages wait for each other for "
        f"{np.mean([stage.idle_ms for stage in pipelines.stages]) / step_ms:.0%} of the step: "
        f"{spread}.",
        f"Use more microbatches, virtual stages, or fewer stages.{gains(predictions)}",
    )


def exposed_comm(model: Model) -> Iterator[Finding]:
    run, replayed = model.run, model.replayed
    in_passes = worst(model.in_pass_ms.sum(axis=0))
    proof, share = model.transfer_ms + in_passes, _WORTH_A_FINDING
    proof = proof + model.hop_ms * 2 * worst(run.counts["microbatches"]) * run.starts[0].chunks
    if not run.on_device:
        proof, share = proof - worst(run.counts["cpu_wait_us"]) / 1000, _ON_CPUS
    if run.starts[0].world_size == 1 or np.median(proof) < share * np.median(replayed):
        return
    yield Finding(
        "exposed_comm",
        run.ranks,
        float((replayed - model.replay(model.work, transfers=False)).mean()),
        f"Even the last rank to arrive waits, with no computation to hide it: "
        f"{model.transfer_ms.mean():,.1f} ms per step for gradients and the update, "
        f"{in_passes.mean():,.1f} ms inside forward and backward, and {model.hop_ms.mean():,.1f} "
        "ms for each transfer between stages."
        + " That is at most: it includes any wait for ranks that are not here."
        * (not run.whole),
        "Use --overlap-grad-reduce and --overlap-param-gather. If they are on, raise "
        "--global-batch-size, or check the network with NCCL_DEBUG=INFO.",
    )


def launch_bound(run: Run, blamed_ms: float) -> Iterator[Finding]:
    """`blamed_ms` is on the host's own calls. A record's events cannot tell how long the kernels
    alone would take, so there it has no cost."""
    if not run.on_device or len(run.steps) + bool(run.traced) < RECURRING:
        return
    idle_ms = run.counts["starved_us"] / 1000 - blamed_ms
    starved = idle_ms / run.ordinary_ms if run.traced else host_trouble.starved(run)
    rows = quantile(starved, 0.5, axis=1) >= (_MOSTLY_IDLE if run.traced else 0.8)
    # A group that waits for one slow host looks the same, on that host alone.
    if rows.mean() < 0.5 + 0.5 / len(rows) or _in_one_graph(run):
        return
    settings = run.shown[-1].start.settings if run.shown else {}
    advice = (
        "Use --cuda-graph-impl full_iteration with --optimizer-cuda-graph (up to Core 0.17, "
        "--cuda-graph-impl local --cuda-graph-scope full_iteration); NaN checks can stay on."
    )
    if settings.get("cuda_graph_impl", "none") == "none":
        advice += (
            " Where shapes vary, as with experts, --cuda-graph-impl transformer_engine graphs the "
            "rest of each layer."
        )
    advice += " A larger --micro-batch-size helps too."
    share = min(1.0, float(mean(starved[rows], axis=1).mean()))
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


def _in_one_graph(run: Run) -> bool:
    forward, backward = (np.nanmedian(run.host_ms[name]) for name in ("forward", "backward"))
    return bool(forward and not backward and not run.traced)


def blind_spots(model: Model) -> Iterator[str]:
    if _in_one_graph(model.run):
        yield (
            "Backward counts as forward here, as under a CUDA graph of the whole iteration. Waits "
            "for other ranks inside it are not seen, so a slow GPU can be missed: take a profile."
        )
    elif model.layout.stage_count > 1 and not model.pipelined:
        yield "The steps are shorter than a 1F1B schedule allows, so no bubble is replayed."

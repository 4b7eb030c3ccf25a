"""Plans one job: runs a rank of each kind of pipeline stage, and decides whether it fits."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from megatron.hotpath.planner import gpus
from megatron.hotpath.planner.dry_runs import Runner
from megatron.hotpath.planner.messages import Outcome, Request, Shape
from megatron.hotpath.planner.results import Plan, Stage
from megatron.hotpath.simgpu.device import Device

_UNLIMITED_GIB = 2**15
_LARGEST_MODULES = 8


@dataclass(frozen=True)
class Job:
    request: Request
    gpus: int
    gpu: str
    memory_bytes: int
    allowance_bytes: int | None = None  # None: by the rule in gpus.py
    every_stage: bool = False


class Planned(NamedTuple):
    plan: Plan
    shape: Shape


class _Run(NamedTuple):
    outcome: Outcome
    allowance: int
    fits: bool


@contextlib.contextmanager
def threads(runner: Runner) -> Iterator[ThreadPoolExecutor]:
    """Yield a pool whose dry runs are all stopped if the block fails or is interrupted."""
    with ThreadPoolExecutor(runner.jobs + 1) as pool:
        try:
            yield pool
        except BaseException:
            runner.cancelled.set()
            pool.shutdown(cancel_futures=True)
            raise


def plan(job: Job, runner: Runner, progress: Callable[[str], None]) -> Planned:
    """Plan every stage. The others start as soon as the first has said where they are."""
    shapes: list[Shape] = []
    later: dict[int, Future[_Run]] = {}

    def start_others(shape: Shape) -> None:
        shapes.append(shape)
        if others := _distinct(job, shape)[1:]:
            progress(f"running {len(others) + 1} of the {len(shape.ranks)} stages")
        later.update({s: pool.submit(_run, job, runner, shape.ranks[s]) for s in others})

    with threads(runner) as pool:
        runs = {0: _run(job, runner, 0, start_others)}
        runs |= {stage: future.result() for stage, future in later.items()}
    return _planned(job, shapes[0], runs)


def plan_until_it_fails(job: Job, runner: Runner) -> Planned:
    """Plan one stage after another, and leave out the rest once one does not fit."""
    shapes: list[Shape] = []
    runs = {0: _run(job, runner, 0, shapes.append)}
    for stage in reversed(_distinct(job, shapes[0])[1:]):
        if all(run.fits for run in runs.values()):
            runs[stage] = _run(job, runner, shapes[0].ranks[stage])
    return _planned(job, shapes[0], runs)


def _sources(job: Job, shape: Shape) -> list[int]:
    """Return the stage that is run for each stage."""
    return list(range(len(shape.ranks))) if job.every_stage else shape.alike


def _distinct(job: Job, shape: Shape) -> list[int]:
    return sorted(set(_sources(job, shape)))


def _most_allocated(outcome: Outcome) -> int:
    peaks = (peak.allocated for peak in outcome.peaks.values())
    return max(*peaks, outcome.imbalanced_allocated or 0)


def _most_reserved(outcome: Outcome) -> int:
    return max(outcome.reserved, outcome.imbalanced_reserved or 0)


def unlimited_device(gpu: str, world_size: int, rank: int) -> Device:
    return Device(
        engine=True,
        ngc=True,
        world_size=world_size,
        rank=rank,
        memory_gib=_UNLIMITED_GIB,
        capability=gpus.GPUS[gpu].capability,
    )


def _run(
    job: Job, runner: Runner, rank: int, on_shape: Callable[[Shape], None] = lambda _: None
) -> _Run:
    """Run a rank on a GPU without a limit, and again on the real size if that leaves a doubt."""
    device = unlimited_device(job.gpu, job.gpus, rank)
    shapes: list[Shape] = []

    def note(shape: Shape) -> None:
        shapes.append(shape)
        on_shape(shape)

    outcome = runner.run(job.request, device, note)
    allowance = job.allowance_bytes
    if allowance is None:
        allowance = gpus.allowance(outcome.communicators, shapes[0].layout.expert)
        allowance += outcome.overlap_buffers
    usable = job.memory_bytes - allowance
    if outcome.out_of_memory or _most_allocated(outcome) > usable:
        return _Run(outcome, allowance, fits=False)
    if _most_reserved(outcome) <= usable:
        return _Run(outcome, allowance, fits=True)
    # On a full GPU the allocator gives back its cache before it fails, which may be enough.
    tight = runner.run(job.request, dataclasses.replace(device, memory_gib=usable / gpus.GIB))
    if tight.out_of_memory:
        outcome.warnings.append(
            "the tensors would fit, and the gaps between them do not. Try "
            "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, here and in the job"
        )
        return _Run(outcome, allowance, fits=False)
    slow = ", in every step, which is slow" if tight.retries_in_a_step else ""
    tight.warnings.append(f"it fits only because the allocator gives back its cache{slow}")
    return _Run(tight, allowance, fits=True)


def _stage(job: Job, shape: Shape, stage: int, source: int, run: _Run) -> Stage:
    """Describe a stage from the run of `source`, which holds as many microbatches or more."""
    outcome = run.outcome
    freed = (shape.in_flight[source] - shape.in_flight[stage]) * outcome.kept_by_a_pass
    parts = {phase: msgspec.structs.asdict(peak.parts) for phase, peak in outcome.peaks.items()}
    if "step" in parts:
        parts["step"]["activations"] = max(parts["step"]["activations"] - freed, 0)
    phases = {phase: sum(sizes.values()) for phase, sizes in parts.items()}
    highest = max(phases, key=phases.__getitem__)
    lower = max(peak.allocated for peak in outcome.peaks.values()) - phases[highest]
    largest = sorted(outcome.by_module.items(), key=lambda item: -item[1])[:_LARGEST_MODULES]
    usable = job.memory_bytes - run.allowance
    headroom = usable - _most_reserved(outcome) + lower
    return Stage(
        stage=stage,
        rank=shape.ranks[stage],
        fits=run.fits or (outcome.finished and headroom >= 0),
        fits_if_balanced=run.fits or (outcome.finished and outcome.reserved - lower <= usable),
        peak_allocated_bytes=phases[highest],
        peak_reserved_bytes=outcome.reserved - lower,
        peak_phase=highest,
        parts=parts[highest],
        phases=phases,
        allowance_bytes=run.allowance,
        headroom_bytes=headroom,
        imbalanced_allocated_bytes=(size := outcome.imbalanced_allocated) and size - lower,
        imbalanced_reserved_bytes=(size := outcome.imbalanced_reserved) and size - lower,
        activations=dict(largest) if stage == source else {},
        derived_from=None if stage == source else source,
    )


def _planned(job: Job, shape: Shape, runs: dict[int, _Run]) -> Planned:
    stages = [
        _stage(job, shape, stage, source, runs[source])
        for stage, source in enumerate(_sources(job, shape))
        if source in runs
    ]
    warnings = dict.fromkeys(text for run in runs.values() for text in run.outcome.warnings)
    if any(run.outcome.out_of_memory for run in runs.values()):
        warnings["the simulated GPU itself ran out of memory, so the figures are too low"] = None
    result = Plan(job.gpus, job.gpu, job.memory_bytes, job.request.imbalance, stages, [*warnings])
    return Planned(result, shape)

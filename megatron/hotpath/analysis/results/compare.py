"""The result of `hotpath compare`: what changed between two runs, and whether it exceeds noise."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from megatron.hotpath.analysis.figures.throughput import throughput
from megatron.hotpath.analysis.grids import Grid, Series, max_over_ranks, mean
from megatron.hotpath.analysis.sources.run import Run
from megatron.hotpath.formats.phases import OCCASIONAL
from megatron.hotpath.formats.record import Setting

type ChangeVerdict = Literal["slower", "faster", "within noise", "noise unknown"]
type _Phases = Mapping[str, Grid]

# Student's t at 95%, two-sided, by degrees of freedom from 1.
_T = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26)
_BATCHES = len(_T) + 1
_RESOLUTION_MS = 0.002  # the record keeps whole microseconds
_SAME_BATCH = 0.01  # the share by which two batch sizes may differ without a warning


@dataclass(frozen=True)
class Side:
    """One of the two runs. The fields are keys of the JSON, and an unknown figure is None."""

    kind: Literal["record", "trace"]
    steps: int
    ranks: int
    clock: Literal["host", "device"]  # on which the phases are timed
    tokens_per_second: float | None = None
    tflops_per_gpu: float | None = None
    tokens_per_step: float | None = None
    # The highest of any rank. Those of the GPU include start-up, as torch's peaks do.
    peak_allocated_bytes: int | None = None
    peak_reserved_bytes: int | None = None
    peak_host_bytes: int | None = None  # of a rank and its child processes
    # The remaining figures are per rank and step.
    microbatches: float | None = None
    wait_ms: float | None = None
    read_calls: float | None = None
    write_calls: float | None = None
    file_calls: float | None = None
    host_waits: float | None = None


@dataclass(frozen=True)
class Change:
    """How the mean time of a phase, or of the step, changed from run A to run B."""

    a_ms: float
    b_ms: float
    change_ms: float
    change_percent: float | None  # None if A spent no time there
    noise_ms: float | None  # half the 95% interval of the change
    verdict: ChangeVerdict
    rank: int | None  # the rank that changed most in the same direction


@dataclass(frozen=True)
class Difference:
    """A setting, version, environment variable or fact of the machine that differs."""

    kind: str
    name: str
    a: Setting  # None if it is not set
    b: Setting


@dataclass(frozen=True)
class FailOverCheck:
    """The outcome of --fail-over."""

    fail_over_percent: float
    passed: bool


@dataclass(frozen=True)
class CompareResult:
    a: Side
    b: Side
    step: Change  # without checkpoints and evaluation, whose share depends on a run's length
    phases: dict[str, Change]
    differences: list[Difference] | None  # None unless both runs recorded their set-up
    gate: FailOverCheck | None
    warnings: list[str]


class _PhasesOfBoth(NamedTuple):
    a: _Phases
    b: _Phases


class _Estimate(NamedTuple):
    mean_ms: float
    noise_ms: float | None  # half the 95% interval; None for a single step


def compare(a: Run, b: Run, fail_over_percent: float | None = None) -> CompareResult:
    """Compare run B with the baseline A. Each is a step record, or traces on the host's clock."""
    ranks = a.ranks if a.ranks == b.ranks else None
    # No rank is named for the step, because all ranks share its time.
    step = _change(a, _ordinary_ms(a), b, _ordinary_ms(b), None, trim=True)
    before, after = _comparable_phases(a, b)
    phases = {
        name: _change(
            a,
            before.get(name, a.total_ms * 0),
            b,
            after.get(name, b.total_ms * 0),
            ranks,
            trim=name not in OCCASIONAL,
        )
        for name in {**before, **after}
    }
    sides = _side(a), _side(b)
    warnings = [*(f"A: {text}" for text in a.warnings), *(f"B: {text}" for text in b.warnings)]
    warnings += _mismatch_warnings(*sides)
    if step.noise_ms is None:
        warnings.append("One side has a single step, so a change cannot be told from noise.")
    if unseen := [name for name in {**_phases(a), **_phases(b)} if name not in phases]:
        warnings.append(f"Only one side can show {', '.join(unseen)}, which count as other.")

    gate = None
    if fail_over_percent is not None:
        over = step.change_ms > step.a_ms * fail_over_percent / 100
        gate = FailOverCheck(fail_over_percent, passed=not over or step.verdict == "within noise")
        if over and gate.passed:
            warnings.append(
                f"The step is over the limit of {fail_over_percent:g}%, but within the noise; "
                "record more steps."
            )
    return CompareResult(*sides, step, phases, _differences(a, b), gate, warnings)


def _ordinary_ms(run: Run) -> Grid:
    return run.total_ms - sum(run.phase_ms.get(name, 0) for name in OCCASIONAL)


def _phases(run: Run) -> _Phases:
    """Return the phases that a trace can show, or in which a record has any time."""
    return {name: ms for name, ms in run.phase_ms.items() if run.host_trace or np.nanmax(ms) > 0}


def _comparable_phases(a: Run, b: Run) -> _PhasesOfBoth:
    """Return the phases of A and of B, counting as `other` any that only one of them can show.

    A trace shows a phase only if it has the labels or stacks that mark it. A phase that one trace
    cannot show would otherwise seem to have come from nothing.
    """
    before, after, x, y = _phases(a), _phases(b), a.host_trace, b.host_trace
    if not (x or y):
        return _PhasesOfBoth(before, after)
    if x and y and not ((x.has_labels and y.has_labels) or (x.has_stacks and y.has_stacks)):
        before, after = x.plain_phase_ms, y.plain_phase_ms
    shared = before.keys() & after.keys() - {"other"}

    def folded(run: Run, phases: _Phases) -> _Phases:
        rest = [ms for name, ms in phases.items() if name not in shared]
        kept = {name: ms for name, ms in phases.items() if name in shared}
        return kept | {"other": sum(rest, run.total_ms * 0)}

    return _PhasesOfBoth(folded(a, before), folded(b, after))


def _change(
    a: Run, before: Grid, b: Run, after: Grid, ranks: list[int] | None, *, trim: bool
) -> Change:
    """Judge the change from `before` to `after`. Without `ranks`, no rank is named."""
    (a_ms, a_noise), (b_ms, b_noise) = _estimate(a, before, trim), _estimate(b, after, trim)
    change = b_ms - a_ms
    noise = None if a_noise is None or b_noise is None else math.hypot(a_noise, b_noise)
    verdict: ChangeVerdict
    if noise is None:
        verdict = "noise unknown"
    elif abs(change) <= max(noise, _RESOLUTION_MS):
        verdict = "within noise"
    else:
        verdict = "slower" if change > 0 else "faster"
    rank = None
    if verdict in ("slower", "faster") and ranks:
        by_rank = b.per_step_by_rank(after) - a.per_step_by_rank(before)
        rank = ranks[int((by_rank * change).argmax())]
    return Change(a_ms, b_ms, change, 100 * change / a_ms if a_ms else None, noise, verdict, rank)


def _estimate(run: Run, grid: Grid, trim: bool) -> _Estimate:
    """Estimate the mean time per step, and its noise.

    A median would miss a pause in every tenth step. The noise comes from the means of batches of
    consecutive steps, because neighbouring steps are not independent.
    """
    steps: Series = run.in_each_step(mean(grid, axis=0))[
        run.in_each_step(~np.isnan(grid).all(axis=0))
    ]
    if len(steps) < 2:
        return _Estimate(float(steps.sum()), None)
    if trim and len(steps) >= 5:
        # Count the slowest step as the second slowest. One outlier must neither trip --fail-over
        # nor widen the noise until it hides a real change.
        steps = np.minimum(steps, np.sort(steps)[-2])
    batches = [batch.mean() for batch in np.array_split(steps, min(len(steps), _BATCHES))]
    error = float(np.std(batches, ddof=1)) / math.sqrt(len(batches))
    return _Estimate(float(steps.mean()), _T[len(batches) - 2] * error)


def _side(run: Run) -> Side:
    steps, ranks = len(run.all_steps), len(run.ranks)
    if run.host_trace:
        calls = run.host_trace.calls_per_step
        side = Side("trace", steps, ranks, "host")
        return replace(side, file_calls=calls.get("file_calls"), host_waits=calls.get("host_waits"))

    def per_step(count: str) -> float | None:
        return run.per_step(run.counts[count]) if run.has_count(count) else None

    def peak(sizes: Grid) -> int | None:
        return int(max_over_ranks(sizes).max()) or None

    speed = throughput(run)
    return Side(
        "record",
        steps,
        ranks,
        "device" if run.on_device else "host",
        tokens_per_second=speed.tokens_per_second,
        tflops_per_gpu=speed.tflops_per_gpu,
        tokens_per_step=per_step("tokens") or None,
        peak_allocated_bytes=peak(run.counts["allocated_bytes"]),
        peak_reserved_bytes=peak(run.counts["reserved_bytes"]),
        peak_host_bytes=peak(run.counts["host_bytes"] + run.counts["workers_bytes"]),
        microbatches=per_step("microbatches"),
        wait_ms=run.per_step(run.ordinary_ms - run.own_ms()),
        read_calls=per_step("read_calls"),
        write_calls=per_step("write_calls"),
    )


def _mismatch_warnings(a: Side, b: Side) -> list[str]:
    """Warn of each way in which the two runs' step times are not comparable."""
    warnings = []
    if a.kind != b.kind:
        warnings.append(
            "One side is a trace and the other a step record: the profiler slows a step, and "
            "the two divide it into phases differently."
        )
    if a.ranks != b.ranks:
        warnings.append(f"Ranks differ: A has {a.ranks} and B {b.ranks}.")
    if a.kind == b.kind and a.clock != b.clock:
        warnings.append(f"Clocks differ: A has {a.clock} times and B {b.clock} times.")
    unit, before, after = "tokens", a.tokens_per_step, b.tokens_per_step
    if before is None or after is None:
        unit, before, after = "microbatches", a.microbatches, b.microbatches
    if before is not None and after is not None and abs(before - after) > _SAME_BATCH * before:
        warnings.append(
            f"Batches differ: a step of A has {before:,.0f} {unit} and one of B {after:,.0f}. "
            "Go by tokens a second, not by the step's time."
        )
    return warnings


def _differences(a: Run, b: Run) -> list[Difference] | None:
    before, after = _setup(a), _setup(b)
    if not (kinds := sorted(before.keys() & after.keys(), reverse=True)):
        return None
    pairs = (
        Difference(kind, name, before[kind].get(name), after[kind].get(name))
        for kind in kinds
        for name in sorted(before[kind].keys() | after[kind].keys())
    )
    # Settings that only one run has come last: another Megatron release adds dozens of them.
    return sorted(
        (d for d in pairs if d.a != d.b), key=lambda d: d.kind == "setting" and None in (d.a, d.b)
    )


def _setup(run: Run) -> dict[str, Mapping[str, Setting]]:
    """Return the run's set-up by kind and name, leaving out the kinds that were not recorded."""
    setup: dict[str, Mapping[str, Setting]] = {}
    if not run.shown:  # traces record none
        return setup
    start = run.shown[-1].start
    if start.settings:
        setup["setting"] = start.settings
    if start.versions:
        setup["version"], setup["variable"] = start.versions, start.environment
        setup["machine"] = {"gpu": start.gpu or None, "cores of the first rank": start.cpus}
    return setup

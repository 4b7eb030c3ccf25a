"""The result of `hotpath report`: a recorded run's verdict, findings and figures."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

from megatron.hotpath.analysis import hangs
from megatron.hotpath.analysis.diagnosis import skipped_updates, slow_start
from megatron.hotpath.analysis.diagnosis.diagnose import ASKED_FOR, Budget, Diagnosis, diagnose
from megatron.hotpath.analysis.diagnosis.leaks import Leak
from megatron.hotpath.analysis.failures.failure import Failure
from megatron.hotpath.analysis.figures import memory, parts, usual_lines
from megatron.hotpath.analysis.figures.goodput import Goodput, goodput
from megatron.hotpath.analysis.figures.memory import AttemptMemory, Memory, MemoryByStep
from megatron.hotpath.analysis.figures.parts import PartSummary
from megatron.hotpath.analysis.figures.phases import (
    OutlierStep,
    PhaseSummary,
    mean_phase_ms_by_step,
    outlier_steps,
    summarize_phases,
)
from megatron.hotpath.analysis.figures.slow_places import SlowPlace, slow_places
from megatron.hotpath.analysis.figures.throughput import Throughput, throughput
from megatron.hotpath.analysis.findings import Finding
from megatron.hotpath.analysis.grids import Grid, Series
from megatron.hotpath.analysis.model.predictions import PipelineSummary
from megatron.hotpath.analysis.sources.records import models
from megatron.hotpath.analysis.sources.records.rank_file import ALL_STEPS
from megatron.hotpath.analysis.sources.records.reader import all_parts_of_first_rank
from megatron.hotpath.analysis.sources.run import Run
from megatron.hotpath.base.errors import UsageError
from megatron.hotpath.base.text import name_numbers
from megatron.hotpath.formats.pulse import Heartbeat
from megatron.hotpath.liveness import pulses
from megatron.hotpath.liveness.culprits import JobStatus

type ReportVerdict = Literal[
    "interrupted",  # the job stalled, hung, crashed or was killed
    "findings",
    "slow_place",  # no finding, but several slow steps were spent at one line
    "warnings",  # no finding, but part of the run could not be read or judged
    "inconclusive",  # no finding, but the record just ends, or the step is far from ideal
    "healthy",
]

_HEALTHY_SHARE = 0.7  # the least that the ideal step may be of a healthy run's mean step
# The causes that a line of the user's code can explain.
_CAUSES_WITH_A_PLACE = ("straggler", "data_wait", "file_io", "periodic_stall", "unexplained")
# These are the whole job's, so every model's steps show them.
_CAUSES_OF_THE_JOB = ("between_updates", "checkpoint", "gpu_memory_growth", "host_memory_growth")
_MOST_MODELS = 4  # that one report judges
_MEMORY_OF = {"gpu_memory": "gpu", "host_memory": "host"}  # by the kind of a failure


class WatchedJob(NamedTuple):
    """What the watchdog's files say of the job."""

    status: JobStatus
    directory: Path
    live_culprits: list[int]  # the ranks at fault that can still answer a capture
    failure: Failure | None
    heartbeats: Mapping[int, Heartbeat]


class RecordEnd(NamedTuple):
    """The last step of a record that stops for an unknown reason."""

    step: int
    time: float


@dataclass(frozen=True)
class AttemptSummary:
    """One start of the job. The fields are keys of the JSON."""

    attempt: int
    time: float
    ranks: int
    stages: int
    first_step: int
    steps: int
    shown: bool  # whether its steps are in this report


@dataclass(frozen=True)
class ModelSummary:
    """One of the several models that a job trains. The fields are keys of the JSON."""

    name: str
    directory: Path
    steps: int
    median_step_ms: float
    shown: bool  # whether the report's figures are of its steps


@dataclass(frozen=True)
class RunFigures:
    """The measurements of the steps that ended."""

    loop: str  # as in the record
    ranks: Sequence[int]
    steps: Sequence[int]  # the steps that were judged
    steps_read: Sequence[int]  # of a long run, the sample that stands for `steps`
    warm_up_steps: Sequence[int]
    watched_steps: Sequence[int]  # left out because an audit or a profiler slowed them
    on_device: bool
    median_step_ms: float
    budget: Budget
    pipeline: PipelineSummary | None
    throughput: Throughput
    goodput: Goodput
    start_up: dict[str, PartSummary]  # of the latest attempt
    save: dict[str, PartSummary]  # of the mean save
    memory: list[Memory]
    memory_by_attempt: list[AttemptMemory]
    memory_by_step: MemoryByStep
    leaks: list[Leak]
    phases: dict[str, PhaseSummary]
    counts_per_step: dict[str, float]
    outlier_steps: list[OutlierStep]
    slow_places: list[SlowPlace]
    attempts: list[AttemptSummary]
    unexplained_end: RecordEnd | None
    phase_ms_by_step: dict[str, Series]
    own_ms: Grid  # by rank and step read


@dataclass(frozen=True)
class ReportResult:
    directory: Path
    verdict: ReportVerdict
    findings: list[Finding]  # a hang first, then skipped updates, leaks, and the costliest
    warnings: list[str]
    figures: RunFigures | None  # None if the job was interrupted before its first step ended
    interruption: WatchedJob | None = None
    recurring_place: SlowPlace | None = None  # the costliest that showed in several steps
    models: Sequence[ModelSummary] = ()  # empty if the job trains only one


def analyze_record(
    path: Path,
    window: range | None = None,
    attempt: int | None = None,
    peak_tflops: float | None = None,
    fail_on: Sequence[str] = (),
    model: str | None = None,
) -> ReportResult:
    """Read the step record and the watchdog's files under `path`, and judge the run.

    The other arguments are the flags --steps, --attempt, --peak-tflops, --fail-on and --model.
    """
    watched = _read_watchdog(path)
    try:
        chosen = models.choose(path, window, attempt, model)
    except UsageError:
        if not _is_interrupted(watched) or window or attempt is not None or model:
            raise
        result = ReportResult(path, "interrupted", [], [], None)
    else:
        run = chosen.run
        if attempt not in (None, len(run.attempts)):
            watched = None  # the watchdog's files describe only the newest attempt
        if watched and watched.failure and watched.failure.kind in _MEMORY_OF:
            run = replace(run, short_of={_MEMORY_OF[watched.failure.kind]})
        end = None if watched else _unexplained_end(run)
        result = _judge_steps(
            run, window or ALL_STEPS, end, peak_tflops, all_attempts=attempt is None
        )
        result = replace(result, findings=_with_lines(result.findings, run, watched))
        if chosen.others:
            result = _with_other_models(result, chosen, watched)
    if watched and _is_interrupted(watched):
        result = _with_interruption(result, watched)
    if "host_sync" in fail_on:
        unchecked = "--fail-on host_sync checks nothing here: only `hotpath trace` sees host waits."
        result = replace(result, warnings=[*result.warnings, unchecked])
    return result


def _read_watchdog(path: Path) -> WatchedJob | None:
    with contextlib.suppress(UsageError):  # the record may be readable even if these files are not
        if directory := pulses.find(path):
            job, found = hangs.of_directory(directory)
            status = found.status
            live = [culprit.rank for culprit in status.culprits if culprit.rank in job.alive]
            return WatchedJob(status, job.directory, live, found.failure, job.heartbeats)
    return None


def _with_lines(findings: list[Finding], run: Run, watched: WatchedJob | None) -> list[Finding]:
    if not (watched and watched.directory == run.directory):
        return findings
    return [usual_lines.added_to(finding, watched.heartbeats) for finding in findings]


def _with_other_models(
    result: ReportResult, chosen: models.Models, watched: WatchedJob | None
) -> ReportResult:
    """Add the other models' findings, so that a slow critic does not hide behind its actor."""

    def summary(name: str, run: Run) -> ModelSummary:
        steps = len(run.all_steps) + len(run.warm_up) + len(run.watched)
        return ModelSummary(name, run.directory, steps, run.step_ms, run is chosen.run)

    def of_model(name: str, finding: Finding) -> Finding:
        if finding.cause in _CAUSES_OF_THE_JOB and name == chosen.name:
            return finding
        return replace(finding, evidence=f"In the steps of `{name}`: {finding.evidence}")

    summaries, warnings = [summary(chosen.name, chosen.run)], list(result.warnings)
    findings = [of_model(chosen.name, finding) for finding in result.findings]
    for index, (name, load) in enumerate(chosen.others.items(), 1):
        if index >= _MOST_MODELS:
            warnings.append(f"Not judged: `{name}` and any later model. Use --model {name}.")
            break
        try:
            run = load()
        except UsageError:  # it has none of the chosen steps
            continue
        summaries.append(summary(name, run))
        diagnosis = diagnose(run)
        found = [*skipped_updates.find(run, all_parts_of_first_rank(run), ALL_STEPS)]
        said = {finding.cause for finding in result.findings} & {*_CAUSES_OF_THE_JOB}
        found += [finding for finding in diagnosis.findings if finding.cause not in said]
        findings += [of_model(name, finding) for finding in _with_lines(found, run, watched)]
        warnings += [f"`{name}`: {text}" for text in diagnosis.warnings if text not in warnings]
    verdict = result.verdict
    if findings or (warnings and verdict != "slow_place"):
        verdict = "findings" if findings else "warnings"
    return replace(result, verdict=verdict, findings=findings, warnings=warnings, models=summaries)


def _is_interrupted(job: WatchedJob | None) -> bool:
    return bool(job and (job.failure or job.status.is_stuck or job.status.had_stalled))


def _with_interruption(result: ReportResult, job: WatchedJob) -> ReportResult:
    """Put a hang before the other findings, or a stall or crash before the other warnings."""
    result = replace(result, verdict="interrupted", interruption=job)
    if hang := hangs.as_finding(job.status):
        return replace(result, findings=[hang, *result.findings])
    headline = job.status.short_headline if job.failure else job.status.headline
    return replace(result, warnings=[headline, *result.warnings])


def _unexplained_end(run: Run) -> RecordEnd | None:
    """Return where the record ends, unless the job finished or went on past the chosen steps."""
    last = run.shown[-1]
    goes_on = last.last_step > max([run.all_steps[-1], *run.warm_up, *run.watched])
    if goes_on or last.last_step == last.start.settings.get("train_iters"):
        return None
    return RecordEnd(last.last_step, max(part.last_time for part in last.parts))


def _judge_steps(
    run: Run, window: range, end: RecordEnd | None, peak_tflops: float | None, *, all_attempts: bool
) -> ReportResult:
    start_up, places = parts.of_start_up(run), slow_places(run)
    in_brief, diagnosis = all_parts_of_first_rank(run), diagnose(run)
    # These do not show in the length of a step.
    findings = [
        *skipped_updates.find(run, in_brief, window),
        *diagnosis.findings,
        *slow_start.find(run, start_up, window),
    ]
    warnings = [*_bad_tokens(run), *skipped_updates.warnings(run), *diagnosis.warnings]
    diagnosis = replace(diagnosis, findings=findings, warnings=warnings)
    recurring = [place for place in places if len(place.steps) > 1]
    figures = RunFigures(
        loop=run.starts[0].loop,
        ranks=run.ranks,
        steps=run.all_steps,
        steps_read=run.steps,
        warm_up_steps=run.warm_up,
        watched_steps=run.watched,
        on_device=run.on_device,
        median_step_ms=run.step_ms,
        budget=diagnosis.budget,
        pipeline=diagnosis.pipeline,
        throughput=throughput(run, peak_tflops),
        goodput=goodput(run, in_brief, all_attempts=all_attempts),
        start_up=start_up.summary(),
        save=parts.of_a_save(run).summary(),
        memory=memory.by_rank(run),
        memory_by_attempt=memory.by_attempt(run),
        memory_by_step=memory.by_step(run),
        leaks=diagnosis.leaks,
        phases=summarize_phases(run),
        counts_per_step={
            name: run.per_step(grid) for name, grid in run.counts.items() if run.has_count(name)
        },
        outlier_steps=outlier_steps(run),
        slow_places=places,
        attempts=_attempts(run),
        unexplained_end=end,
        phase_ms_by_step=mean_phase_ms_by_step(run),
        own_ms=run.own_ms(),
    )
    return ReportResult(
        run.directory,
        _verdict(diagnosis, recurring, end),
        [_with_slow_place(finding, recurring) for finding in diagnosis.findings],
        diagnosis.warnings,
        figures,
        recurring_place=recurring[0] if recurring else None,
    )


def _bad_tokens(run: Run) -> Iterator[str]:
    ranks = (part for attempt in run.shown for part in attempt.parts)
    if seen := {part.start.rank: note for part in ranks if (note := part.notes.bad_tokens)}:
        first = min(seen.values(), key=lambda note: note.step)
        yield f"{first.warning} Seen on {name_numbers('rank', seen)}."


def _verdict(
    diagnosis: Diagnosis, recurring: list[SlowPlace], end: RecordEnd | None
) -> ReportVerdict:
    if diagnosis.findings:
        return "findings"
    if recurring:
        return "slow_place"
    if diagnosis.warnings:
        return "warnings"
    budget = diagnosis.budget
    training_ms = budget.mean_step_ms - sum(budget.ms.get(part, 0) for part in ASKED_FOR)
    if end or budget.ms["ideal"] < _HEALTHY_SHARE * (training_ms or 1):
        return "inconclusive"
    return "healthy"


def _with_slow_place(finding: Finding, recurring: list[SlowPlace]) -> Finding:
    """Add to a finding's evidence the line at which the watchdog kept finding its ranks."""
    if finding.cause in _CAUSES_WITH_A_PLACE:
        for place in recurring:
            if not finding.ranks or set(place.ranks) & set(finding.ranks):
                return replace(finding, evidence=f"{finding.evidence} {place.evidence}")
    return finding


def _attempts(run: Run) -> list[AttemptSummary]:
    return [
        AttemptSummary(
            attempt=each.number,
            time=each.start.time,
            ranks=each.start.world_size,
            stages=each.start.stages,
            first_step=each.start.first_step,
            steps=each.steps,
            shown=each in run.shown,
        )
        for each in run.attempts
    ]

"""The document that `hotpath report` shows."""

import dataclasses
import shlex
from collections.abc import Sequence
from pathlib import Path

from megatron.hotpath.analysis import hangs
from megatron.hotpath.analysis.findings import Finding
from megatron.hotpath.analysis.records.diagnose import diagnose
from megatron.hotpath.analysis.records.measures import mean
from megatron.hotpath.analysis.records.slow_places import SlowPlace, slow_places
from megatron.hotpath.analysis.records.summary import (
    PhaseSummary,
    SlowStep,
    overall,
    slow_steps,
    summarise_phases,
)
from megatron.hotpath.analysis.sources.records.run import Run
from megatron.hotpath.base.text import counted, name_numbers
from megatron.hotpath.liveness.culprits import Verdict
from megatron.hotpath.reports import Document, HeatMap, StepChart, Table
from megatron.hotpath.reports.document import Cell

_HICCUPS = 0.05  # of the run's time


def describe(run: Run, page: Path | None = None, window: range | None = None) -> Document:
    findings, warnings = diagnose(run)
    places = slow_places(run)
    findings = [_with_its_place(finding, places) for finding in findings]
    phases, slow = summarise_phases(run), slow_steps(run)
    counts = {name: overall(grid) for name, grid in run.counts.items()}
    summary = (
        f"{counted(len(run.ranks), 'rank')}, {counted(len(run.steps), 'step')} "
        f"({_span(run.steps)}); the median step takes {run.step_ms:,.1f} ms."
    )
    if run.warm_up:
        summary += f" Left out as warm-up: {name_numbers('step', run.warm_up)}."
    return Document(
        title=f"Step report for {run.directory}",
        summary=summary,
        tables=[_phase_table(run, phases, counts)],
        findings=findings,
        healthy=_recurring(places) or _healthy(run, slow, warnings),
        details=[t for t in (_slow_step_table(slow), _place_table(places)) if t.rows],
        warnings=warnings,
        timeline=_timeline(run),
        heat_map=HeatMap(
            "Each rank's own time: the step less its waits for other ranks",
            run.ranks,
            run.steps,
            run.own_ms(),
        ),
        next_command=_next_command(run, findings, page, window),
        data={
            "directory": run.directory,
            "steps": len(run.steps) + len(run.warm_up),
            "ranks": len(run.ranks),
            "first_step": run.steps[0],
            "last_step": run.steps[-1],
            "warm_up_steps": run.warm_up,
            "clock": "device" if run.on_device else "host",
            "median_step_ms": run.step_ms,
            "phases": phases,
            "counts_per_step": counts,
            "slow_steps": slow,
            "slow_places": places,
        },
    )


def led_by(verdict: Verdict, directory: Path, document: Document) -> Document:
    """A hang or a crash comes before anything about the steps that ended."""
    hang = hangs.as_finding(verdict, directory)
    return dataclasses.replace(
        document,
        summary=f"{verdict.headline}\n{document.summary}".strip(),
        findings=[*filter(None, [hang]), *(document.findings or ())],
        healthy="No finding in the steps before that.",
        warnings=[*([] if hang else [verdict.headline]), *document.warnings],
        next_command=f"hotpath status {shlex.quote(str(directory))}",
    )


def _said(place: SlowPlace) -> str:
    return (
        f"In {counted(len(place.steps), 'slow step')}, {name_numbers('rank', place.ranks)} spent "
        f"about {place.extra_ms:,.0f} ms more at {place.line}."
    )


def _recurring(places: list[SlowPlace]) -> str:
    return next((_said(place) for place in places if len(place.steps) > 1), "")


def _with_its_place(finding: Finding, places: list[SlowPlace]) -> Finding:
    own = _recurring([place for place in places if set(place.ranks) & set(finding.ranks)])
    if finding.cause not in ("straggler", "data_wait", "file_io") or not own:
        return finding
    return dataclasses.replace(finding, evidence=f"{finding.evidence} {own}")


def _place_table(places: list[SlowPlace]) -> Table:
    return Table(
        "Where ranks were while their steps ran over",
        ["Steps", "ms more in each", "Ranks", "Phase", "Line"],
        [
            [len(p.steps), p.extra_ms, name_numbers("rank", p.ranks, 3), p.phase, p.line]
            for p in places[:5]
        ],
    )


def _healthy(run: Run, slow: list[SlowStep], warnings: list[str]) -> str:
    if warnings:
        return "No finding in what could be read; see the warnings."
    lost_ms = sum(step.ms - run.step_ms for step in slow)
    if slow and (share := lost_ms / (overall(run.total_ms) * len(run.steps))) >= _HICCUPS:
        return (
            f"This run looks healthy but for {counted(len(slow), 'slow step')}, which cost "
            f"{share:.0%} of its time: see below. No cause recurs."
        )
    return "This run looks healthy: no rank is late, and nothing stalls the step."


def _phase_table(run: Run, phases: dict[str, PhaseSummary], counts: dict[str, float]) -> Table:
    total = sum(phase.ms for phase in phases.values())
    columns = ["Phase", "ms", "%", "Waiting", "Slowest rank", "Its own ms", "Host ms"]
    rows: list[list[Cell]] = []
    for name, p in phases.items():
        slowest = (p.slowest_rank, p.slowest_rank_ms) if p.slowest_rank_ms else (None, None)
        rows.append([name, p.ms, round(100 * p.ms / (total or 1)), p.wait_ms, *slowest, p.host_ms])
    waiting = sum(phase.wait_ms for phase in phases.values())
    rows.append(["step", total, 100, waiting, None, None, sum(p.host_ms for p in phases.values())])
    shown = slice(None if run.on_device else -1)
    return Table(
        f"Mean {'GPU ' if run.on_device else ''}time per step",
        columns[shown],
        [row[shown] for row in rows],
        f"Per rank and step: {counts['read_bytes'] / 1024:,.1f} KiB read, "
        f"{counts['major_faults']:,.1f} major page faults, {counts['gc_pauses']:,.1f} collections, "
        f"{counts['allocator_retries']:,.1f} allocator retries.",
    )


def _slow_step_table(steps: list[SlowStep]) -> Table:
    return Table(
        "Slowest steps, and what grew most in each",
        ["Step", "ms", "Rank", "Phase", "ms over its median"],
        [[step.step, step.ms, step.rank, step.phase, step.extra_ms] for step in steps],
    )


def _timeline(run: Run) -> StepChart:
    series = {name: mean(run.own_ms(name), axis=0) for name in run.phase_ms}
    series["waiting for other ranks"] = mean(run.total_ms, axis=0) - sum(series.values())
    shown = {name: ms for name, ms in series.items() if ms.max() > 0.001}
    return StepChart("Step time, as the mean over ranks", run.steps, shown)


def _next_command(
    run: Run, findings: list[Finding], page: Path | None, window: range | None
) -> str:
    directory = shlex.quote(str(run.directory))
    if findings and page is None:
        steps = f" --steps {_span(window)}" if window else ""
        return f"hotpath report {directory}{steps} --html report.html"
    return f"hotpath compare {directory} NEXT_RUN"


def _span(steps: Sequence[int]) -> str:
    return f"{steps[0]}-{steps[-1]}" if len(steps) > 1 else str(steps[0])

"""Words and arranges the result of `hotpath report`."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from megatron.hotpath.analysis.results.report import RecordEnd, ReportResult, RunFigures
from megatron.hotpath.base.text import counted, name_numbers
from megatron.hotpath.reports import Document, HeatMap, StepChart
from megatron.hotpath.reports.document import flops_unit, format_figure
from megatron.hotpath.reports.views import budget, memory, status
from megatron.hotpath.reports.views import report_tables as tables

_LAST_STEPS = 50  # how many steps before a crash the next command charts


@dataclass(frozen=True)
class Options:
    """The user's flags, which the next command repeats."""

    page: Path | None = None
    window: range | None = None
    attempt: int | None = None
    model: str | None = None


def describe(result: ReportResult, options: Options | None = None) -> Document:
    figures, interruption = result.figures, result.interruption
    failure = interruption.failure if interruption else None
    summary = status.summary(interruption.status, failure) if interruption else []
    if figures:
        summary += [_which_model(result), _overview(figures), _speed(figures)]
        summary.append(_ending(figures.unexplained_end))
    culprits = interruption.status.culprits if interruption else []
    document = Document(
        title=f"Step report for {result.directory}",
        summary="\n".join(filter(None, summary)),
        failure=failure,
        tables=[tables.culprits(culprits)] if culprits else [],
        findings=result.findings,
        healthy=_no_finding(result),
        warnings=result.warnings,
        next_command=_next_command(result, options or Options()),
        data={"verdict": result.verdict, "failure": failure, **_json(result)},
    )
    if figures is None:
        return document
    # Much of the time of a loop on Core is outside its steps, so its clock is no detail.
    clock = [tables.clock_time(figures.goodput, bool(figures.loop))]
    first = [tables.models(result.models), *(clock if figures.loop else [])]
    details = [
        tables.phases(figures),
        *budget.pipeline_tables(figures.pipeline),
        tables.outlier_steps(figures.outlier_steps),
        tables.slow_places(figures.slow_places),
        memory.by_rank(figures.memory),
        memory.by_attempt(figures.memory_by_attempt),
        *([] if figures.loop else clock),
        tables.parts("Start-up, in parts", figures.start_up),
        tables.parts("The mean save, in parts", figures.save),
        tables.attempts(figures.attempts),
    ]
    return replace(
        document,
        tables=[
            *document.tables,
            *(table for table in first if table.rows),
            budget.table(figures.budget),
        ],
        details=[table for table in details if table.rows],
        budget=budget.bar(figures.budget),
        tracks=budget.pipeline_tracks(figures.pipeline),
        timeline=StepChart(
            "Step time, as the mean over ranks", figures.steps, figures.phase_ms_by_step
        ),
        lines=memory.charts(figures),
        heat_map=HeatMap(
            "Each rank's own time: the step less its waits for other ranks",
            figures.ranks,
            figures.steps_read,
            figures.own_ms,
        ),
    )


def _json(result: ReportResult) -> dict[str, Any]:
    if (figures := result.figures) is None:
        unknown = dict.fromkeys(("ideal_step_ms", "tokens_per_second", "mfu", "goodput"))
        return {"steps": 0, "ranks": 0, **unknown}
    return {
        "directory": result.directory,
        "steps": len(figures.steps) + len(figures.warm_up_steps) + len(figures.watched_steps),
        "sampled_steps": len(figures.steps_read) if _is_sampled(figures) else None,
        "ranks": len(figures.ranks),
        "first_step": figures.steps[0],
        "last_step": figures.steps[-1],
        "warm_up_steps": figures.warm_up_steps,
        "watched_steps": figures.watched_steps,
        "clock": "device" if figures.on_device else "host",
        "median_step_ms": figures.median_step_ms,
        "mean_step_ms": figures.budget.mean_step_ms,
        "ideal_step_ms": figures.budget.ms["ideal"],
        "budget": figures.budget.ms,
        "ideal_parts": figures.budget.ideal_parts,
        **vars(figures.throughput),
        "goodput": figures.goodput.share,
        "seconds": figures.goodput,
        "shares": figures.goodput.shares,
        "loop": figures.loop or None,
        "models": result.models,
        "start_up": figures.start_up,
        "save": figures.save,
        "memory": figures.memory,
        "memory_by_attempt": figures.memory_by_attempt,
        "memory_growth": figures.leaks,
        **budget.pipeline_json(figures.pipeline),
        "attempts": figures.attempts,
        "ending": _ending(figures.unexplained_end) or None,
        "phases": figures.phases,
        "counts_per_step": figures.counts_per_step,
        "slow_steps": figures.outlier_steps,
        "slow_places": figures.slow_places,
    }


def _which_model(result: ReportResult) -> str:
    shown = [model.name for model in result.models if model.shown]
    return f"The job trains several models. The figures are those of `{shown[0]}`." if shown else ""


def _overview(figures: RunFigures) -> str:
    text = (
        f"{counted(len(figures.ranks), 'rank')}, {counted(len(figures.steps), 'step')} "
        f"({_span(figures.steps)}); the median step takes {figures.median_step_ms:,.1f} ms."
    )
    left_out = {"warm-up": figures.warm_up_steps, "audited or profiled": figures.watched_steps}
    for why, steps in left_out.items():
        if steps:
            text += f" Left out as {why}: {name_numbers('step', steps)}."
    if _is_sampled(figures):
        text += (
            f" Figures are estimated from {counted(len(figures.steps_read), 'step')}, chosen from "
            "all by their length; --steps A-B reads a part in full."
        )
    return text


def _is_sampled(figures: RunFigures) -> bool:
    return len(figures.steps_read) < len(figures.steps)


def _speed(figures: RunFigures) -> str:
    speed, parts = figures.throughput, []
    if speed.tokens_per_second:
        parts.append(f"{format_figure(speed.tokens_per_second, decimals=0)} tokens a second")
    if tflops := speed.tflops_per_gpu:
        unit = flops_unit(tflops)
        parts.append(f"{format_figure(tflops * unit.per_tflops)} {unit.name} on each rank")
    if speed.mfu:
        mfu = format_figure(100 * speed.mfu)
        parts.append(f"MFU {mfu}% of a dense {speed.peak_tflops:,g} TFLOP/s")
    elif tflops and figures.on_device:
        parts.append("no MFU without --peak-tflops, since this GPU is not known")
    if figures.goodput.share is not None:
        parts.append(f"goodput {format_figure(100 * figures.goodput.share)}%")
    text = "; ".join(parts)
    return text and f"{text[0].upper()}{text[1:]}."


def _ending(end: RecordEnd | None) -> str:
    if end is None:
        return ""
    return (
        f"The record ends after step {end.step}, at {tables.utc_time(end.time)}, and cannot tell "
        "why: the job may have finished, hung or been killed, or may still be running."
    )


def _no_finding(result: ReportResult) -> str:
    """Word the verdict of a report that has no finding."""
    match result.verdict:
        case "interrupted":
            return "No finding in the steps before that."
        case "slow_place" if result.recurring_place:
            return result.recurring_place.evidence
        case "warnings":
            return "No finding in what could be read; see the warnings."
        case "inconclusive" if result.figures:
            return f"No finding in the steps that ended. The {_ideal_share(result.figures)}."
        case "healthy" if result.figures:
            return f"This run looks healthy: the {_ideal_share(result.figures)}."
    return ""


def _ideal_share(figures: RunFigures) -> str:
    percent = figures.budget.percent
    text = f"ideal step is {percent['ideal']}% of the mean step"
    if percent.get("evaluation") and not figures.loop:
        text += f", and evaluation is {percent['evaluation']}%"
    elif between := sum(percent.get(part, 0) for part in tables.part_names(True)):
        text += f", and the time between updates is {between}%"
    return text


def _next_command(result: ReportResult, options: Options) -> str:
    """Return a command that shows something new.

    That is never `hotpath status`: the report has already given the job's state and culprits.
    """
    interruption, window = result.interruption, options.window
    if interruption and interruption.status.is_stuck:
        command = f"hotpath capture {shlex.quote(str(interruption.directory))} stacks"
        if interruption.live_culprits:
            command += f" --ranks {interruption.live_culprits[0]}"
        return command
    if result.figures is None:  # the job died before its first step, so check the machine
        if interruption and interruption.failure and interruption.failure.memory:
            return ""  # the failure's advice says what to do
        return "hotpath doctor"
    directory = shlex.quote(str(result.directory))
    if options.page or not (result.findings or interruption):
        return f"hotpath compare {directory} NEXT_RUN"
    command = f"hotpath report {directory}"
    if window:
        command += f" --steps {_span(window)}"
    elif interruption and len(result.figures.steps) > _LAST_STEPS:
        command += f" --steps {_span(result.figures.steps[-_LAST_STEPS:])}"
    if options.attempt:
        command += f" --attempt {options.attempt}"
    if options.model:
        command += f" --model {options.model}"
    return f"{command} --html report.html"


def _span(steps: Sequence[int]) -> str:
    return f"{steps[0]}-{steps[-1]}" if len(steps) > 1 else str(steps[0])

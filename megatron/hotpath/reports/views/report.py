"""The document that `hotpath report` shows."""

import dataclasses
import shlex
from collections.abc import Sequence
from pathlib import Path

from megatron.hotpath.analysis import hangs
from megatron.hotpath.analysis.diagnosis.diagnose import Diagnosis, diagnose
from megatron.hotpath.analysis.findings import Finding
from megatron.hotpath.analysis.records import figures
from megatron.hotpath.analysis.records.goodput import goodput
from megatron.hotpath.analysis.records.slow_places import SlowPlace, slow_places
from megatron.hotpath.analysis.records.summary import overall, slow_steps, summarise_phases
from megatron.hotpath.analysis.sources.run import Run
from megatron.hotpath.base.text import counted, name_numbers
from megatron.hotpath.liveness.culprits import Verdict
from megatron.hotpath.reports import Document, HeatMap, Shares
from megatron.hotpath.reports.views import report_tables as tables

_WITH_A_PLACE = ("straggler", "data_wait", "file_io", "periodic_stall", "unexplained")
_HEALTHY_SHARE = 0.7  # below this, a run with no finding is not called healthy either


@dataclasses.dataclass(frozen=True)
class Options:
    """As the user gave them."""

    page: Path | None = None
    window: range | None = None
    attempt: int | None = None
    peak_tflops: float | None = None


def describe(run: Run, options: Options | None = None, verdict: Verdict | None = None) -> Document:
    """`verdict` is the watchdog's, if it has left any file."""
    options = options or Options()
    diagnosis, places = diagnose(run), slow_places(run)
    findings = [_with_its_place(finding, places) for finding in diagnosis.findings]
    phases, slow = summarise_phases(run), slow_steps(run)
    counts = {name: overall(grid) for name, grid in run.counts.items() if run.has_count(name)}
    speed, memory = figures.throughput(run, options.peak_tflops), figures.memory(run)
    clock = goodput(run, alone=options.attempt is not None)
    ending, pipelines = _ending(run, verdict), diagnosis.pipelines
    details = [
        tables.phases(run, phases, counts),
        *tables.stages(pipelines, diagnosis),
        tables.slow_steps(slow),
        tables.slow_places(places),
        tables.memory(memory),
        tables.clock_time(clock),
        tables.attempts(run),
    ]
    return Document(
        title=f"Step report for {run.directory}",
        summary="\n".join(filter(None, [_overview(run), _speed(run, speed, clock.share), ending])),
        tables=[tables.budget(diagnosis)],
        findings=findings,
        healthy=_recurring(places) or _healthy(diagnosis, ending),
        details=[table for table in details if table.rows],
        warnings=diagnosis.warnings,
        budget=Shares("The budget of the mean step", diagnosis.budget),
        tracks=tables.pipeline(pipelines) if pipelines else None,
        timeline=tables.timeline(run),
        heat_map=HeatMap(
            "Each rank's own time: the step less its waits for other ranks",
            run.ranks,
            run.steps,
            run.own_ms(),
        ),
        next_command=_next_command(run, findings, options),
        data={
            "directory": run.directory,
            "steps": len(run.steps) + len(run.warm_up) + len(run.watched),
            "ranks": len(run.ranks),
            "first_step": run.steps[0],
            "last_step": run.steps[-1],
            "warm_up_steps": run.warm_up,
            "watched_steps": run.watched,
            "clock": "device" if run.on_device else "host",
            "median_step_ms": run.step_ms,
            "mean_step_ms": sum(diagnosis.budget.values()),
            "ideal_step_ms": diagnosis.budget["ideal"],
            "budget": diagnosis.budget,
            "ideal_parts": diagnosis.ideal_parts,
            **vars(speed),
            "goodput": clock.share,
            "seconds": clock,
            "memory": memory,
            "stages": pipelines.stages if pipelines else [],
            "predictions": diagnosis.predictions,
            "attempts": [
                {
                    "attempt": each.number,
                    "time": each.start.time,
                    "ranks": each.start.world_size,
                    "first_step": each.start.first_step,
                    "steps": each.steps,
                    "shown": each in run.shown,
                }
                for each in run.attempts
            ],
            "ending": ending or None,
            "phases": phases,
            "counts_per_step": counts,
            "slow_steps": slow,
            "slow_places": places,
        },
    )


def of_no_step(directory: Path) -> Document:
    unknown = dict.fromkeys(("ideal_step_ms", "tokens_per_second", "mfu", "goodput"))
    return Document(f"Step report for {directory}", data={"steps": 0, "ranks": 0, **unknown})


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


def _overview(run: Run) -> str:
    text = (
        f"{counted(len(run.ranks), 'rank')}, {counted(len(run.steps), 'step')} "
        f"({_span(run.steps)}); the median step takes {run.step_ms:,.1f} ms."
    )
    for why, steps in {"warm-up": run.warm_up, "audited or profiled": run.watched}.items():
        text += f" Left out as {why}: {name_numbers('step', steps)}." if steps else ""
    return text


def _speed(run: Run, speed: figures.Throughput, goodput: float | None) -> str:
    said = []
    if speed.tokens_per_second:
        said.append(f"{speed.tokens_per_second:,.0f} tokens a second")
    if tflops := speed.tflops_per_gpu:
        said.append(f"{tflops:,.{1 if tflops > 1 else 4}f} TFLOP/s on each rank")
    if speed.mfu:
        said.append(f"MFU {speed.mfu:.1%} of a dense {speed.peak_tflops:,g} TFLOP/s")
    elif tflops and run.on_device:
        said.append("no MFU without --peak-tflops, since this GPU is not known")
    if goodput is not None:
        said.append(f"goodput {goodput:.1%}")
    text = "; ".join(said)
    return text and f"{text[0].upper()}{text[1:]}."


def _ending(run: Run, verdict: Verdict | None) -> str:
    """Empty where the watchdog can tell, or where the job is known to have gone on or finished."""
    last = run.shown[-1]
    goes_on = last.last_step > max([run.steps[-1], *run.warm_up, *run.watched])
    if verdict or goes_on or last.last_step == last.start.settings.get("train_iters"):
        return ""
    return (
        f"The record ends after step {last.last_step}, at "
        f"{tables.moment(max(part.last_time for part in last.parts))}, and cannot tell why: the "
        "job may have finished, hung or been killed, or may still be running."
    )


def _said(place: SlowPlace) -> str:
    return (
        f"In {counted(len(place.steps), 'slow step')}, {name_numbers('rank', place.ranks)} spent "
        f"about {place.extra_ms:,.0f} ms more at {place.line}."
    )


def _recurring(places: list[SlowPlace]) -> str:
    return next((_said(place) for place in places if len(place.steps) > 1), "")


def _with_its_place(finding: Finding, places: list[SlowPlace]) -> Finding:
    own = _recurring([p for p in places if not finding.ranks or set(p.ranks) & set(finding.ranks)])
    if finding.cause not in _WITH_A_PLACE or not own:
        return finding
    return dataclasses.replace(finding, evidence=f"{finding.evidence} {own}")


def _healthy(diagnosis: Diagnosis, ending: str) -> str:
    if diagnosis.warnings:
        return "No finding in what could be read; see the warnings."
    budget = diagnosis.budget
    share = min(1, budget["ideal"] / (sum(budget.values()) - budget.get("evaluation", 0) or 1))
    if ending or share < _HEALTHY_SHARE:
        return f"No finding in the steps that ended. The ideal step is {share:.0%} of the mean."
    return f"This run looks healthy: the ideal step is {share:.0%} of the mean."


def _next_command(run: Run, findings: list[Finding], options: Options) -> str:
    directory = shlex.quote(str(run.directory))
    if findings and options.page is None:
        flags = f" --steps {_span(options.window)}" if options.window else ""
        flags += f" --attempt {options.attempt}" if options.attempt else ""
        return f"hotpath report {directory}{flags} --html report.html"
    return f"hotpath compare {directory} NEXT_RUN"


def _span(steps: Sequence[int]) -> str:
    return f"{steps[0]}-{steps[-1]}" if len(steps) > 1 else str(steps[0])

"""The tables and charts of `hotpath report`."""

import datetime
from collections.abc import Sequence

from megatron.hotpath.analysis.diagnosis.diagnose import Diagnosis
from megatron.hotpath.analysis.model.changes import Pipelines
from megatron.hotpath.analysis.records.figures import Memory
from megatron.hotpath.analysis.records.goodput import Goodput
from megatron.hotpath.analysis.records.slow_places import SlowPlace
from megatron.hotpath.analysis.records.summary import PhaseSummary, SlowStep
from megatron.hotpath.analysis.sources.run import Run
from megatron.hotpath.analysis.steps import mean
from megatron.hotpath.base.text import name_numbers
from megatron.hotpath.reports import StepChart, Table, Tracks
from megatron.hotpath.reports.document import Cell

_MOST_ROWS = 8
_GIB = 2**30
_IDEAL_PARTS = {"pipeline_bubble": "pipeline bubble", "exposed_comm": "transfers"}


def moment(unix_time: float) -> str:
    return f"{datetime.datetime.fromtimestamp(unix_time, datetime.UTC):%Y-%m-%d %H:%M:%S} UTC"


def budget(diagnosis: Diagnosis) -> Table:
    whole = sum(diagnosis.budget.values())

    def row(name: str, ms: float) -> list[Cell]:
        return [name, ms, round(100 * ms / (whole or 1))]

    (_, ideal), *causes = diagnosis.budget.items()
    parts = {name: diagnosis.ideal_parts[key] for key, name in _IDEAL_PARTS.items()}
    return Table(
        "Where the mean step goes",
        ["", "ms", "%"],
        [
            row("ideal step", ideal),
            *(row(f"  of which {name}", ms) for name, ms in parts.items() if ms > 0.005 * whole),
            *(row(name, ms) for name, ms in causes if ms > 0.0005 * whole or name == "unexplained"),
            row("step", whole),
        ],
    )


def phases(run: Run, phases: dict[str, PhaseSummary], counts: dict[str, float]) -> Table:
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


def stages(pipelines: Pipelines | None, diagnosis: Diagnosis) -> list[Table]:
    if pipelines is None:
        return []
    return [
        Table(
            "Pipeline stages, in the latest steps",
            ["Stage", "Layers", "Busy ms", "Idle ms"],
            [[s.stage, s.layers, s.busy_ms, s.idle_ms] for s in pipelines.stages],
        ),
        Table(
            "What the replay predicts",
            ["With", "ms less for the same tokens"],
            [[each.how, each.gain_ms] for each in diagnosis.predictions],
        ),
    ]


def pipeline(pipelines: Pipelines) -> Tracks:
    step, passes = pipelines.typical()
    schedule = pipelines.schedule
    rows: dict[str, list[tuple[float, float, str, str]]] = {
        f"stage {stage}": [] for stage in range(schedule.stages)
    }
    for (backward, place, stage), begin, end in passes:
        chunk, microbatch = divmod(place, schedule.microbatches)
        kind = "backward" if backward else "forward"
        label = f"{kind} of microbatch {microbatch}" + f", chunk {chunk}" * (schedule.chunks > 1)
        rows[f"stage {stage}"].append((begin, end, kind, label))
    return Tracks(f"The pipeline in step {step}, replayed", rows, "The gaps are the bubble.")


def memory(ranks: Sequence[Memory]) -> Table:
    fullest = sorted(ranks, key=lambda each: each.headroom)[:_MOST_ROWS]
    return Table(
        "Peak GPU memory in GiB" + ", on the fullest ranks" * (len(ranks) > _MOST_ROWS),
        ["Rank", "Allocated", "Reserved", "Headroom", "Of"],
        [
            [m.rank, *(size / _GIB for size in (m.allocated, m.reserved, m.headroom, m.total))]
            for m in fullest
        ],
    )


def clock_time(goodput: Goodput) -> Table:
    seconds = vars(goodput)
    whole = sum(seconds.values())
    return Table(
        "Time on the clock, from the first launch to the last step",
        ["", "Seconds", "%"],
        [
            [
                name.replace("start_up", "start-up").replace("_", " "),
                float(s),
                round(100 * s / whole),
            ]
            for name, s in seconds.items()
            if s > 0
        ],
    )


def attempts(run: Run) -> Table:
    return Table(
        "Attempts",
        ["Attempt", "Began", "Ranks", "Stages", "First step", "Steps", "In this report"],
        [
            [
                each.number,
                moment(each.start.time),
                each.start.world_size,
                each.start.stages,
                each.start.first_step,
                each.steps,
                "yes" if each in run.shown else "no",
            ]
            for each in run.attempts[-_MOST_ROWS:]
            if run.attempts[1:]
        ],
    )


def slow_steps(steps: list[SlowStep]) -> Table:
    return Table(
        "Slowest steps, and what grew most in each",
        ["Step", "ms", "Rank", "Phase", "ms over its median"],
        [[step.step, step.ms, step.rank, step.phase, step.extra_ms] for step in steps],
    )


def slow_places(places: list[SlowPlace]) -> Table:
    return Table(
        "Where ranks were while their steps ran over",
        ["Steps", "ms more in each", "Ranks", "Phase", "Line"],
        [
            [len(p.steps), p.extra_ms, name_numbers("rank", p.ranks, 3), p.phase, p.line]
            for p in places[:5]
        ],
    )


def timeline(run: Run) -> StepChart:
    series = {name: mean(run.own_ms(name), axis=0) for name in run.phase_ms}
    series["waiting for other ranks"] = mean(run.total_ms, axis=0) - sum(series.values())
    shown = {name: ms for name, ms in series.items() if ms.max() > 0.001}
    return StepChart("Step time, as the mean over ranks", run.steps, shown)

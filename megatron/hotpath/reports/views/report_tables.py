"""The tables that only `hotpath report` shows."""

import datetime
from collections.abc import Mapping, Sequence

from megatron.hotpath.analysis.figures.goodput import Goodput
from megatron.hotpath.analysis.figures.parts import PartSummary
from megatron.hotpath.analysis.figures.phases import OutlierStep
from megatron.hotpath.analysis.figures.slow_places import SlowPlace
from megatron.hotpath.analysis.results.report import AttemptSummary, ModelSummary, RunFigures
from megatron.hotpath.base.text import name_numbers
from megatron.hotpath.liveness.culprits import Culprit
from megatron.hotpath.reports import Table
from megatron.hotpath.reports.document import Cell
from megatron.hotpath.reports.views import stacks

_MAX_ROWS = 8
_MAX_CULPRITS = 4


def utc_time(unix_time: float) -> str:
    return f"{datetime.datetime.fromtimestamp(unix_time, datetime.UTC):%Y-%m-%d %H:%M:%S} UTC"


def culprits(ranks: Sequence[Culprit]) -> Table:
    """List the ranks that stalled, hung or crashed the job, each with the end of its stack."""
    rows: list[list[Cell]] = [
        [
            each.rank,
            each.host,
            each.step,
            each.phase,
            "\n".join(filter(None, [each.collective, stacks.shown(each.stack, 4)])),
        ]
        for each in ranks[:_MAX_CULPRITS]
    ]
    note = f"{len(ranks) - len(rows):,} more are not shown." if len(ranks) > len(rows) else ""
    return Table("Ranks at fault", ["Rank", "Node", "Step", "Phase", "Where"], rows, note)


def phases(figures: RunFigures) -> Table:
    phases, counts = figures.phases, figures.counts_per_step
    total = sum(phase.ms for phase in phases.values())
    columns = ["Phase", "ms", "%", "Waiting", "Slowest rank", "Its own ms", "Host ms"]
    rows: list[list[Cell]] = []
    for name, p in phases.items():
        slowest = (p.slowest_rank, p.slowest_rank_ms) if p.slowest_rank_ms else (None, None)
        rows.append([name, p.ms, round(100 * p.ms / (total or 1)), p.wait_ms, *slowest, p.host_ms])
    waiting = sum(phase.wait_ms for phase in phases.values())
    rows.append(["step", total, 100, waiting, None, None, sum(p.host_ms for p in phases.values())])
    counters = [
        f"{counts[name] / unit:,.1f} {words}"
        for name, unit, words in (
            ("read_bytes", 1024, "KiB read"),
            ("major_faults", 1, "major page faults"),
            ("gc_pauses", 1, "garbage collections"),
            ("allocator_retries", 1, "allocator retries"),
        )
        if name in counts
    ]
    note = f"Per rank and step: {', '.join(counters)}." if counters else ""
    if figures.on_device:
        return Table("Mean GPU time per step", columns, rows, note)
    # Without a GPU, the host's column would repeat the `ms` column.
    return Table("Mean time per step", columns[:-1], [row[:-1] for row in rows], note)


def part_names(in_a_loop_on_core: bool) -> dict[str, str]:
    """Return the words for the work that is no part of a step, by its key."""
    return {
        "evaluation": "forward-only passes" if in_a_loop_on_core else "evaluation",
        "outside": "rollouts and other work outside the steps",
        "offload": "offloading",
        "other_models": "training the other models",
    }


def clock_time(goodput: Goodput, in_a_loop_on_core: bool) -> Table:
    seconds, shares = vars(goodput), goodput.shares
    names = {key: key.replace("_", " ") for key in seconds} | {"start_up": "start-up"}
    names |= part_names(in_a_loop_on_core)
    until = "" if in_a_loop_on_core else " to the last step"
    return Table(
        f"Time on the clock, from the first launch{until}",
        ["", "Seconds", "%"],
        [[names[key], float(s), round(100 * shares[key])] for key, s in seconds.items() if s > 0],
    )


def models(summaries: Sequence[ModelSummary]) -> Table:
    return Table(
        "Models",
        ["Name", "Steps", "Median step, ms", "Record"],
        [[each.name, each.steps, each.median_step_ms, str(each.directory)] for each in summaries],
        "--model NAME gives another model's figures.",
    )


def parts(title: str, summaries: Mapping[str, PartSummary]) -> Table:
    return Table(
        title,
        ["Part", "Seconds", "Waiting", "Slowest rank", "Its own seconds"],
        [
            [
                name.replace("_", " "),
                p.seconds,
                p.wait_seconds,
                p.slowest_rank,
                p.slowest_rank_seconds,
            ]
            for name, p in summaries.items()
        ],
    )


def attempts(summaries: Sequence[AttemptSummary]) -> Table:
    """List the latest attempts. The table has no rows if the job was started only once."""
    return Table(
        "Attempts",
        ["Attempt", "Began", "Ranks", "Stages", "First step", "Steps", "In this report"],
        [
            [
                each.attempt,
                utc_time(each.time),
                each.ranks,
                each.stages,
                each.first_step,
                each.steps,
                "yes" if each.shown else "no",
            ]
            for each in summaries[-_MAX_ROWS:]
            if len(summaries) > 1
        ],
    )


def outlier_steps(steps: Sequence[OutlierStep]) -> Table:
    return Table(
        "Slowest steps, and what grew most in each",
        ["Step", "ms", "Rank", "Phase", "ms over its median"],
        [[step.step, step.ms, step.rank, step.phase, step.extra_ms] for step in steps],
    )


def slow_places(places: Sequence[SlowPlace]) -> Table:
    return Table(
        "Where ranks were during their slow steps",
        ["Steps", "ms more in each", "Ranks", "Phase", "Line"],
        [
            [len(p.steps), p.extra_ms, name_numbers("rank", p.ranks, 3), p.phase, p.line]
            for p in places[:5]
        ],
    )

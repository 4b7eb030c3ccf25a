"""What a command has to say, apart from how it is shown.

Every string is plain text. The only markup is `code` in backticks, which the page sets as code.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from megatron.hotpath.analysis.failures.failure import Failure
from megatron.hotpath.analysis.findings import Finding
from megatron.hotpath.base.text import name_numbers, printable
from megatron.hotpath.formats import frames

if TYPE_CHECKING:  # `hotpath doctor` must print where numpy is broken
    from megatron.hotpath.analysis.grids import Grid

Cell = str | int | float | None


@dataclass(frozen=True)
class Table:
    """A table. Columns of numbers are aligned right, None is a dash, and text may hold newlines."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    note: str = ""

    def is_numeric(self, column: int) -> bool:
        return not any(isinstance(row[column], str) for row in self.rows)


@dataclass(frozen=True)
class StepChart:
    """One stacked bar per step. Only the page shows it."""

    title: str
    steps: Sequence[int]
    series: "Mapping[str, Sequence[float] | Grid]"  # name -> milliseconds in each step


@dataclass(frozen=True)
class LineChart:
    """One line for each series of sizes over the steps. Only the page shows it."""

    title: str
    steps: Sequence[int]
    bytes: "Mapping[str, Sequence[float] | Grid]"
    limit: int | None = None  # the top of the axis, if the sizes have one


@dataclass(frozen=True)
class HeatMap:
    """One cell per rank and step. Only the page shows it."""

    title: str
    ranks: Sequence[int]
    steps: Sequence[int]
    ms: "Grid"


@dataclass(frozen=True)
class Shares:
    """One bar, split into parts that add up. Only the page shows it."""

    title: str
    ms: Mapping[str, float]
    percent: Mapping[str, int]  # for the legend


class TrackSpan(NamedTuple):
    begin_ms: float
    end_ms: float
    kind: str  # spans of one kind share a colour
    label: str


@dataclass(frozen=True)
class Tracks:
    """Rows of time spans on one axis. Only the page shows them."""

    title: str
    rows: Mapping[str, Sequence[TrackSpan]]
    note: str = ""


@dataclass(frozen=True)
class Document:
    title: str
    summary: str = ""
    failure: Failure | None = None  # shown first. The JSON has it only if `data` does
    tables: Sequence[Table] = ()  # shown before the findings
    findings: Sequence[Finding] | None = None  # None: this command does not look for any
    healthy: str = "Nothing stands out."  # said when the findings are empty
    details: Sequence[Table] = ()  # shown after the findings
    warnings: Sequence[str] = ()
    to_paste: Sequence[str] = ()  # lines that the terminal must not wrap
    budget: Shares | None = None
    tracks: Tracks | None = None
    timeline: StepChart | None = None
    lines: Sequence[LineChart] = ()
    heat_map: HeatMap | None = None
    next_command: str = ""  # quote users' paths with shlex.quote
    # The JSON's keys, other than "format", "findings", "warnings" and "next". Values may be
    # dataclasses or numpy values, and NaN becomes null.
    data: Mapping[str, Any] = field(default_factory=dict)


def format_cell(cell: Cell) -> str:
    if cell is None or cell != cell:
        return "-"
    if isinstance(cell, str):
        return printable(cell)
    if isinstance(cell, float):
        return f"{cell:,.3f}" if 0 < abs(cell) < 0.1 else f"{cell:,.2f}"
    return str(cell)


def format_figure(value: float, decimals: int = 1) -> str:
    """Format a figure with `decimals` places, or with two significant digits if it is below 1."""
    if 0 < abs(value) < 1:
        decimals = 1 - math.floor(math.log10(abs(value)))
    return f"{value:,.{decimals}f}"


class FlopsUnit(NamedTuple):
    name: str
    per_tflops: float


def flops_unit(tflops: float) -> FlopsUnit:
    """Return the largest unit in which this speed is at least 1, down to MFLOP/s."""
    for unit in FlopsUnit("TFLOP/s", 1), FlopsUnit("GFLOP/s", 1e3):
        if tflops * unit.per_tflops >= 1:
            return unit
    return FlopsUnit("MFLOP/s", 1e6)


def failure_headline(failure: Failure) -> str:
    """Return a failure's first line, such as `Failure: error on rank 1, in step 5, in forward`."""
    facts = {
        "on rank": failure.rank,
        "in step": failure.step,
        "in": failure.phase,
        "at": failure.where and frames.short(failure.where),
    }
    place = ", ".join(f"{words} {fact}" for words, fact in facts.items() if fact is not None)
    return f"Failure: {failure.kind} {place}".strip()


def failure_history(failure: Failure) -> Table | None:
    """Return the numbers of the steps before a NaN, if they are known."""
    if not (failure.nan and failure.nan.history):
        return None
    rows = [[row.step, row.loss, row.grad_norm, row.loss_scale] for row in failure.nan.history]
    return Table(
        "The last steps that were logged", ["Step", "Loss", "Gradient norm", "Loss scale"], rows
    )


def advice_before_command(failure: Failure) -> str:
    return failure.advice.removesuffix(failure.command or "").strip()


def headline(finding: Finding) -> str:
    """Return a finding's first line, such as `gc on rank 1: 12.00 ms per step`."""
    where = f" on {name_numbers('rank', finding.ranks)}" if len(finding.ranks) else ""
    if finding.ms_per_step is None:
        return f"{finding.cause}{where}"
    return f"{finding.cause}{where}: {format_cell(float(finding.ms_per_step))} ms per step"

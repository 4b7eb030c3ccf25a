"""The tables and charts of memory, in `hotpath report` and `hotpath capture DIR memory`."""

from collections.abc import Mapping, Sequence

from megatron.hotpath.analysis.figures.memory import AttemptMemory, Memory
from megatron.hotpath.analysis.results.report import RunFigures
from megatron.hotpath.base.text import binary_size
from megatron.hotpath.formats import frames
from megatron.hotpath.formats.request import Answer
from megatron.hotpath.reports import LineChart, Table
from megatron.hotpath.reports.document import Cell, format_cell

_MAX_ROWS = 8
_MAX_ATTEMPTS = 4
_LEAST_BYTES = 1 << 14  # a line that holds less would show as 0
_GIB, _MIB = 2**30, 2**20


def by_rank(ranks: Sequence[Memory]) -> Table:
    fullest = sorted(ranks, key=lambda each: each.headroom)[:_MAX_ROWS]
    title = "Peak GPU memory in GiB"
    if len(ranks) > _MAX_ROWS:
        title += ", on the fullest ranks"
    return Table(
        title,
        ["Rank", "Allocated", "Reserved", "Headroom", "Total"],
        [
            [m.rank, *(size / _GIB for size in (m.allocated, m.reserved, m.headroom, m.total))]
            for m in fullest
        ],
    )


def by_attempt(attempts: Sequence[AttemptMemory]) -> Table:
    """List the latest attempts' peaks, period by period where the files tell them apart."""
    shown, rows, notes = attempts[-_MAX_ATTEMPTS:], list[list[Cell]](), []
    for each in shown:
        for period, peak in each.periods.items():
            gpu = [_gib(size, peak.exact) for size in (peak.allocated, peak.reserved)]
            rows.append([each.attempt, period, peak.rank, *gpu, peak.host and peak.host / _GIB])
        if not each.periods and len(attempts) > 1:
            rows.append(
                [each.attempt, "all", None, _gib(each.allocated), _gib(each.reserved), None]
            )
        if each.above_previous:
            where = f", and its peak is in {each.peak_in}" if each.peak_in else ""
            notes.append(
                f"Attempt {each.attempt} peaks {each.above_previous:.0%} higher than the one "
                f"before{where}."
            )
    if any(not peak.exact for each in shown for peak in each.periods.values()):
        notes.append("<= marks an upper bound, where an earlier and higher peak hides the figure.")
    columns = ["Attempt", "Period", "Rank", "GPU allocated", "GPU reserved", "Host"]
    kept = [i for i in range(len(columns)) if any(row[i] is not None for row in rows)]
    return Table(
        "Peak memory in GiB, on the fullest rank",
        [columns[i] for i in kept],
        [[row[i] for i in kept] for row in rows],
        " ".join(notes),
    )


def _gib(size: int | None, exact: bool = True) -> Cell:
    return size and f"{'' if exact else '<= '}{format_cell(size / _GIB)}"


def charts(figures: RunFigures) -> list[LineChart]:
    course, totals = figures.memory_by_step, [each.total for each in figures.memory]
    gpu = LineChart(
        "GPU memory, on the fullest rank", figures.steps, course.gpu, min(totals, default=None)
    )
    host = LineChart("Host memory, on the fullest rank", figures.steps, course.host)
    return [chart for chart in (gpu, host) if chart.bytes]


def holders(answers: Mapping[int, Answer]) -> list[Table]:
    """Return tables of the lines that hold most, on the rank with the highest peak."""
    uses = {rank: answer.memory for rank, answer in answers.items() if answer.memory}
    if not uses:
        return []
    rank = max(uses, key=lambda rank: uses[rank].peak_bytes)
    use = uses[rank]

    def table(title: str, sizes: Mapping[str, int], older: int, note: str) -> Table:
        most = sorted(sizes, key=lambda line: -sizes[line])[:_MAX_ROWS]
        rows: list[list[Cell]] = [
            [sizes[line] / _MIB, frames.short(line) or "(no Python line, as in a backward pass)"]
            for line in most
            if sizes[line] >= _LEAST_BYTES
        ]
        rows.append([older / _MIB, "(allocated before the capture)"])
        return Table(title, ["MiB", "Allocated at"], rows, note)

    return [
        table(
            f"Rank {rank} at its peak: {binary_size(use.peak_bytes)}",
            {each.line: each.peak_bytes for each in use.holders},
            use.older_peak_bytes,
            "This is the fullest rank; --json has the others." if len(uses) > 1 else "",
        ),
        table(
            f"Rank {rank} after the last captured step: {binary_size(use.held_bytes)}",
            {each.line: each.held_bytes for each in use.holders},
            use.older_held_bytes,
            "A leak shows here. Each rank's snapshot is a .pickle in the capture's folder, which "
            "pytorch.org/memory_viz draws.",
        ),
    ]

"""Lays out the page's charts. Their size is bounded, however large the run is."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from megatron.hotpath.base.text import binary_size, name_numbers
from megatron.hotpath.reports.document import (
    HeatMap,
    LineChart,
    Shares,
    StepChart,
    Tracks,
    TrackSpan,
    format_cell,
)

MAX_COLUMNS = 160
MAX_ROWS = 64
MAX_SPANS = 8192
SHADES = 9
COLOURS = 12


@dataclass(frozen=True)
class Bar:
    label: str
    parts: list[tuple[int, float]]  # colour, and height in percent


@dataclass(frozen=True)
class Bars:
    title: str
    legend: list[tuple[int, str]]
    bars: list[Bar]
    top_ms: float
    steps: tuple[int, int]
    note: str


@dataclass(frozen=True)
class Line:
    label: str
    colour: int
    points: str  # x,y pairs in percent, from the top left


@dataclass(frozen=True)
class Lines:
    title: str
    lines: list[Line]
    top: str
    steps: tuple[int, int]


@dataclass(frozen=True)
class Cells:
    title: str
    rows: list[tuple[str, list[tuple[int | None, str]]]]  # label; each cell's shade and figure
    columns: list[str]
    scale_ms: tuple[float, float]
    steps: tuple[int, int]
    note: str


@dataclass(frozen=True)
class Span:
    left: float  # in percent
    width: float
    colour: int
    label: str


@dataclass(frozen=True)
class Spans:
    title: str
    rows: list[tuple[str, list[Span]]]
    legend: list[tuple[int, str]]
    end_ms: float
    note: str


def split_bar(shares: Shares) -> Spans | None:
    """Lay out one bar with a span for each part that is above zero."""
    parts = {name: ms for name, ms in shares.ms.items() if ms > 0}
    ends = np.cumsum(list(parts.values())).tolist()
    row = [
        TrackSpan(end - ms, end, f"{name} {shares.percent[name]}%", name)
        for (name, ms), end in zip(parts.items(), ends, strict=True)
    ]
    return spans(Tracks(shares.title, {"step": row}))


def spans(tracks: Tracks) -> Spans | None:
    """Lay out the tracks, or return None if they take no time."""
    most = MAX_SPANS // max(1, len(tracks.rows))
    rows = {name: row[:most] for name, row in tracks.rows.items()}
    if not (end_ms := max((span.end_ms for row in rows.values() for span in row), default=0)):
        return None
    kinds = dict.fromkeys(span.kind for row in rows.values() for span in row)
    colours = {kind: (index + 1) % COLOURS for index, kind in enumerate(kinds)}
    drawn = [
        (
            name,
            [
                Span(
                    round(100 * begin / end_ms, 3),
                    round(100 * (end - begin) / end_ms, 3),
                    colours[kind],
                    f"{label}: {format_cell(end - begin)} ms",
                )
                for begin, end, kind, label in row
            ],
        )
        for name, row in rows.items()
    ]
    note = tracks.note
    if any(len(row) > most for row in tracks.rows.values()):
        note += " Only the first passes are drawn."
    legend = [(colour, kind) for kind, colour in colours.items()]
    return Spans(tracks.title, drawn, legend, end_ms, note)


def bars(timeline: StepChart) -> Bars | None:
    """Lay out a stacked bar for each step or group of steps, or return None if there is no step."""
    if not len(timeline.steps) or not timeline.series:
        return None
    values = np.nan_to_num(np.array(list(timeline.series.values()), dtype=float)).clip(0)
    edges = _edges(len(timeline.steps), MAX_COLUMNS)
    means = np.add.reduceat(values, edges[:-1], axis=1) / np.diff(edges)
    totals = means.sum(axis=0)
    # Cap the axis, so that one step with a checkpoint does not flatten all the others.
    top = float(min(totals.max(), 4 * np.median(totals)) or totals.max() or 1.0)
    drawn = []
    for label, column in zip(_labels("step", timeline.steps, edges), means.T, strict=True):
        lines = [f"{label}: {format_cell(float(column.sum()))} ms"]
        lines += [
            f"{name} {format_cell(float(ms))}"
            for name, ms in zip(timeline.series, column, strict=True)
            if ms
        ]
        scale = 100 / max(top, float(column.sum()))
        parts = [(i % COLOURS, round(float(ms) * scale, 2)) for i, ms in enumerate(column) if ms]
        drawn.append(Bar("\n".join(lines), parts))
    notes = []
    if len(drawn) < len(timeline.steps):
        notes.append("Each bar is the mean of several steps.")
    if totals.max() > top:
        notes.append(f"Bars are shrunk to fit: the tallest is {totals.max():,.0f} ms.")
    legend = [(i % COLOURS, name) for i, name in enumerate(timeline.series)]
    steps = timeline.steps[0], timeline.steps[-1]
    return Bars(timeline.title, legend, drawn, top, steps, " ".join(notes))


def lines(chart: LineChart) -> Lines:
    """Lay out a line for each series. A group of steps shows its highest figure."""
    edges = _edges(len(chart.steps), MAX_COLUMNS)
    series = {name: np.fmax.reduceat(sizes, edges[:-1]) for name, sizes in chart.bytes.items()}
    top = max(chart.limit or 1, *(float(sizes.max()) for sizes in series.values()))
    drawn = []
    for colour, (name, sizes) in enumerate(series.items()):
        heights = np.resize(sizes, max(2, len(sizes)))  # a line needs two points
        points = zip(np.linspace(0, 100, len(heights)), 100 - 100 * heights / top, strict=True)
        text = " ".join(f"{x:.2f},{y:.2f}" for x, y in points if y < 100)  # 0 is no sample
        drawn.append(Line(f"{name}: up to {binary_size(sizes.max())}", colour, text))
    return Lines(chart.title, drawn, binary_size(top), (chart.steps[0], chart.steps[-1]))


def cells(heat_map: HeatMap) -> Cells | None:
    """Lay out the heat map, grouping ranks and steps to fit, or return None if it has no figure."""
    known = np.isfinite(heat_map.ms)
    if not known.any():
        return None
    across = _edges(len(heat_map.steps), MAX_COLUMNS)
    down = _edges(len(heat_map.ranks), MAX_ROWS)
    sums = np.add.reduceat(np.where(known, heat_map.ms, 0.0), across[:-1], axis=1)
    counts = np.add.reduceat(known, across[:-1], axis=1, dtype=int)
    means = np.divide(sums, counts, out=np.full(sums.shape, np.nan), where=counts > 0)
    # Show the worst rank of a group. The mean would hide one slow rank in eight.
    grid = np.fmax.reduceat(means, down[:-1], axis=0)
    low = float(np.nanmin(grid))
    # Keep the top of the scale at least 20% above its bottom, so that an even run looks even.
    high = max(float(np.nanpercentile(np.fmax.reduce(grid, axis=0), 95)), 1.2 * low, low + 1e-6)
    shades = ((grid - low) / (high - low) * SHADES).clip(0, SHADES - 1)
    rows = [
        (
            label,
            [
                (None if np.isnan(ms) else int(shade), format_cell(float(ms)))
                for ms, shade in zip(grid[row], shades[row], strict=True)
            ],
        )
        for row, label in enumerate(_labels("rank", heat_map.ranks, down))
    ]
    grouped = grid.shape != heat_map.ms.shape
    note = "Each cell is the mean over its steps, for the highest of its ranks." if grouped else ""
    steps = heat_map.steps[0], heat_map.steps[-1]
    columns = _labels("step", heat_map.steps, across)
    return Cells(heat_map.title, rows, columns, (low, high), steps, note)


def _edges(count: int, limit: int) -> list[int]:
    """Return the boundaries that split `count` items into at most `limit` groups."""
    return [*range(0, count, -(-count // limit)), count]


def _labels(noun: str, numbers: Sequence[int], edges: list[int]) -> list[str]:
    return [name_numbers(noun, numbers[start:end], limit=2) for start, end in pairwise(edges)]

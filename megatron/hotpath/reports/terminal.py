"""Prints a document in a terminal. Strings reach rich as `Text`, so are never read as markup."""

import errno
import sys
from pathlib import Path
from typing import NamedTuple

import rich.table
from rich import box
from rich.console import Console
from rich.segment import Segments
from rich.text import Text

from megatron.hotpath.base.text import printable
from megatron.hotpath.reports.document import (
    Document,
    Table,
    advice_before_command,
    failure_headline,
    failure_history,
    format_cell,
    headline,
)

_LOG_WIDTH = 120  # rich's own 80 columns would fold most tables in a log file
_MIN_FOLDED_WIDTH = (
    20  # a column up to this width is never folded, and a wider one keeps at least this much
)


class _Console(Console):
    def on_broken_pipe(self) -> None:
        # rich would exit with 1, which here means that the command failed.
        raise BrokenPipeError(errno.EPIPE, "Broken pipe")


def make_console() -> Console:
    width = None if sys.stdout.isatty() else _LOG_WIDTH
    return _Console(width=width, markup=False, emoji=False, highlight=False)


def text(words: str, style: str = "") -> Text:
    """Return `words` as rich text, spelling out what the terminal cannot or should not print."""
    encoding = sys.stdout.encoding or "utf-8"
    safe = printable(words).encode(encoding, "backslashreplace").decode(encoding)
    return Text.assemble((safe, style))  # a span, so that appended text keeps its own style


def print_document(document: Document, page: str | Path | None = None) -> None:
    console = make_console()
    console.print(text(document.title, "bold"), soft_wrap=True)
    if document.summary:
        console.print(text(document.summary), soft_wrap=True)
    if failure := document.failure:
        console.print()
        _print_item(
            console, failure_headline(failure), failure.evidence, advice_before_command(failure)
        )
        if failure.command:  # it is not wrapped, so that it can be pasted
            console.print(text(f"   {failure.command}"), soft_wrap=True)
        if history := failure_history(failure):
            print_table(console, history)
    for table in document.tables:
        print_table(console, table)
    _print_findings(console, document)
    for table in document.details:
        print_table(console, table)
    for line in document.to_paste:
        console.print(text(f"\n{line}"), soft_wrap=True)
    if document.warnings:
        console.print()
    for warning in document.warnings:
        console.print(text("Warning: ", "yellow") + text(warning), soft_wrap=True)
    if page is not None:
        console.print(text(f"\nWrote {page}"), soft_wrap=True)
    if document.next_command:
        console.print()
        # The command is not wrapped, so that it can be pasted.
        console.print(text("Next: ", "bold") + text(document.next_command), soft_wrap=True)


def print_table(console: Console, table: Table) -> None:
    console.print()
    if table.title:
        console.print(text(table.title, "bold"))
    grid, least_width = _lay_out(table, gap=3)
    if least_width > console.width:
        grid, least_width = _lay_out(table, gap=1)
    # Let lines run past the terminal's edge rather than cut a number in two.
    options = console.options.update_width(max(console.width, least_width))
    console.print(Segments(console.render(grid, options)), crop=False)
    if table.note:
        console.print(text(table.note, "dim"))


class _Layout(NamedTuple):
    grid: rich.table.Table
    least_width: int


def _lay_out(table: Table, gap: int) -> _Layout:
    """Build rich's table with `gap` spaces between columns. With a gap of 1, headings wrap too."""
    rows = [[text(format_cell(cell)) for cell in row] for row in table.rows]
    grid = rich.table.Table(
        box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, gap // 2)
    )
    least_width = -gap
    for index, name in enumerate(table.columns):
        pieces = name.split() if gap == 1 else [name]
        widest = max([1, *map(len, pieces), *(row[index].cell_len for row in rows)])
        least_width += gap + min(widest, _MIN_FOLDED_WIDTH)
        grid.add_column(
            text(name),
            justify="right" if table.is_numeric(index) else "left",
            overflow="fold",
            width=widest if widest <= _MIN_FOLDED_WIDTH else None,
        )
    for row in rows:
        grid.add_row(*row)
    return _Layout(grid, least_width)


def _print_findings(console: Console, document: Document) -> None:
    if document.findings is None:
        return
    console.print()
    if not document.findings:
        console.print(text(document.healthy, "" if document.failure else "green"))
        return
    console.print(text("Findings, costliest first", "bold"))
    for number, finding in enumerate(document.findings, 1):
        _print_item(console, f"{number}. {headline(finding)}", finding.evidence, finding.advice)


def _print_item(console: Console, heading: str, evidence: str, advice: str) -> None:
    console.print(text(heading, "bold red"), soft_wrap=True)
    for line in (text(evidence), text("What to do: ", "bold") + text(advice)):
        for wrapped in line.wrap(console, max(console.width - 3, 20)):
            wrapped.rstrip()
            console.print(text("   ") + wrapped, soft_wrap=True)

"""A document for a person at a terminal. Text goes in as `Text`, so it is never read as markup."""

import errno
import sys

import rich.table
from rich import box
from rich.console import Console
from rich.text import Text

from megatron.hotpath.render.document import Document, Table, format_cell, headline, printable

_LOG_WIDTH = 120  # rich's own 80 columns would fold most tables in a log file


class _Console(Console):
    def on_broken_pipe(self) -> None:
        # rich would exit with 1, which here means that the command failed.
        raise BrokenPipeError(errno.EPIPE, "Broken pipe")


def make_console() -> Console:
    width = None if sys.stdout.isatty() else _LOG_WIDTH
    return _Console(width=width, markup=False, emoji=False, highlight=False)


def text(words: str, style: str = "") -> Text:
    encoding = sys.stdout.encoding or "utf-8"
    safe = printable(words).encode(encoding, "backslashreplace").decode(encoding)
    return Text.assemble((safe, style))  # a span, so that text added to it keeps its own style


def print_document(document: Document) -> None:
    console = make_console()
    console.print(text(document.title, "bold"), soft_wrap=True)
    if document.summary:
        console.print(text(document.summary), soft_wrap=True)
    for table in document.tables:
        print_table(console, table)
    _print_findings(console, document)
    for table in document.details:
        print_table(console, table)
    if document.warnings:
        console.print()
    for warning in document.warnings:
        console.print(text("Warning: ", "yellow") + text(warning), soft_wrap=True)
    if document.next_command:
        console.print()
        # Unwrapped, so that it can be pasted.
        console.print(text("Next: ", "bold") + text(document.next_command), soft_wrap=True)


def print_table(console: Console, table: Table) -> None:
    grid = rich.table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, name in enumerate(table.columns):
        numeric = table.is_numeric(index)
        grid.add_column(text(name), justify="right" if numeric else "left", overflow="fold")
    for row in table.rows:
        grid.add_row(*(text(format_cell(cell)) for cell in row))
    console.print()
    if table.title:
        console.print(text(table.title, "bold"))
    console.print(grid)
    if table.note:
        console.print(text(table.note, "dim"))


def _print_findings(console: Console, document: Document) -> None:
    if document.findings is None:
        return
    console.print()
    if not document.findings:
        console.print(text(document.healthy, "green"))
        return
    console.print(text("Findings, costliest first", "bold"))
    for number, finding in enumerate(document.findings, 1):
        console.print(text(f"{number}. {headline(finding)}", "bold red"))
        for line in (text(finding.evidence), text("What to do: ", "bold") + text(finding.advice)):
            for wrapped in line.wrap(console, max(console.width - 3, 20)):
                wrapped.rstrip()
                console.print(text("   ") + wrapped, soft_wrap=True)

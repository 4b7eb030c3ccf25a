"""Renders a document as one HTML page that loads nothing and runs no script."""

import re
from pathlib import Path

import jinja2

from megatron.hotpath.base.errors import UsageError
from megatron.hotpath.base.text import printable
from megatron.hotpath.reports import charts
from megatron.hotpath.reports.document import (
    Document,
    advice_before_command,
    failure_headline,
    failure_history,
    format_cell,
    headline,
)

# Backticks in the middle of a word, as in a user's file name, do not mark code.
_CODE = re.compile(r"(?<![^\s(])`([^`\n]+)`(?![\w/`])")


def to_html(document: Document) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(cell=format_cell, headline=headline, split_at_code=_CODE.split)
    environment.filters.update(failure_headline=failure_headline, advice=advice_before_command)
    page = environment.get_template("page.html").render(
        document=document,
        history=document.failure and failure_history(document.failure),
        budget=document.budget and charts.split_bar(document.budget),
        tracks=document.tracks and charts.spans(document.tracks),
        bars=document.timeline and charts.bars(document.timeline),
        plots=[charts.lines(chart) for chart in document.lines],
        cells=document.heat_map and charts.cells(document.heat_map),
        shades=charts.SHADES,
    )
    return printable(page)


def write_page(document: Document, path: Path) -> None:
    page = to_html(document)
    try:
        if _holds_other_data(path):
            # `--html traces/*` would otherwise overwrite the first trace.
            raise UsageError(f"{path} exists and is not an HTML page; give --html another name")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(page, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"cannot write the page to {path}: {error.strerror}") from error


def _holds_other_data(path: Path) -> bool:
    """Return whether `path` is a file that holds something other than an HTML page."""
    if path.suffix.lower() in (".html", ".htm") or not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(14).lower() not in (b"", b"<!doctype html")

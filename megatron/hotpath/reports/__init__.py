"""Shows a command's result in a terminal, as JSON or as one HTML page.

A view in `views/` turns a finished result into a `Document`. Nothing here calls the analysis or
decides a verdict.
"""

from pathlib import Path

from megatron.hotpath.reports.document import (
    Document,
    HeatMap,
    LineChart,
    Shares,
    StepChart,
    Table,
    Tracks,
)

__all__ = ["Document", "HeatMap", "LineChart", "Shares", "StepChart", "Table", "Tracks", "show"]


def show(document: Document, *, as_json: bool = False, html: str | Path | None = None) -> None:
    """Print the document for a person, or as JSON alone, and write the page if one is asked for."""
    # These imports are lazy, because rich and jinja2 each take longer than reading a small run.
    if html is not None:
        from megatron.hotpath.reports.page import write_page

        write_page(document, Path(html))
    if as_json:
        from megatron.hotpath.reports.as_json import print_json

        print_json(document)
    else:
        from megatron.hotpath.reports.terminal import print_document

        print_document(document, page=html)

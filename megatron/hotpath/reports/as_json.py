"""Prints a document as JSON."""

import dataclasses
import json
import math
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from megatron.hotpath.reports.document import Document

FORMAT = 1


def to_json(document: Document) -> dict[str, Any]:
    body = {"format": FORMAT, **document.data}
    if document.findings is not None:
        body["findings"] = document.findings
    body["warnings"] = document.warnings
    body["next"] = document.next_command
    return {key: _plain(value) for key, value in body.items()}


def print_json(document: Document) -> None:
    # msgspec would refuse a path that is not UTF-8, where json escapes it.
    print(json.dumps(to_json(document), indent=2))


def _plain(value: Any) -> Any:
    """Convert dataclasses, numpy values and paths to what `json` can write. NaN becomes None."""
    if hasattr(value, "tolist"):  # numpy's arrays and numbers
        value = value.tolist()
    elif dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_plain(item) for item in value]
    if isinstance(value, float):
        return round(value, 6) if math.isfinite(value) else None
    return str(value) if isinstance(value, PurePath) else value

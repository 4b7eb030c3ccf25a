"""Add the lines of enable-hotpath.diff to `megatron/core/__init__.py`, or take them out again.

`git apply` can only look for a blank line near the top. This module parses the file, so that a
fork's docstring or `__future__` import stays first. On upstream's trees both give the same bytes.
"""

import ast
import codecs
import contextlib
import re
from pathlib import Path

from megatron.hotpath.base.errors import UsageError

TARGET = "megatron/core/__init__.py"
DIFF = Path(__file__).with_name("enable-hotpath.diff")
_LINE_END = rb"(?:\r\n?|\n)"


def _added_lines() -> list[bytes]:
    hunk = DIFF.read_bytes().partition(b"\n@@")[2]
    return [line[1:] for line in hunk.splitlines() if line.startswith(b"+")]


def _parse(source: bytes) -> ast.Module:
    try:
        compile(source, TARGET, "exec", dont_inherit=True)  # stricter than `ast.parse` alone
        return ast.parse(source)
    except (SyntaxError, ValueError) as error:
        raise UsageError(f"{TARGET} is not valid Python: {error}") from None


def is_on(source: bytes) -> bool:
    """Return whether `source` calls `megatron.hotpath.install()` at its top level."""
    call = _added_lines()[-1].decode()
    return any(ast.unparse(statement) == call for statement in _parse(source).body)


def _header_length(source: bytes) -> int:
    """Count the lines that must stay first: opening comments, docstring, `__future__` imports."""
    module = _parse(source)
    length = 0
    for index, statement in enumerate(module.body):
        docstring = index == 0 and ast.get_docstring(module) is not None
        if not docstring and getattr(statement, "module", None) != "__future__":
            break
        length = statement.end_lineno or statement.lineno
    lines = source.removeprefix(codecs.BOM_UTF8).splitlines()
    while length < len(lines) and lines[length].startswith(b"#"):
        length += 1
    return length


def turned_on(source: bytes) -> bytes:
    if is_on(source):
        return source
    body = source.removeprefix(codecs.BOM_UTF8)
    newline = first[0] if (first := re.search(_LINE_END, body)) else b"\n"
    lines, at = body.splitlines(keepends=True), _header_length(source)
    lines[at:at] = [line + newline for line in _added_lines()]
    result = source.removesuffix(body) + b"".join(lines)
    with contextlib.suppress(UsageError):
        if is_on(result):  # it compiles, and our lines are not inside a string or a bracket
            return result
    raise UsageError(
        f"hotpath's lines do not fit after line {at} of {TARGET}; "
        "start the statement that follows its docstring and __future__ imports on a new line"
    )


def turned_off(source: bytes) -> bytes:
    ours = b"".join(re.escape(line) + _LINE_END for line in _added_lines())
    result = re.sub(ours, b"", source)
    if is_on(result):
        raise UsageError(f"hotpath's lines in {TARGET} have been edited; take them out by hand")
    return result

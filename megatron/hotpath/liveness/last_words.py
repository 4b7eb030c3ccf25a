"""Reads what faulthandler wrote for a rank that could run no Python."""

import os
import re
from pathlib import Path
from typing import Literal, NamedTuple

from megatron.hotpath.formats import frames

_HEADING = re.compile(
    r"^(Timeout \(.*|Fatal Python error: .*|(?<!\n\n)Stack \(most.*)$", re.MULTILINE
)
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_TAIL_BYTES = 1 << 18


class LastWords(NamedTuple):
    cause: Literal["frozen", "signal", "crash"]
    text: str
    stacks: list[list[str]]  # each thread's, the training thread's last
    written: float  # Unix time


def read(path: Path) -> LastWords | None:
    try:
        with open(path, "rb") as file:
            info = os.fstat(file.fileno())
            file.seek(max(0, info.st_size - _TAIL_BYTES))
            *_, heading, body = _HEADING.split(file.read().decode(errors="replace"))
    except (OSError, ValueError):
        return None
    stacks = [
        [frames.frame(file, int(line), name) for file, line, name in _FRAME.findall(part)][::-1]
        for part in body.split("\n\n")
    ]
    # Our own threads are left out.
    stacks = [s for s in stacks if s and not any("/job/recording/" in f for f in s[:4])]
    if heading.startswith("Timeout"):
        return LastWords("frozen", "", stacks, info.st_mtime)
    if heading.startswith("Fatal"):
        return LastWords("crash", heading.partition(": ")[2], stacks, info.st_mtime)
    return LastWords("signal", "SIGTERM", stacks, info.st_mtime)

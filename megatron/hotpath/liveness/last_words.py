"""Reads what faulthandler wrote for a rank that could run no Python."""

import os
import re
from pathlib import Path
from typing import Literal, NamedTuple

from megatron.hotpath.formats import frames

# A held GIL gets every thread's stack, again and again. A signal or a crash gets one thread's.
_HEADING = re.compile(r"^(?:(?:Current t|T)hread (\w+).*|Stack) \(most recent call first\):$", re.M)
_CRASH = re.compile(r"^Fatal Python error: (.*)$", re.M)
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.M)
_TAIL_BYTES = 1 << 18


class LastWords(NamedTuple):
    cause: Literal["frozen", "signal", "crash"]
    text: str
    stacks: list[list[str]]  # each thread's, the training thread's last
    written: float  # Unix time


def read(path: Path) -> LastWords | None:
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            info = os.fstat(file.fileno())
            file.seek(max(0, info.st_size - _TAIL_BYTES))
            text = file.read().decode(errors="replace")
    except OSError:
        return None
    _, *parts = _HEADING.split(text)
    by_thread = {
        thread: [frames.frame(file, int(line), name) for file, line, name in _FRAME.findall(body)]
        for thread, body in zip(parts[::2], parts[1::2], strict=True)
    }
    last = parts[-2] if parts else None
    threads = [each for each in by_thread if each and last and each != last] + [last]
    stacks = [by_thread[each][::-1] for each in threads if by_thread.get(each)]
    stacks = [s for s in stacks if not any("/job/recording/" in f for f in s[:4])]  # not ours
    if crash := _CRASH.search(text):
        return LastWords("crash", crash[1], stacks, info.st_mtime)
    if not parts:
        return None
    return LastWords("frozen" if last else "signal", "SIGTERM", stacks, info.st_mtime)

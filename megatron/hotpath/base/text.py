"""Format numbers for messages, parse ranges of steps, and make users' text safe to print."""

import re
from collections.abc import Iterable
from itertools import groupby

# Control characters other than newline, marks that reorder text, and the surrogates that stand
# for undecodable bytes in a path.
_UNPRINTABLE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Escape the characters that would control a terminal or fail to encode."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str) -> str:
    """Escape what `printable` escapes, and newlines too."""
    return printable(text).replace("\n", r"\n")


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, such as `1 step` or `1,200 steps`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_size(size: float) -> str:
    """Return a number of bytes in decimal units, such as `1.5 GB`."""
    for power, prefix in reversed(list(enumerate("KMGTP", 1))):
        if size >= 1000**power:
            return f"{size / 1000**power:,.1f} {prefix}B"
    return f"{size:.0f} B"


def binary_size(size: float) -> str:
    """Return a number of bytes in binary units, as memory is sold and torch counts: `1.50 GiB`."""
    for power, prefix in reversed(list(enumerate("KMGT", 1))):
        if (value := size / 1024**power) >= 0.9995:
            return f"{value:,.{2 if value < 100 and power > 2 else 1}f} {prefix}iB"
    return f"{size:.0f} B"


def name_numbers(noun: str, numbers: Iterable[int], limit: int = 8) -> str:
    """Return text such as `rank 3` or `ranks 0-3, 7`, with at most `limit` ranges."""
    ordered = sorted({int(number) for number in numbers})
    if not ordered:
        return f"no {noun}"
    runs = [
        [number for _, number in run]
        for _, run in groupby(enumerate(ordered), key=lambda pair: pair[1] - pair[0])
    ]
    text = ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs[:limit])
    if rest := sum(map(len, runs[limit:])):
        text += f" and {rest} more"
    return f"{noun}{'s' if ordered[1:] else ''} {text}"


def parse_steps(text: str) -> range:
    """Parse `5-6` or `5` into a range that includes both ends. Other text gives an empty one."""
    match = re.fullmatch(r"(\d{1,15})(?:-(\d{1,15}))?", text.strip())
    return range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)

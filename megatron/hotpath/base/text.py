"""Numbers as words, and users' text made safe to print."""

import re
from collections.abc import Iterable
from itertools import groupby

# Control bytes but the newline, marks that reorder text, and the surrogates of undecodable paths.
_UNPRINTABLE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out the characters that would steer a terminal or fail to encode."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str) -> str:
    return printable(text).replace("\n", r"\n")


def counted(count: int, noun: str) -> str:
    """`1 step`, or `1,200 steps`."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def name_numbers(noun: str, numbers: Iterable[int], limit: int = 8) -> str:
    """`rank 3`, or `ranks 0-3, 7`, cut short after `limit` runs of consecutive numbers."""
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
    """`5-6` or `5`, both ends included. Anything else gives an empty range."""
    match = re.fullmatch(r"(\d{1,15})(?:-(\d{1,15}))?", text.strip())
    return range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)

"""A finding: one cause of lost time, shared by `hotpath report` and `hotpath trace`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Literal, get_args

Cause = Literal[
    "file_io",
    "host_sync",
    "gc",
    "data_wait",
    "straggler",
    "stage_imbalance",
    "exposed_comm",
    "allocator",
    "checkpoint",
    "slowdown",
]
CAUSES: tuple[Cause, ...] = get_args(Cause)


@dataclass(frozen=True)
class Finding:
    cause: Cause
    ranks: Sequence[int]  # the ranks at fault, not those that wait for them
    ms_per_step: float | None  # None when the cost cannot be told
    evidence: str
    advice: str


def costliest_first(findings: Iterable[Finding]) -> list[Finding]:
    """Findings of unknown cost come last, in the order given."""
    return sorted(findings, key=lambda f: (f.ms_per_step is None, -(f.ms_per_step or 0.0)))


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

"""A finding is a cause of lost time, or a leak, in `hotpath report` or `hotpath trace`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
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
    "uneven_work",
    "pipeline_bubble",
    "periodic_stall",
    "cpu_contention",
    "launch_bound",
    "gpu_memory_growth",
    "host_memory_growth",
    "skipped_updates",
    "recompile",
    "expert_imbalance",
    "slow_start",
    "between_updates",
    "hang",
    "unexplained",
]
CAUSES: tuple[Cause, ...] = get_args(Cause)


@dataclass(frozen=True)
class Finding:
    cause: Cause
    ranks: Sequence[int]  # the ranks at fault, not those that wait for them
    ms_per_step: float | None  # None if the cause costs no step time, or that cannot be measured
    evidence: str
    advice: str


def costliest_first(findings: Iterable[Finding]) -> list[Finding]:
    """Sort findings by cost. Findings of unknown cost come last, in the order given."""
    return sorted(findings, key=lambda f: (f.ms_per_step is None, -(f.ms_per_step or 0.0)))

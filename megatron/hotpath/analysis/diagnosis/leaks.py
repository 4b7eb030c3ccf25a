"""Finds the ranks whose GPU or host memory grows, and the step at which it will run out."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from megatron.hotpath.analysis.diagnosis import growth
from megatron.hotpath.analysis.diagnosis.candidates import name_rank
from megatron.hotpath.analysis.findings import Finding
from megatron.hotpath.analysis.grids import Series
from megatron.hotpath.analysis.sources.run import Run
from megatron.hotpath.base.text import binary_size
from megatron.hotpath.formats.advice import FIND_GPU_LEAK

_LARGE_SHARE_OF_A_GPU = 0.01


@dataclass(frozen=True)
class Leak:
    """One rank's growth. The field names are JSON keys."""

    cause: Literal["gpu_memory_growth", "host_memory_growth"]
    rank: int
    bytes_per_step: float
    since_step: int
    runs_out_at_step: int | None  # None if the limit is not known

    @property
    def memory(self) -> str:
        return "gpu" if self.cause == "gpu_memory_growth" else "host"


type _Found = tuple[Leak, Finding]


def find(run: Run) -> tuple[list[Leak], list[Finding]]:
    """Return each leak, and one finding for each kind of memory that leaks.

    A small leak counts only if memory would run out before the job's last step.
    """
    leaks: list[Leak] = []
    findings: list[Finding] = []
    if not run.shown:  # traces have no count of memory
        return leaks, findings
    # Memory starts afresh with each attempt, so look only at the latest.
    first = int(np.searchsorted(run.steps, run.shown[-1].start.first_step))
    steps = np.array(run.steps[first:])
    if len(steps) < growth.FEWEST_STEPS:
        return leaks, findings
    rows = [
        {name: grid[row, first:] for name, grid in run.counts.items()}
        for row in range(len(run.ranks))
    ]
    for search in (_on_gpus, _on_hosts):
        found = sorted(search(run, steps, rows), key=lambda each: _urgency(each[0]))
        if found:
            leaks += [leak for leak, _ in found]
            worst, ranks = found[0][1], sorted(leak.rank for leak, _ in found)
            others = " It is the first of these ranks to run out." if ranks[1:] else ""
            findings.append(
                Finding(worst.cause, ranks, None, worst.evidence + others, worst.advice)
            )
    return leaks, findings


def _urgency(leak: Leak) -> tuple[float, float]:
    return leak.runs_out_at_step or np.inf, -leak.bytes_per_step


def _on_gpus(run: Run, steps: growth.Steps, rows: list[dict[str, Series]]) -> Iterator[_Found]:
    for row, (start, counts) in enumerate(zip(run.starts, rows, strict=True)):
        if not (total := start.gpu_bytes) or not (found := growth.on_gpu(steps, counts, total)):
            continue
        room = total - np.nanmax(counts["other_gpu_bytes"]) - np.nanmax(counts["allocated_bytes"])
        end = _step_when_full(found, float(room), found.bytes_per_step)
        is_large = found.is_large or found.grown_bytes >= _LARGE_SHARE_OF_A_GPU * total
        if is_large or _comes_in_time(run, end):
            leak = Leak(
                "gpu_memory_growth", start.rank, found.bytes_per_step, found.first_step, end
            )
            evidence = (
                f"{name_rank(run, row)} holds more and more GPU memory: it grew {found.words}. "
                + _outlook(run, end, f"GPU's {binary_size(total)}")
            )
            yield leak, Finding(leak.cause, [], None, evidence, FIND_GPU_LEAK)


def _on_hosts(run: Run, steps: growth.Steps, rows: list[dict[str, Series]]) -> Iterator[_Found]:
    growing = {row: each for row, c in enumerate(rows) if (each := growth.on_host(steps, c))}
    rate_by_node: Counter[str] = Counter()  # a node's ranks share its limit
    for row, found in growing.items():
        rate_by_node[run.starts[row].hostname] += round(found.bytes_per_step)
    for row, found in growing.items():
        start, last = run.starts[row], steps == found.last_step
        used, limit = (rows[row][name][last][0] for name in ("host_used_bytes", "host_limit_bytes"))
        rate = max(1, rate_by_node[start.hostname])
        end = _step_when_full(found, limit - used, rate) if limit > 0 else None
        if found.is_large or _comes_in_time(run, end):
            leak = Leak(
                "host_memory_growth", start.rank, found.bytes_per_step, found.first_step, end
            )
            evidence = (
                f"{name_rank(run, row)} uses more and more host memory: it grew {found.words}. "
                + _outlook(run, end, f"{binary_size(limit)} that the job may use on that node")
            )
            yield leak, Finding(leak.cause, [], None, evidence.strip(), found.advice)


def _step_when_full(found: growth.Growth, room: float, rate: float) -> int:
    return found.last_step + 1 + int(max(0, room) // rate)


def _last_step(run: Run) -> float:
    last = run.shown[-1].start.settings.get("train_iters")
    return last if isinstance(last, int) and last > 0 else np.inf


def _comes_in_time(run: Run, end: int | None) -> bool:
    return end is not None and end <= _last_step(run)


def _outlook(run: Run, end: int | None, limit: str) -> str:
    if end is None:
        return ""
    if _comes_in_time(run, end):
        return f"At that rate, the {limit} will run out at about step {end:,}."
    return (
        f"At that rate, the {limit} would run out at about step {end:,}, which is after the "
        f"job's last, {_last_step(run):,}."
    )

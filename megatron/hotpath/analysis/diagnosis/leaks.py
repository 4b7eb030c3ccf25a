"""Finds the ranks whose GPU or host memory grows, and the step at which it will run out."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from megatron.hotpath.analysis.diagnosis import growth
from megatron.hotpath.analysis.diagnosis.candidates import name_rank
from megatron.hotpath.analysis.findings import Cause, Finding
from megatron.hotpath.analysis.grids import Series
from megatron.hotpath.analysis.sources.run import Run
from megatron.hotpath.base.text import binary_size
from megatron.hotpath.formats.advice import FIND_GPU_LEAK

_LARGE_SHARE_OF_A_GPU = 0.01
_LONGEST_GUESS = 100  # a loop on Core is taken to end within this many times its steps so far
_STEPS_TO_PROJECT = 30  # small growth in fewer steps may be a warm-up


@dataclass(frozen=True)
class Leak:
    """One rank's growth. The field names are JSON keys."""

    cause: Cause
    rank: int
    bytes_per_step: float
    since_step: int
    runs_out_at_step: int | None  # None if the limit is not known
    ends_the_job: bool  # that step is not after the job's last

    @property
    def memory(self) -> str:
        return "gpu" if self.cause == "gpu_memory_growth" else "host"


class _Found(NamedTuple):
    leak: Leak
    evidence: str
    advice: str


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
        if found := sorted(search(run, steps, rows), key=lambda each: _urgency(each.leak)):
            leaks += [each.leak for each in found]
            (leak, evidence, advice), ranks = found[0], sorted(each.leak.rank for each in found)
            if ranks[1:]:
                evidence += " None of the other ranks that grow runs out sooner."
            findings.append(Finding(leak.cause, ranks, None, evidence, advice))
    return leaks, findings


def _urgency(leak: Leak) -> tuple[float, float]:
    return leak.runs_out_at_step or np.inf, -leak.bytes_per_step


def _on_gpus(run: Run, steps: growth.Steps, rows: list[dict[str, Series]]) -> Iterator[_Found]:
    for row, (start, counts) in enumerate(zip(run.starts, rows, strict=True)):
        if not (total := start.gpu_bytes) or not (found := growth.on_gpu(steps, counts, total)):
            continue
        used = np.nanmax(counts["other_gpu_bytes"]) + np.nanmax(counts["allocated_bytes"])
        steps_left = float(total - used) / found.bytes_per_step
        leak = _leak("gpu_memory_growth", run, row, found, steps_left)
        if _matters(leak, found) or found.grown_bytes >= _LARGE_SHARE_OF_A_GPU * total:
            evidence = (
                f"{name_rank(run, row)} holds more and more GPU memory: it grew {found.words}."
            )
            evidence += _outlook(run, leak, f"GPU's {binary_size(total)}")
            yield _Found(leak, evidence, FIND_GPU_LEAK)


def _on_hosts(run: Run, steps: growth.Steps, rows: list[dict[str, Series]]) -> Iterator[_Found]:
    growing = {row: each for row, c in enumerate(rows) if (each := growth.on_host(steps, c))}
    rate_by_node: dict[str, float] = defaultdict(float)  # a node's ranks share its limit
    for row, found in growing.items():
        rate_by_node[run.starts[row].hostname] += found.bytes_per_step
    for row, found in growing.items():
        last, rate = steps == found.last_step, rate_by_node[run.starts[row].hostname]
        used, limit = (rows[row][name][last][0] for name in ("host_used_bytes", "host_limit_bytes"))
        steps_left = float(limit - used) / rate if limit > 0 else None
        if _matters(leak := _leak("host_memory_growth", run, row, found, steps_left), found):
            evidence = (
                f"{name_rank(run, row)} uses more and more host memory: it grew {found.words}."
            )
            evidence += _outlook(
                run, leak, f"{binary_size(limit)} that the job may use on that node"
            )
            yield _Found(leak, evidence, found.advice)


def _leak(cause: Cause, run: Run, row: int, found: growth.Growth, steps_left: float | None) -> Leak:
    end = None if steps_left is None else found.last_step + 1 + int(max(0, steps_left))
    last = run.shown[-1].start.settings.get("train_iters")
    if run.starts[0].loop:  # its last step is not known
        last = _LONGEST_GUESS * found.last_step
    in_time = end is not None and not (isinstance(last, int) and 0 < last < end)
    return Leak(cause, run.ranks[row], found.bytes_per_step, found.first_step, end, in_time)


def _matters(leak: Leak, found: growth.Growth) -> bool:
    has_lasted = found.last_step - found.first_step >= _STEPS_TO_PROJECT
    return found.is_large or (leak.ends_the_job and has_lasted)


def _outlook(run: Run, leak: Leak, limit: str) -> str:
    if leak.runs_out_at_step is None:
        return ""
    when = f"run out at about step {leak.runs_out_at_step:,}"
    if leak.ends_the_job or run.starts[0].loop:
        return f" At that rate, the {limit} will {when}."
    return f" At that rate, the {limit} would {when}, which is after the job's last."

"""An epoch's measurements from all ranks and nodes, put together. These fields are the JSON."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from megatron.hotpath.storage.cluster import Node
from megatron.hotpath.storage.evidence import CacheState
from megatron.hotpath.storage.timing import Timing, percentiles_ms
from megatron.hotpath.storage.verdict import Evidence, Verdict, judge, worst


@dataclass(frozen=True)
class NodeResult:
    node: int
    hostname: str
    ranks: tuple[int, ...]
    verdict: Verdict
    reasons: list[str]
    evicted: bool  # asked for, and verified
    eviction_errors: list[str]
    resident_bytes_before: int | None
    resident_bytes_after: int | None
    counter_calibrated: bool
    bytes_asked: int
    bytes_fetched: int | None  # None: the kernel's counter misses reads here
    rank_au_percent: list[float]


@dataclass(frozen=True)
class EpochResult:
    epoch: int
    verdict: Verdict
    au_percent: float
    worst_rank: int
    worst_rank_au_percent: float
    samples_per_second: float
    batch_latency_ms: dict[str, float]
    compute_ms: float  # as slept, which a busy machine stretches
    seconds: float
    bytes_asked: int
    bytes_fetched: int | None
    amplification: float | None
    nodes: list[NodeResult]


def judge_nodes(
    nodes: Sequence[Node],
    states: Sequence[tuple[CacheState, CacheState, bool]],
    reads: Sequence[tuple[Timing, int]],
    *,
    evicting: bool,
) -> list[NodeResult]:
    """`states` is by node (before, after, calibrated), and `reads` by rank."""

    def totals(ranks: Sequence[int]) -> tuple[int, int]:
        return sum(reads[r][0].bytes_asked for r in ranks), sum(reads[r][1] for r in ranks)

    results = []
    for node, (before, after, calibrated) in zip(nodes, states, strict=True):
        machine = [rank for other in nodes if other.kernel == node.kernel for rank in other.ranks]
        evidence = Evidence(before, after, calibrated, *totals(machine))
        verdict, reasons = judge(evidence)
        asked, counted = totals(node.ranks)
        gone = before.resident_bytes is not None and not before.cached
        results.append(
            NodeResult(
                node=node.index,
                hostname=node.hostname,
                ranks=node.ranks,
                verdict=verdict,
                reasons=reasons,
                evicted=evicting and gone and not before.eviction_errors,
                eviction_errors=before.eviction_errors,
                resident_bytes_before=before.resident_bytes,
                resident_bytes_after=after.resident_bytes,
                counter_calibrated=calibrated,
                bytes_asked=asked,
                bytes_fetched=counted if evidence.counter_holds else None,
                rank_au_percent=[reads[rank][0].au_percent for rank in node.ranks],
            )
        )
    return results


def summarise(
    epoch: int, timings: Sequence[Timing], nodes: list[NodeResult], micro_batch_size: int
) -> EpochResult:
    slowest = min(range(len(timings)), key=lambda rank: timings[rank].au_percent)
    steps = sum(timing.steps for timing in timings)
    asked = sum(node.bytes_asked for node in nodes)
    counts = [node.bytes_fetched for node in nodes if node.bytes_fetched is not None]
    fetched = sum(counts) if len(counts) == len(nodes) else None
    return EpochResult(
        epoch=epoch,
        verdict=worst(node.verdict for node in nodes),
        au_percent=fmean(timing.au_percent for timing in timings),
        worst_rank=slowest,
        worst_rank_au_percent=timings[slowest].au_percent,
        samples_per_second=steps * micro_batch_size / max(timing.total_s for timing in timings),
        batch_latency_ms=percentiles_ms(timings),
        compute_ms=1000 * sum(timing.compute_s for timing in timings) / steps,
        seconds=max(timing.wall_s for timing in timings),
        bytes_asked=asked,
        bytes_fetched=fetched,
        amplification=None if fetched is None else fetched / asked,
        nodes=nodes,
    )

"""Combine one epoch's measurements from all ranks and nodes. The results' fields are JSON keys."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from megatron.hotpath.storage.cluster import Node
from megatron.hotpath.storage.evidence import CacheState, CacheVerdict, Evidence, judge, worst
from megatron.hotpath.storage.timing import RankReads, Timing, percentiles_ms


class NodeCache(NamedTuple):
    before: CacheState
    after: CacheState
    counter_calibrated: bool


@dataclass(frozen=True)
class NodeResult:
    node: int
    hostname: str
    ranks: tuple[int, ...]
    verdict: CacheVerdict
    reasons: list[str]
    evicted: bool  # eviction was asked for, and was seen to work
    eviction_errors: list[str]
    resident_bytes_before: int | None
    resident_bytes_after: int | None
    counter_calibrated: bool
    bytes_asked: int
    bytes_fetched: int | None  # None if the kernel's counter misses reads on this node
    rank_au_percent: list[float]


@dataclass(frozen=True)
class EpochResult:
    epoch: int
    verdict: CacheVerdict
    au_percent: float  # accelerator utilisation: compute time over total time
    worst_rank: int
    worst_rank_au_percent: float
    samples_per_second: float
    batch_latency_ms: dict[str, float]
    compute_ms: float  # the time really slept, which is longer on a busy machine
    seconds: float
    bytes_asked: int
    bytes_fetched: int | None
    amplification: float | None  # bytes fetched over bytes asked for
    nodes: list[NodeResult]


def judge_nodes(
    nodes: Sequence[Node],
    caches: Sequence[NodeCache],
    reads: Sequence[RankReads],
    *,
    evicting: bool,
) -> list[NodeResult]:
    """Return each node's result. `caches` has an entry for each node, and `reads` for each rank."""

    def asked(ranks: Sequence[int]) -> int:
        return sum(reads[rank].timing.bytes_asked for rank in ranks)

    def fetched(ranks: Sequence[int]) -> int:
        return sum(reads[rank].bytes_fetched for rank in ranks)

    results = []
    for node, (before, after, calibrated) in zip(nodes, caches, strict=True):
        machine = [rank for other in nodes if other.kernel == node.kernel for rank in other.ranks]
        evidence = Evidence(before, after, calibrated, asked(machine), fetched(machine))
        verdict, reasons = judge(evidence)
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
                bytes_asked=asked(node.ranks),
                bytes_fetched=fetched(node.ranks) if evidence.counter_is_reliable else None,
                rank_au_percent=[reads[rank].timing.au_percent for rank in node.ranks],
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

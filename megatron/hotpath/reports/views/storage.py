"""Arrange the result of `hotpath storage`: the figures, the verdict, and what to try next."""

import math
import shlex
from collections.abc import Sequence

from megatron.hotpath.base.text import counted, format_size, name_numbers
from megatron.hotpath.reports.document import Cell, Document, Table
from megatron.hotpath.storage.cluster import Node, name_nodes
from megatron.hotpath.storage.evidence import CacheVerdict
from megatron.hotpath.storage.outcome import Caveat, NextStep, Outcome, SizeCheck
from megatron.hotpath.storage.results import EpochResult

_SHOWN_REASONS = 8
SERVER_CACHE = (
    "A cache in the storage server, its controller or a hypervisor is invisible from here. To "
    "check, watch the server's disk reads during a run, or use a dataset well above its memory."
)


def describe(outcome: Outcome, command: Sequence[str]) -> Document:
    """Describe a finished benchmark. `command` is the command line that repeats it."""
    work, slowest = outcome.workload, outcome.worst_epoch
    reasons = _reasons(outcome)
    more = len(reasons) - _SHOWN_REASONS
    lines = [
        f"AU {outcome.au_percent:.1f}% ({outcome.verdict}); the worst is "
        f"{slowest.worst_rank_au_percent:.1f}%, on rank {slowest.worst_rank} in epoch "
        f"{slowest.epoch}. {_meaning(outcome)}",
        *(f"  {reason}" for reason in reasons[:_SHOWN_REASONS]),
        *([f"  and {more} more, in the JSON"] if more > 0 else []),
        f"Size: {against_memory(outcome.size)}.",
        SERVER_CACHE,
    ]
    return Document(
        title=(
            f"Storage benchmark: {counted(work.ranks, 'rank')}, {work.steps:,} "
            f"micro-batches of {work.compute_ms:.4g} ms in each epoch"
        ),
        summary="\n".join(lines),
        tables=[_epoch_table(outcome.epochs)],
        warnings=[_warning(caveat, outcome) for caveat in outcome.caveats],
        next_command=_next_command(outcome, command),
        data={
            "verdict": outcome.verdict,
            "reasons": reasons,
            "feeds_gpus": outcome.feeds_gpus,
            "au_percent": outcome.au_percent,
            "worst_rank_au_percent": slowest.worst_rank_au_percent,
            "server_cache": SERVER_CACHE,
            "dataset_bytes": outcome.size.dataset_bytes,
            "memory_bytes": outcome.size.memory_bytes,
            "recommend_random_reads": outcome.recommend_random_reads,
            "dataset": outcome.blend,
            "workload": work,
            "epochs": outcome.epochs,
        },
    )


def describe_generated(prefix: str, size: SizeCheck) -> Document:
    return Document(
        title=f"Wrote {format_size(size.dataset_bytes)} of random tokens to {prefix}.bin and .idx",
        summary=f"Size: {against_memory(size)}.",
        next_command=(
            f"hotpath storage --data-path {shlex.quote(prefix)} --seq-length 8192 "
            "--micro-batch-size 1 --compute-ms 100 --steps 300"
        ),
        data={
            "prefix": prefix,
            "dataset_bytes": size.dataset_bytes,
            "memory_bytes": size.memory_bytes,
        },
    )


def against_memory(size: SizeCheck) -> str:
    """Say how many times the memory of all nodes the dataset is, rounded down."""
    hundredths = 100 * size.dataset_bytes // size.memory_bytes
    ratio = f"{hundredths / 100:,.2f}" if hundredths else "under 0.01"
    return (
        f"the dataset ({format_size(size.dataset_bytes)}) is {ratio} times the memory of all nodes "
        f"({format_size(size.memory_bytes)})"
    )


def needed_size(size: SizeCheck) -> str:
    """Return the size of a large enough dataset, rounded up, as --generate takes it."""
    return f"{math.ceil(size.needed_bytes / 1e9)}GB"


def _meaning(outcome: Outcome) -> str:
    if outcome.verdict == CacheVerdict.CONTAMINATED:
        return "This measured memory, at least in part, and not storage."
    if outcome.verdict == CacheVerdict.UNKNOWN:
        return "It could not be shown that this measured storage."
    if outcome.feeds_gpus:
        return f"Every rank reached {outcome.ENOUGH_AU_PERCENT}%."
    return f"That is under {outcome.ENOUGH_AU_PERCENT}%: the GPUs would wait for data."


def _reasons(outcome: Outcome) -> list[str]:
    """Return the reasons for the verdict, worst first, each with its nodes and epochs."""
    if outcome.verdict == CacheVerdict.COLD:
        seen = [node for epoch in outcome.epochs for node in epoch.nodes]
        most = format_size(max(node.resident_bytes_before or 0 for node in seen))
        return [f"checked on every node before every epoch: at most {most} was in the page cache"]
    where: dict[str, dict[int, list[int]]] = {}  # reason -> node -> epochs
    pairs = [(epoch.epoch, node) for epoch in outcome.epochs for node in epoch.nodes]
    for number, node in sorted(pairs, key=lambda pair: pair[1].verdict != outcome.verdict):
        for reason in node.reasons:
            where.setdefault(reason, {}).setdefault(node.node, []).append(number)
    reasons = []
    for reason, epochs_by_node in where.items():
        alike: dict[tuple[int, ...], list[Node]] = {}
        for index, epochs in epochs_by_node.items():
            alike.setdefault(tuple(epochs), []).append(outcome.nodes[index])
        for numbers, nodes in alike.items():
            reasons.append(f"{name_nodes(nodes)}, {name_numbers('epoch', numbers)}: {reason}")
    return reasons


def _epoch_table(epochs: Sequence[EpochResult]) -> Table:
    columns = ["Epoch", "Verdict", "AU %", "Worst %", "Samples/s", "p50", "p90", "p99"]
    rows: list[list[Cell]] = [
        [
            e.epoch,
            e.verdict,
            e.au_percent,
            e.worst_rank_au_percent,
            round(e.samples_per_second) if e.samples_per_second > 100 else e.samples_per_second,
            *(e.batch_latency_ms[name] for name in columns[-3:]),
            format_size(e.bytes_asked),
            None if e.bytes_fetched is None else format_size(e.bytes_fetched),
            e.amplification,
        ]
        for e in epochs
    ]
    note = "p50 to p99: the wait for a batch, in ms. Ratio: bytes fetched over bytes asked for."
    return Table("", [*columns, "Asked", "Fetched", "Ratio"], rows, note)


def _warning(caveat: Caveat, outcome: Outcome) -> str:
    work = outcome.workload
    return {
        Caveat.AMPLIFIED: (
            f"Read-ahead fetched {outcome.amplification:.0f} times the bytes asked for. Measure "
            "again with --hotpath-enable random-reads. If that is faster, and the dataset you "
            "train on is larger than memory, train with it too."
        ),
        Caveat.SMALL_DATASET: (
            "This dataset is so small that read-ahead caches it within an epoch, and later samples "
            "come from memory. To measure as for a large one, use --generate "
            f"{needed_size(outcome.size)}, or --steps so low that only a small part is fetched."
        ),
        Caveat.UNRELIABLE_COUNTER: (
            "The kernel's count of fetched bytes could not be confirmed, and is left out."
        ),
        Caveat.FEW_STEPS: (
            f"With only {work.steps} steps, the {2 * work.num_workers} batches that were "
            "prefetched during the first step make the AU too high."
        ),
        Caveat.OVERSLEPT: (
            f"The emulated compute took {outcome.slept_ms:.3g} ms, not {work.compute_ms:.3g}, so "
            "storage had an easier task: the machine is busy, or that time is too short to sleep."
        ),
    }[caveat]


def _next_command(outcome: Outcome, command: Sequence[str]) -> str:
    return {
        NextStep.EVICT: shlex.join(word for word in command if word != "--no-evict"),
        NextStep.TRY_RANDOM_READS: shlex.join([*command, "--hotpath-enable", "random-reads"]),
        NextStep.GENERATE_DATASET: (
            f"hotpath storage --data-path NEW_PREFIX --generate {needed_size(outcome.size)}"
        ),
        NextStep.DONE: "hotpath report RUN_DIR",
    }[outcome.next_step]

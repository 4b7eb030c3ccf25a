"""The results as a document: the figures, the verdict with its evidence, and what to try next."""

import shlex
from collections.abc import Sequence

from megatron.hotpath.base.text import counted, name_numbers
from megatron.hotpath.reports.document import Cell, Document, Table
from megatron.hotpath.storage.cluster import Node, name_nodes
from megatron.hotpath.storage.outcome import MEMORY_FACTOR, Outcome, against_memory, needed_size
from megatron.hotpath.storage.results import EpochResult
from megatron.hotpath.storage.sizes import format_size
from megatron.hotpath.storage.verdict import Verdict

_ENOUGH_AU = 90
_SHOWN_REASONS = 8
SERVER_CACHE = (
    "A cache in the storage server, its controller or a hypervisor is invisible from here. To "
    "check, watch the server's disk reads during a run, or use a dataset well above its memory."
)


def describe(outcome: Outcome, command: Sequence[str]) -> Document:
    """`command` repeats this run."""
    work, slowest = outcome.workload, outcome.worst_epoch
    reasons = _reasons(outcome)
    more = len(reasons) - _SHOWN_REASONS
    lines = [
        f"AU {outcome.au_percent:.1f}% ({outcome.verdict}); the worst is "
        f"{slowest.worst_rank_au_percent:.1f}%, on rank {slowest.worst_rank} in epoch "
        f"{slowest.epoch}. {_meaning(outcome)}",
        *(f"  {reason}" for reason in reasons[:_SHOWN_REASONS]),
        *([f"  and {more} more, in the JSON"] if more > 0 else []),
        f"Size: {against_memory(outcome.blend.size_bytes, outcome.memory_bytes)}.",
        SERVER_CACHE,
    ]
    return Document(
        title=(
            f"Storage benchmark: {counted(work.ranks, 'rank')}, {work.steps:,} "
            f"micro-batches of {work.compute_ms:.4g} ms in each epoch"
        ),
        summary="\n".join(lines),
        tables=[_epoch_table(outcome.epochs)],
        warnings=_warnings(outcome),
        next_command=_next_command(outcome, command),
        data={
            "verdict": outcome.verdict,
            "reasons": reasons,
            "au_percent": outcome.au_percent,
            "worst_rank_au_percent": slowest.worst_rank_au_percent,
            "server_cache": SERVER_CACHE,
            "dataset_bytes": outcome.blend.size_bytes,
            "memory_bytes": outcome.memory_bytes,
            "recommend_random_reads": outcome.wants_random_reads,
            "dataset": outcome.blend,
            "workload": work,
            "epochs": outcome.epochs,
        },
    )


def describe_generated(prefix: str, size: int, memory: int) -> Document:
    return Document(
        title=f"Wrote {format_size(size)} of random tokens to {prefix}.bin and .idx",
        summary=f"Size: {against_memory(size, memory)}.",
        next_command=(
            f"hotpath storage --data-path {shlex.quote(prefix)} --seq-length 8192 "
            "--micro-batch-size 1 --compute-ms 100 --steps 300"
        ),
        data={"prefix": prefix, "dataset_bytes": size, "memory_bytes": memory},
    )


def _meaning(outcome: Outcome) -> str:
    if outcome.verdict == Verdict.CONTAMINATED:
        return "This measured memory, at least in part, and not storage."
    if outcome.verdict == Verdict.UNKNOWN:
        return "It could not be shown that this measured storage."
    if outcome.worst_epoch.worst_rank_au_percent >= _ENOUGH_AU:
        return f"Every rank reached {_ENOUGH_AU}%."
    return f"That is under {_ENOUGH_AU}%: the GPUs would wait for data."


def _reasons(outcome: Outcome) -> list[str]:
    if outcome.verdict == Verdict.COLD:
        seen = [node for epoch in outcome.epochs for node in epoch.nodes]
        most = format_size(max(node.resident_bytes_before or 0 for node in seen))
        return [f"checked on every node before every epoch: at most {most} was in the page cache"]
    where: dict[str, dict[int, list[int]]] = {}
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


def _warnings(outcome: Outcome) -> list[str]:
    work, warnings = outcome.workload, []
    if outcome.wants_random_reads:
        warnings.append(
            f"Read-ahead fetched {outcome.amplification:.0f} times the bytes asked for. Measure "
            "again with --hotpath-enable random-reads. If that is faster, and the dataset you "
            "train on is larger than memory, train with it too."
        )
    if outcome.blend.size_bytes < MEMORY_FACTOR * outcome.memory_bytes:
        warnings.append(
            "Within an epoch, read-ahead caches so small a dataset and serves later samples from "
            f"memory. To stand for a large one it needs {needed_size(outcome.memory_bytes)} "
            "(--generate), or --steps low enough that only a small part is fetched."
        )
    if any(epoch.bytes_fetched is None for epoch in outcome.epochs):
        warnings.append(
            "The kernel's count of fetched bytes could not be confirmed, and is left out."
        )
    if work.steps < 20 * work.num_workers:
        warnings.append(
            f"With only {work.steps} steps, the {2 * work.num_workers} batches fetched ahead "
            "during the first flatter the AU."
        )
    if (slept := max(epoch.compute_ms for epoch in outcome.epochs)) > 1.1 * work.compute_ms:
        warnings.append(
            f"The emulated compute took {slept:.3g} ms, not {work.compute_ms:.3g}, so storage had "
            "an easier task: the machine is busy, or that time is too short to sleep."
        )
    return warnings


def _next_command(outcome: Outcome, command: Sequence[str]) -> str:
    if outcome.verdict != Verdict.COLD and "--no-evict" in command:
        return shlex.join(word for word in command if word != "--no-evict")
    if outcome.wants_random_reads:
        return shlex.join([*command, "--hotpath-enable", "random-reads"])
    if outcome.verdict != Verdict.COLD:
        return (
            f"hotpath storage --data-path NEW_PREFIX --generate {needed_size(outcome.memory_bytes)}"
        )
    return "hotpath report RUN_DIR"

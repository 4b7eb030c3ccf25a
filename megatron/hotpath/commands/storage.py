"""hotpath storage: can this storage feed the GPUs, and is that figure more than the page cache?"""

import argparse
import dataclasses
import json
import os
import sys
import time
from pathlib import Path

from megatron.hotpath.base.errors import EXIT_CHECK_FAILED, UsageError
from megatron.hotpath.base.text import printable
from megatron.hotpath.reports import Document, show
from megatron.hotpath.reports.as_json import to_json
from megatron.hotpath.reports.views.storage import describe, describe_generated
from megatron.hotpath.storage import arguments
from megatron.hotpath.storage.benchmark import run_epochs
from megatron.hotpath.storage.cluster import Cluster, SharedError, name_nodes
from megatron.hotpath.storage.dataset import Blend, as_prefix, read_blend
from megatron.hotpath.storage.generate import generate
from megatron.hotpath.storage.machine import memory_bytes
from megatron.hotpath.storage.outcome import MEMORY_FACTOR, Outcome, against_memory, needed_size
from megatron.hotpath.storage.verdict import Verdict
from megatron.hotpath.storage.workload import Workload, recorded_compute_ms, steps_per_pass

add_arguments = arguments.add_arguments


def main(args: argparse.Namespace) -> int:
    cluster = Cluster()
    try:
        return _run(cluster, args)
    except SharedError as error:
        if cluster.rank == 0:
            print(f"hotpath storage: {printable(str(error))}", file=sys.stderr, flush=True)
        cluster.gather()  # torchrun kills every rank as soon as one fails
        return error.exit_code
    finally:
        cluster.close()


def _run(cluster: Cluster, args: argparse.Namespace) -> int:
    cluster.on_first(lambda: arguments.check(args))
    compute_ms = cluster.on_first(
        lambda: recorded_compute_ms(args.compute_from) if args.compute_from else args.compute_ms
    )
    memory = sum(cluster.on_leaders(memory_bytes))
    if args.generate:
        _check_size(args, args.generate, memory)
        prefix = cluster.on_first(lambda: as_prefix(args.data_path[0]))
        generate(cluster, prefix, args.generate)
        if compute_ms is None:
            _print(cluster, args, describe_generated(prefix, args.generate, memory))
            return 0

    blend = _agreed_blend(cluster, args.data_path)
    _check_size(args, blend.size_bytes, memory)
    workload = cluster.on_first(lambda: _workload(args, blend, compute_ms, cluster.size))
    epochs = []
    for epoch in run_epochs(
        cluster, blend, workload, args.epochs, evict=args.evict, cache_path=args.data_cache_path
    ):
        epochs.append(epoch)
        if cluster.rank == 0 and epoch.epoch < args.epochs:
            progress = f"Epoch {epoch.epoch} of {args.epochs}: AU {epoch.au_percent:.1f}%"
            print(f"{progress} ({epoch.verdict})", file=sys.stderr)

    outcome = Outcome(blend, workload, cluster.nodes, memory, epochs)
    document = describe(outcome, arguments.repeat(args, cluster.size))
    _print(cluster, args, _save(document, args.summary) if cluster.rank == 0 else document)
    return 0 if outcome.verdict == Verdict.COLD or args.allow_cached else EXIT_CHECK_FAILED


def _check_size(args: argparse.Namespace, size: int, memory: int) -> None:
    if args.strict and size < MEMORY_FACTOR * memory:
        raise SharedError(
            f"--strict: {against_memory(size, memory)}, and must be {MEMORY_FACTOR} times. "
            f"Write one with --generate {needed_size(memory)}, or lower the job's memory limit",
            EXIT_CHECK_FAILED,
        )


def _agreed_blend(cluster: Cluster, data_path: list[str]) -> Blend:
    blends = cluster.on_leaders(lambda: read_blend(data_path))

    def shape(blend: Blend) -> list[tuple[int, int]]:
        return [(source.tokens, source.token_bytes) for source in blend.sources]

    if odd := [node for node in cluster.nodes if shape(blends[node.index]) != shape(blends[0])]:
        message = f"the dataset on {name_nodes(odd)} differs in size from node 0's"
        raise SharedError(message, UsageError.exit_code)
    return blends[cluster.node.index]


def _workload(args: argparse.Namespace, blend: Blend, compute_ms: float, ranks: int) -> Workload:
    steps = steps_per_pass(blend, args.seq_length, args.micro_batch_size * ranks)
    return Workload(
        seq_length=args.seq_length,
        micro_batch_size=args.micro_batch_size,
        compute_ms=compute_ms,
        ranks=ranks,
        steps=min(steps, args.steps or steps),
        num_workers=args.num_workers,
        mmap=args.mmap,
        random_reads=args.hotpath_enable is not None,
    )


def _save(document: Document, path: Path | None) -> Document:
    """A summary that cannot be written must not cost the results of a long run."""
    path = path or Path(f"hotpath-storage-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.json")
    saved = dataclasses.replace(
        document,
        summary=f"{document.summary}\nSaved in {path}.",
        data={**document.data, "summary_file": path},
    )
    try:
        path.write_text(json.dumps(to_json(saved), indent=2) + "\n")
    except OSError as error:
        warning = f"Could not write {path}: {error.strerror}."
        return dataclasses.replace(document, warnings=[*document.warnings, warning])
    return saved


def _print(cluster: Cluster, args: argparse.Namespace, document: Document) -> None:
    if cluster.rank == 0:
        show(document, as_json=args.json)
        sys.stdout.flush()
    cluster.gather()

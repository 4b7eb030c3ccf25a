"""`hotpath storage`: measure whether storage, and not the page cache, can feed the GPUs."""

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
from megatron.hotpath.reports.views.storage import (
    against_memory,
    describe,
    describe_generated,
    needed_size,
)
from megatron.hotpath.storage import arguments
from megatron.hotpath.storage.benchmark import run_epochs
from megatron.hotpath.storage.cluster import Cluster, SharedError, name_nodes
from megatron.hotpath.storage.dataset import Blend, as_prefix, read_blend
from megatron.hotpath.storage.evidence import CacheVerdict
from megatron.hotpath.storage.generate import generate
from megatron.hotpath.storage.machine import memory_bytes
from megatron.hotpath.storage.outcome import Outcome, SizeCheck
from megatron.hotpath.storage.workload import Workload, recorded_compute_ms, steps_per_pass

add_arguments = arguments.add_arguments


def main(args: argparse.Namespace) -> int:
    cluster = Cluster()
    try:
        return _run(cluster, args)
    except SharedError as error:
        if cluster.rank == 0:
            print(f"hotpath storage: {printable(str(error))}", file=sys.stderr, flush=True)
        cluster.gather()  # wait for the message: torchrun kills all ranks when one exits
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
        size = SizeCheck(args.generate, memory)
        _enforce_strict(args, size)
        prefix = cluster.on_first(lambda: as_prefix(args.data_path[0]))
        generate(cluster, prefix, args.generate)
        if compute_ms is None:
            _print(cluster, args, describe_generated(prefix, size))
            return 0

    blend = _read_blend_on_all_nodes(cluster, args.data_path)
    size = SizeCheck(blend.size_bytes, memory)
    _enforce_strict(args, size)
    workload = cluster.on_first(lambda: _workload(args, blend, compute_ms, cluster.size))
    epochs = []
    for epoch in run_epochs(
        cluster, blend, workload, args.epochs, evict=args.evict, cache_path=args.data_cache_path
    ):
        epochs.append(epoch)
        if cluster.rank == 0 and epoch.epoch < args.epochs:
            progress = f"Epoch {epoch.epoch} of {args.epochs}: AU {epoch.au_percent:.1f}%"
            print(f"{progress} ({epoch.verdict})", file=sys.stderr)

    outcome = Outcome(blend, workload, cluster.nodes, size, epochs, evicting=args.evict)
    document = describe(outcome, arguments.command_line(args, cluster.size))
    _print(cluster, args, _save(document, args.summary) if cluster.rank == 0 else document)
    return 0 if outcome.verdict == CacheVerdict.COLD or args.allow_cached else EXIT_CHECK_FAILED


def _enforce_strict(args: argparse.Namespace, size: SizeCheck) -> None:
    if args.strict and not size.large_enough:
        raise SharedError(
            f"--strict: {against_memory(size)}, and must be {size.FACTOR} times. "
            f"Write one with --generate {needed_size(size)}, or lower the job's memory limit",
            EXIT_CHECK_FAILED,
        )


def _read_blend_on_all_nodes(cluster: Cluster, data_path: list[str]) -> Blend:
    """Read the datasets' headers on every node, and fail if their sizes differ between nodes."""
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
    """Write the summary file, and return the document with a line that says where it is.

    A failure to write is only a warning, so that the results of a long run are still printed.
    """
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

"""Measure what read-ahead costs Megatron's loader, and how well `hotpath storage` measures.

    python tools/benchmarks/storage.py [--dir DIR] [--size 4GB]

It writes a dataset in DIR, evicts only that, and deletes it. Exits 3 if a target is missed.
"""

import argparse
import dataclasses
import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple
from unittest import mock

from megatron.hotpath.base.errors import EXIT_CHECK_FAILED
from megatron.hotpath.base.workers import call_in_child
from megatron.hotpath.reports import Document, Table, show
from megatron.hotpath.reports.document import Cell
from megatron.hotpath.storage import page_cache
from megatron.hotpath.storage.arguments import parse_size
from megatron.hotpath.storage.benchmark import run_epochs
from megatron.hotpath.storage.cluster import Cluster
from megatron.hotpath.storage.dataset import Blend, read_blend
from megatron.hotpath.storage.generate import generate
from megatron.hotpath.storage.timing import emulate
from megatron.hotpath.storage.workload import Workload, steps_per_pass

# Almost no compute, so that the loader sets the pace.
LOADER_BOUND = Workload(seq_length=8192, micro_batch_size=4, compute_ms=0.001, ranks=1, steps=60)
ROUNDS = 3


class Reader(NamedTuple):
    mmap: bool
    swaps: int  # how many of the swaps of random-reads are applied


READERS = {
    "stock": Reader(mmap=True, swaps=0),
    "MADV_RANDOM alone": Reader(mmap=True, swaps=1),
    "random-reads": Reader(mmap=True, swaps=2),
    "--no-mmap-bin-files": Reader(mmap=False, swaps=0),
}


class Cost(NamedTuple):
    seconds: float
    peak_megabytes: float  # of the whole process


def compare_readers(title: str, blend: Blend, steps: int, *, evict: bool = True) -> Table:
    from megatron.hotpath.job.patches.batch import random_reads  # brings in torch

    results: dict[str, list] = {name: [] for name in READERS}
    for _ in range(
        ROUNDS
    ):  # interleaved, so that other load on the machine slows all readers alike
        for name, (mmap, swaps) in READERS.items():
            work = dataclasses.replace(LOADER_BOUND, steps=steps, mmap=mmap, random_reads=swaps > 0)
            patch = dataclasses.replace(random_reads.PATCH, swaps=random_reads.PATCH.swaps[:swaps])
            with mock.patch.object(random_reads, "PATCH", patch):
                results[name] += run_epochs(Cluster(), blend, work, 1, evict=evict)
    speed = {name: median(e.samples_per_second for e in results[name]) for name in READERS}
    rows: list[list[Cell]] = []
    for name, epochs in results.items():
        ratios = [e.amplification for e in epochs if e.amplification is not None]
        verdicts = ", ".join(sorted({e.verdict for e in epochs}))
        ratio = median(ratios) if ratios else None
        rows.append([name, verdicts, ratio, round(speed[name]), speed[name] / speed["stock"]])
    columns = ["Reader", "Verdict", "Fetched / asked", "Samples/s", "x stock"]
    index_mb = Path(blend.files[1]).stat().st_size / 1e6
    asked_mb = results["stock"][0].bytes_asked / 1e6
    note = f"Asked: {asked_mb:.1f} MB. Fetched includes reads of the {index_mb:.1f} MB .idx."
    return Table(title, columns, rows, note)


def loader_tables(directory: Path, size: int) -> Iterator[Table]:
    def dataset(name: str, size: int) -> Blend:
        generate(Cluster(), str(directory / name), size)
        return read_blend([str(directory / name)])

    yield compare_readers("Cold, a small part of a large dataset", dataset("large", size), 60)
    small = dataset("small", 16 << 20)
    steps = steps_per_pass(small, LOADER_BOUND.seq_length, LOADER_BOUND.micro_batch_size)
    yield compare_readers("Cold, a whole pass over a dataset that fits in memory", small, steps)
    Path(small.files[0]).read_bytes()
    yield compare_readers("The same, already cached", small, steps, evict=False)


def residency_cost(path: Path, stacked: bool) -> Cost:
    """Measure what it costs to ask how much of a file is cached."""
    started = time.perf_counter()
    page_cache.resident_bytes(str(path), stacked=stacked)
    seconds = time.perf_counter() - started
    return Cost(seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3)


def au_error(delay_ms: float, compute_ms: float) -> float:
    """Return the error in the measured AU, in points, for a loader with a known delay."""

    def batches() -> Iterator[None]:
        for _ in range(30):
            time.sleep(delay_ms / 1000)
            yield None

    expected = 100 * compute_ms / (compute_ms + delay_ms)
    return abs(emulate(batches(), compute_ms, lambda _: 0).au_percent - expected)


def targets(directory: Path) -> list[tuple[str, float, float]]:
    """Return a row for each target: its name, the measured value and the limit."""
    sparse = directory / "sparse"
    with open(sparse, "wb") as file:
        file.truncate(10**12)
    rows = []
    for name, stacked in (("as on a plain mount", False), ("by mincore alone", True)):
        seconds, megabytes = call_in_child(partial(residency_cost, sparse, stacked))
        rows.append((f"Residency of 1 TB, {name}: seconds", seconds, 10.0))
        rows.append((f"Residency of 1 TB, {name}: MB", megabytes, 200.0))
    error = max(au_error(delay, 20) for delay in (2, 20))
    return [*rows, ("AU against a known delay: points off", error, 3.0)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dir", default=".", help="on the storage to measure")
    parser.add_argument("--size", type=parse_size, default="4GB", help="of the large dataset")
    parser.add_argument("--json", action="store_true", help="print JSON alone")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="benchmark-storage-", dir=args.dir) as name:
        rows = targets(Path(name))  # first, or Megatron's import would count in their memory
        tables = [Table("Targets", ["What", "Measured", "At most"], rows)]
        tables += loader_tables(Path(name), args.size)
    document = Document(
        title=f"Megatron's loader: 8,192 tokens a sample, 2 workers, median of {ROUNDS}",
        tables=tables,
        next_command="hotpath storage --help",
        data={"tables": tables},
    )
    show(document, as_json=args.json)
    return 0 if all(measured <= limit for _, measured, limit in rows) else EXIT_CHECK_FAILED


if __name__ == "__main__":
    sys.exit(main())

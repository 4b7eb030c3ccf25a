"""What read-ahead costs Megatron's loader, and whether `hotpath storage` measures well.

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
from unittest import mock

from megatron.hotpath.base.errors import EXIT_CHECK_FAILED
from megatron.hotpath.base.workers import call_in_child
from megatron.hotpath.reports import Document, Table, show
from megatron.hotpath.reports.document import Cell
from megatron.hotpath.storage import page_cache
from megatron.hotpath.storage.benchmark import run_epochs
from megatron.hotpath.storage.cluster import Cluster
from megatron.hotpath.storage.dataset import Blend, read_blend
from megatron.hotpath.storage.generate import generate
from megatron.hotpath.storage.sizes import parse_size
from megatron.hotpath.storage.timing import emulate
from megatron.hotpath.storage.workload import Workload, steps_per_pass

# Next to no compute, so that the loader sets the pace.
FLAT_OUT = Workload(seq_length=8192, micro_batch_size=4, compute_ms=0.001, ranks=1, steps=60)
READERS = {
    "stock": (True, 0),
    "MADV_RANDOM alone": (True, 1),
    "random-reads": (True, 2),
    "--no-mmap-bin-files": (False, 0),
}  # name -> whether it maps, and how many of the patch's swaps it has
ROUNDS = 3


def compare_readers(title: str, blend: Blend, steps: int, *, evict: bool = True) -> Table:
    from megatron.hotpath.job.patches import random_reads  # brings in torch

    results: dict[str, list] = {name: [] for name in READERS}
    for _ in range(ROUNDS):  # interleaved, so that a busy spell falls on all
        for name, (mmap, swaps) in READERS.items():
            work = dataclasses.replace(FLAT_OUT, steps=steps, mmap=mmap, random_reads=swaps > 0)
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
    steps = steps_per_pass(small, FLAT_OUT.seq_length, FLAT_OUT.micro_batch_size)
    yield compare_readers("Cold, a whole pass over a dataset that fits in memory", small, steps)
    Path(small.files[0]).read_bytes()
    yield compare_readers("The same, already cached", small, steps, evict=False)


def residency_cost(path: Path, stacked: bool) -> tuple[float, float]:
    """Seconds, and the peak memory of the whole process in MB."""
    started = time.perf_counter()
    page_cache.resident_bytes(str(path), stacked=stacked)
    return time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


def au_error(delay_ms: float, compute_ms: float) -> float:
    def batches() -> Iterator[None]:
        for _ in range(30):
            time.sleep(delay_ms / 1000)
            yield None

    expected = 100 * compute_ms / (compute_ms + delay_ms)
    return abs(emulate(batches(), compute_ms, lambda _: 0).au_percent - expected)


def targets(directory: Path) -> list[tuple[str, float, float]]:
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
        rows = targets(Path(name))  # first: importing Megatron would count as their memory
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

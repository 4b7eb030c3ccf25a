"""The epochs: build the indices, evict and verify on every node, read, and look again."""

import secrets
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from megatron.hotpath.base.errors import UsageError
from megatron.hotpath.base.staging import removed_afterwards
from megatron.hotpath.base.workers import call_in_child
from megatron.hotpath.storage import page_cache
from megatron.hotpath.storage.cluster import Cluster
from megatron.hotpath.storage.dataset import Blend
from megatron.hotpath.storage.evidence import observe
from megatron.hotpath.storage.loader import Epoch, import_megatron
from megatron.hotpath.storage.results import EpochResult, judge_nodes, summarise
from megatron.hotpath.storage.workload import Workload


def run_epochs(
    cluster: Cluster,
    blend: Blend,
    workload: Workload,
    epochs: int,
    *,
    evict: bool = True,
    cache_path: Path | None = None,
) -> Iterator[EpochResult]:
    """Megatron's index files are under test only in `cache_path`: elsewhere may be a tmpfs."""
    # A directory of our own, so that a training job's cache is neither used nor evicted.
    name = cluster.on_first(lambda: f"hotpath-storage-{secrets.token_hex(8)}")
    scratch = (cache_path or Path(tempfile.gettempdir())) / name
    with removed_afterwards(scratch):
        cluster.on_leaders(lambda: _make_directory(scratch))
        cluster.on_all(import_megatron)
        calibrated = cluster.on_leaders(lambda: evict and _calibrate(blend))
        for number in range(1, epochs + 1):
            epoch = Epoch(blend, workload, number, scratch / str(number))
            yield _run_epoch(cluster, epoch, calibrated, evict, cache_path is not None)


def _run_epoch(
    cluster: Cluster, epoch: Epoch, calibrated: list[bool], evict: bool, with_indices: bool
) -> EpochResult:
    def files() -> list[str]:
        indices = sorted(epoch.index_dir.glob("*.npy")) if with_indices else []
        return [*epoch.blend.files, *map(str, indices)]

    # Where the directory is shared, the other leaders find rank 0's work in it.
    cluster.on_first(lambda: call_in_child(epoch.build_indices))
    cluster.on_leaders(lambda: call_in_child(epoch.build_indices) if cluster.rank else None)
    before = cluster.on_leaders(lambda: observe(files(), evict=evict))
    reads = cluster.on_all(lambda: call_in_child(lambda: epoch.read(cluster.rank)))
    after = cluster.on_leaders(lambda: observe(files(), evict=False))
    cluster.on_leaders(lambda: shutil.rmtree(epoch.index_dir, ignore_errors=True))

    states = list(zip(before, after, calibrated, strict=True))
    nodes = judge_nodes(cluster.nodes, states, reads, evicting=evict)
    timings = [timing for timing, _ in reads]
    return summarise(epoch.number, timings, nodes, epoch.workload.micro_batch_size)


def _make_directory(path: Path) -> None:
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot write index files in {path.parent}: {error.strerror}") from None


def _calibrate(blend: Blend) -> bool:
    """On the largest file of each filesystem."""
    by_size = sorted(blend.sources, key=lambda source: source.file_bytes)
    try:
        paths = [Path(source.prefix + ".bin") for source in by_size]
        largest = {path.stat().st_dev: path for path in paths}
        return all(page_cache.counter_sees_reads(str(path)) for path in largest.values())
    except OSError:
        return False  # the eviction will meet the same error, and record it

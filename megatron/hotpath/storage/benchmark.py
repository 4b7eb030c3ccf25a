"""Run the epochs. Each builds its indices, evicts the files, reads, and checks the page cache."""

import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from megatron.hotpath.base.errors import HotpathError, UsageError
from megatron.hotpath.base.staging import removed_afterwards
from megatron.hotpath.base.workers import call_in_child
from megatron.hotpath.storage import page_cache
from megatron.hotpath.storage.cluster import Cluster
from megatron.hotpath.storage.dataset import Blend
from megatron.hotpath.storage.evidence import observe
from megatron.hotpath.storage.loader import Epoch, import_megatron
from megatron.hotpath.storage.results import EpochResult, NodeCache, judge_nodes, summarise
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
    """Yield the result of each epoch. Every rank must call this.

    Megatron's index files are evicted and checked only if `cache_path` is given. Otherwise they go
    to the temporary folder, which may be a tmpfs.
    """
    # Use a new directory, so that a training job's cache is neither used nor evicted.
    name = cluster.on_first(lambda: f"hotpath-storage-{secrets.token_hex(8)}")
    scratch = (cache_path or Path(tempfile.gettempdir())) / name
    with removed_afterwards(scratch):
        cluster.on_leaders(lambda: _make_directory(scratch))
        cluster.on_all(import_megatron)
        calibrated = cluster.on_leaders(lambda: evict and _calibrate_counter(blend))
        for number in range(1, epochs + 1):
            epoch = Epoch(blend, workload, number, scratch / str(number))
            yield _run_epoch(cluster, epoch, calibrated, evict, cache_path is not None)


def _run_epoch(
    cluster: Cluster, epoch: Epoch, calibrated: list[bool], evict: bool, with_indices: bool
) -> EpochResult:
    def files() -> list[str]:
        indices = sorted(epoch.index_dir.glob("*.npy")) if with_indices else []
        return [*epoch.blend.files, *map(str, indices)]

    # Rank 0 builds first, so that the other nodes reuse its indices if the directory is shared.
    cluster.on_first(lambda: _in_child(epoch.build_indices))
    cluster.on_leaders(lambda: _in_child(epoch.build_indices) if cluster.rank else None)
    before = cluster.on_leaders(lambda: observe(files(), evict=evict))
    reads = cluster.on_all(lambda: _in_child(lambda: epoch.read(cluster.rank)))
    after = cluster.on_leaders(lambda: observe(files(), evict=False))
    cluster.on_leaders(lambda: shutil.rmtree(epoch.index_dir, ignore_errors=True))

    caches = list(map(NodeCache, before, after, calibrated))
    nodes = judge_nodes(cluster.nodes, caches, reads, evicting=evict)
    timings = [rank_reads.timing for rank_reads in reads]
    return summarise(epoch.number, timings, nodes, epoch.workload.micro_batch_size)


def _in_child[R](work: Callable[[], R]) -> R:
    """Call `work` in a child process, and turn any exception into a one-line `HotpathError`."""

    def one_line_errors() -> R:
        try:
            return work()
        except HotpathError:
            raise
        except Exception as error:
            # A DataLoader worker's error quotes its whole traceback, with the cause last.
            cause = str(error).strip().rpartition("\n")[2]
            raise HotpathError(f"{type(error).__name__}: {cause}") from None

    return call_in_child(one_line_errors)


def _make_directory(path: Path) -> None:
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot write index files in {path.parent}: {error.strerror}") from None


def _calibrate_counter(blend: Blend) -> bool:
    """Return whether the kernel counts a cold read of the largest file on each filesystem."""
    by_size = sorted(blend.sources, key=lambda source: source.file_bytes)
    try:
        paths = [Path(source.prefix + ".bin") for source in by_size]
        largest = {path.stat().st_dev: path for path in paths}
        return all(page_cache.counter_sees_reads(str(path)) for path in largest.values())
    except OSError:
        return False  # the eviction will meet the same error, and record it

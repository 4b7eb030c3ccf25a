"""Write a dataset of random 16-bit tokens, which storage can neither compress nor deduplicate."""

import contextlib
import os
import shutil
from pathlib import Path

import numpy as np

from megatron.hotpath.base.errors import UsageError
from megatron.hotpath.base.progress import byte_progress
from megatron.hotpath.base.staging import staged
from megatron.hotpath.base.text import format_size
from megatron.hotpath.base.workers import map_in_order, worker_count
from megatron.hotpath.storage.cluster import Cluster
from megatron.hotpath.storage.dataset import HEADER, MAGIC, UINT16, VERSION

SMALLEST = 64 * 1024
_BLOCK = 16 << 20
_DOCUMENT_TOKENS = 2048  # the mean
_MOST_DOCUMENTS = 1 << 26  # every rank holds an array this long, so documents grow instead
_MOST_WRITERS = 16  # on one node


def generate(cluster: Cluster, prefix: str, size: int) -> None:
    """Write a dataset of `size` bytes at `prefix`. Every rank must call this, and writes a part."""
    data, index = targets = [Path(prefix + ".bin"), Path(prefix + ".idx")]
    size += -size % 8
    documents = min(size // 2 // _DOCUMENT_TOKENS, _MOST_DOCUMENTS)
    with contextlib.ExitStack() as stack:

        def begin() -> Path:
            _refuse_existing(targets)
            if prefix.endswith("/") or os.path.isdir(prefix):
                # /scratch would become /scratch.bin, which is on another filesystem.
                example = os.path.join(prefix, "random")
                raise UsageError(f"{prefix} is a folder: give a prefix in it, such as {example}")
            _require_space(data, size + 20 * documents)
            stage = stack.enter_context(staged(targets))
            with open(stage / data.name, "wb") as file:
                file.truncate(size)
            _write_index(stage / index.name, size // 2, documents)
            return stage / data.name

        def finish() -> None:
            _refuse_existing(targets)  # hours may have passed
            stack.close()

        path = cluster.on_first(begin)
        cluster.on_leaders(lambda: _require_shared(path))
        cluster.on_all(lambda: _write_share(cluster, path, size))
        cluster.on_first(finish)


def _refuse_existing(targets: list[Path]) -> None:
    for target in targets:
        if os.path.lexists(target):
            raise UsageError(
                f"{target} exists: drop --generate to measure it, or name a new prefix"
            )


def _require_space(path: Path, needed: int) -> None:
    directory = next(parent for parent in path.absolute().parents if parent.exists())
    free = shutil.disk_usage(directory).free
    if needed > free:
        raise UsageError(
            f"the dataset needs {format_size(needed)}, and {directory} has {format_size(free)} free"
        )


def _require_shared(path: Path) -> None:
    if not path.exists():
        raise UsageError(
            f"for local disks, run --generate on each node alone: {path.parent.parent} "
            "is not the directory that node 0 sees"
        )


def _write_index(path: Path, tokens: int, documents: int) -> None:
    # Megatron's builder would keep Python lists, which take gigabytes for this many documents.
    mean = tokens // documents
    starts = np.arange(documents + 1, dtype="<i8") * mean
    starts[1:] -= np.random.default_rng(0).integers(0, mean - 1, documents, dtype=np.int32)
    starts[-1] = tokens
    with open(path, "wb") as file:
        file.write(HEADER.pack(MAGIC, VERSION, UINT16, documents, documents + 1))
        np.diff(starts).astype("<i4").tofile(file)
        (2 * starts[:-1]).tofile(file)
        np.arange(documents + 1, dtype="<i8").tofile(file)


def _write_share(cluster: Cluster, path: Path, size: int) -> None:
    # Each rank writes consecutive blocks, so that ranks do not contend for the filesystem's locks.
    blocks = range(0, size, _BLOCK)
    first, last = (len(blocks) * rank // cluster.size for rank in (cluster.rank, cluster.rank + 1))
    cores = worker_count(_MOST_WRITERS)
    writers = max(1, cores // len(cluster.node.ranks))

    def write_block(offset: int) -> int:
        words = np.random.PCG64().random_raw(min(_BLOCK, size - offset) // 8)
        with open(path, "r+b") as file:
            file.seek(offset)
            return file.write(words.data)

    with contextlib.ExitStack() as stack:
        written = map_in_order(write_block, blocks[first:last], writers)
        stack.callback(written.close)
        show = None if cluster.rank else stack.enter_context(byte_progress("Writing", size))
        done = 0
        for count in written:
            done += count
            if show:
                show(min(size, done * cluster.size))
    with open(path, "rb") as file:
        os.fsync(file.fileno())

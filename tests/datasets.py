"""Small Megatron datasets on a real disk, for the storage tests."""

import contextlib
import mmap

import numpy as np
import pytest

from megatron.hotpath.storage import page_cache
from megatron.hotpath.storage.machine import mounts_of


def write_dataset(prefix, documents=400, dtype=np.uint16):
    """Through Megatron's builder: about 2,000 tokens a document."""
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    prefix.parent.mkdir(exist_ok=True)
    random = np.random.default_rng(0)
    builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype=dtype)
    for length in random.integers(1, 4000, documents).tolist():
        builder.add_document(random.integers(0, 60000, length), [length])
    builder.finalize(f"{prefix}.idx")
    return prefix


def require_disk(directory):
    probe = directory / "probe"
    probe.write_bytes(np.random.bytes(1 << 20))
    (mount,) = mounts_of([str(probe)])
    if mount.in_memory or mount.has_own_cache or not page_cache.counter_sees_reads(str(probe)):
        pytest.skip(f"needs TMPDIR on a disk whose reads the kernel counts, not on {mount.type}")
    probe.unlink()


@contextlib.contextmanager
def mapped(path):
    """Hold every page of a file, as a running job would."""
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapping:
        mapping[:: mmap.PAGESIZE]
        yield

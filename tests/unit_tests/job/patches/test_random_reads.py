"""Each side runs in a child, where Megatron's mappings end with it."""

from pathlib import Path

import pytest

from megatron.hotpath.base.workers import call_in_child
from megatron.hotpath.engine import Engine
from megatron.hotpath.job.patches.batch.random_reads import PATCH
from megatron.hotpath.storage.dataset import read_blend
from megatron.hotpath.storage.loader import Epoch, import_megatron
from megatron.hotpath.storage.workload import Workload
from tests.datasets import write_dataset

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def advised_random(path):
    """From the kernel's own list of this process's mappings."""
    entry = Path("/proc/self/smaps").read_text().partition(path)[2]
    return "rr" in entry.partition("VmFlags:")[2].splitlines()[0].split()


def test_batches_are_stock_megatrons(tmp_path):
    import_megatron()
    from torch.utils.data import DataLoader

    first, second = (str(write_dataset(tmp_path / name, 40)) for name in "ab")
    blend = read_blend(["1", first, "2", second])
    epoch = Epoch(blend, Workload(1024, 4, 1, ranks=1, steps=50), 1, tmp_path / "indices")

    def read(patches):
        Engine(patches, {}).install()
        dataset = epoch.dataset()
        loader = DataLoader(dataset, batch_size=4, num_workers=1)
        batches = [{key: value.tolist() for key, value in batch.items()} for batch in loader]
        return batches, advised_random(first + ".bin")

    stock, stock_advised = call_in_child(lambda: read([]))
    patched, patched_advised = call_in_child(lambda: read([PATCH]))
    assert (stock_advised, patched_advised) == (False, True)
    assert len(stock) >= 50
    assert patched == stock


def test_reads_at_the_edges_of_the_file(tmp_path):
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    prefix = str(write_dataset(tmp_path / "a", 5))

    def read(patches):
        Engine(patches, {}).install()
        dataset = IndexedDataset(prefix)
        parts = [dataset[0], dataset[4], dataset.get(4, len(dataset[4])), *dataset[1:4]]
        return [part.tolist() for part in parts]

    assert call_in_child(lambda: read([PATCH])) == call_in_child(lambda: read([]))

import errno
import os

import pytest

from megatron.hotpath.base.workers import call_in_child
from megatron.hotpath.storage import page_cache
from megatron.hotpath.storage.evidence import observe
from megatron.hotpath.storage.machine import Mount, mounts_of
from tests.datasets import mapped, require_disk

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

SIZE = (1 << 20) + 1


@pytest.fixture
def path(tmp_path):
    require_disk(tmp_path)
    (tmp_path / "file").write_bytes(os.urandom(SIZE))
    return str(tmp_path / "file")


@pytest.mark.parametrize("stacked", [False, True], ids=["as-mounted", "mincore"])
def test_fresh_data_is_evicted_but_mapped_data_is_not(path, stacked):
    stacked = stacked or mounts_of([path])[0].stacked
    assert page_cache.resident_bytes(path, stacked=stacked) == SIZE
    page_cache.evict(path)
    assert page_cache.resident_bytes(path, stacked=stacked) == 0
    with mapped(path):
        page_cache.evict(path)
        assert page_cache.resident_bytes(path, stacked=stacked) == SIZE


def test_mincore_reaches_past_its_first_window(path):
    with open(path, "r+b") as file:
        file.seek(3 << 30)
        file.write(os.urandom(SIZE))
    assert 2 * SIZE <= page_cache.resident_bytes(path, stacked=True) < 8 * SIZE
    assert "is sparse" in observe([path], evict=True).doubts[0]


def test_mincore_is_not_believed_about_another_users_file():
    def ask():
        if os.geteuid() == 0:
            os.setuid(65534)
        return page_cache.resident_bytes("/etc/passwd", stacked=True)

    assert call_in_child(ask) is None


def test_a_failed_eviction_is_recorded(path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(os, "posix_fadvise", refuse)
    state = observe([path], evict=True)
    assert state.eviction_errors == [f"could not evict {path}: Input/output error"]
    assert state.resident_bytes == SIZE


def test_a_counter_that_misses_reads_fails_calibration(path, monkeypatch):
    assert page_cache.counter_sees_reads(path)
    monkeypatch.setattr(page_cache, "fetched_bytes", lambda: 0)
    assert not page_cache.counter_sees_reads(path)


@pytest.mark.parametrize(
    "mount", [Mount("zfs"), Mount("gpfs"), Mount("fuse.s3fs"), Mount("nfs4", ("rw", "fsc"))]
)
def test_a_filesystem_with_its_own_cache_is_doubted(path, monkeypatch, mount):
    assert not observe([path], evict=True).doubts
    monkeypatch.setattr("megatron.hotpath.storage.evidence.mounts_of", lambda _: [mount])
    assert mount.type in observe([path], evict=True).doubts[0]

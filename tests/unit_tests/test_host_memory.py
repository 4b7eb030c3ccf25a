"""What counts as host memory: under each kind of cgroup, in a mapped file and in a fork."""

import mmap
import multiprocessing

import pytest

from megatron.hotpath.base import host_memory
from megatron.hotpath.job.step import host_gauge
from tests import cgroups
from tests.cgroups import GIB

MIB = 2**20
V1 = {
    "memory/memory.limit_in_bytes": 6 * GIB,
    "memory/memory.usage_in_bytes": 5 * GIB,
    "memory/memory.stat": f"active_file 7\ntotal_inactive_file {GIB}\ntotal_active_file {GIB}",
}
NODE = (24 * GIB, 64 * GIB, False)


@pytest.fixture
def gauge(monkeypatch, tmp_path):
    made = []

    def make(**how):
        monkeypatch.setattr(host_gauge, "ROOT", cgroups.write(tmp_path, **how))
        made.append(host_gauge.Gauge())
        return made[-1]

    yield make
    for each in made:
        each.close()


@pytest.mark.parametrize(
    ("how", "limit"),
    [
        ({}, (3 * GIB, 8 * GIB, True)),
        ({"files": V1, "membership": "4:memory:/docker/abc\n0::/\n"}, (3 * GIB, 6 * GIB, True)),
        ({"files": V1 | {"memory/memory.limit_in_bytes": 2**63 - 4096}}, NODE),
        ({"files": {"job/memory.max": 8 * GIB}}, NODE),
        ({"membership": "nonsense"}, NODE),
    ],
    ids=["a parent's limit", "a container of version 1", "no limit", "no usage", "no cgroup"],
)
def test_the_tightest_limit_leaves_out_the_page_cache(gauge, how, limit):
    assert gauge(**how).sample().limit == limit


def test_only_recent_kills_count(tmp_path, monkeypatch):
    path, now = tmp_path / "memory.events", 0
    monkeypatch.setattr(host_memory.time, "monotonic", lambda: now)
    counter, seen = host_memory.KillCounter(str(path)), []
    for now, kills in [(0, 5), (10, 6), (30, 6), (200, 6)]:  # noqa: B007
        path.write_text(f"oom_kill_disable 0\nunder_oom 0\noom_kill {kills}\n")
        seen.append(counter.recent())
    assert seen == [0, 1, 1, 0]


def test_reading_a_mapped_dataset_takes_no_memory(gauge, tmp_path):
    with open(tmp_path / "data", "w+b") as file:
        file.truncate(64 * MIB)
        data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    before = (own := gauge()).sample().own
    assert not any(data[at] for at in range(0, len(data), 4096))
    assert own.sample().own - before < 16 * MIB
    kept = b"x" * (64 * MIB)
    assert own.sample().own - before == pytest.approx(len(kept), rel=0.25)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_worker_counts_with_the_pages_that_it_has_copied(gauge):
    table, (ours, theirs) = bytearray(b"x" * (128 * MIB)), multiprocessing.Pipe()

    def work():
        theirs.send("started")
        theirs.recv()
        table[::4096] = bytes(len(table) // 4096)
        theirs.send("copied")
        theirs.recv()

    (worker := multiprocessing.get_context("fork").Process(target=work, daemon=True)).start()
    ours.recv()
    before = gauge().sample().workers
    ours.send("go on")
    ours.recv()
    after = gauge().sample().workers
    ours.send("end")
    worker.join()
    assert after - before == pytest.approx(len(table), rel=0.25)

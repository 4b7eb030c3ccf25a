"""The arithmetic and the judgement, on given measurements."""

import argparse
from collections import Counter

import psutil
import pytest

from megatron.hotpath.reports.views.storage import describe
from megatron.hotpath.storage import timing
from megatron.hotpath.storage.arguments import parse_size
from megatron.hotpath.storage.cluster import Node
from megatron.hotpath.storage.dataset import Blend
from megatron.hotpath.storage.evidence import CacheState, Evidence, judge
from megatron.hotpath.storage.machine import memory_bytes
from megatron.hotpath.storage.outcome import Caveat, NextStep, Outcome, SizeCheck
from megatron.hotpath.storage.results import judge_nodes, summarise
from megatron.hotpath.storage.timing import RankReads, Timing, emulate, percentiles_ms
from megatron.hotpath.storage.workload import Workload

EMPTY, FULL = CacheState(0), CacheState(1000)


def test_au_and_latency_for_a_loader_with_known_delays(monkeypatch):
    class Clock:
        now = 0.0

        def perf_counter(self):
            return self.now

        def sleep(self, seconds):
            self.now += seconds

    clock = Clock()
    monkeypatch.setattr(timing, "time", clock)

    def batches():
        for delay in [60.0] + [0.01] * 95 + [0.21] * 5:  # the first is start-up
            clock.sleep(delay)
            yield 7

    result = emulate(batches(), 80, lambda size: size)
    assert (result.steps, result.bytes_asked) == (100, 707)
    assert result.au_percent == pytest.approx(100 * 8 / (8 + 2))
    expected = {"p50": 10, "p90": 10, "p99": 210, "max": 210}
    assert percentiles_ms([result, result]) == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize(
    ("evidence", "verdict", "words", "counter_is_reliable"),
    [
        (Evidence(EMPTY, FULL, True, 100, 1000), "cold", "", True),
        (Evidence(EMPTY, FULL, False, 100, 0), "cold", "", False),
        (Evidence(EMPTY, FULL, True, 100, 200), "contaminated", "another process", True),
        (Evidence(EMPTY, FULL, True, 9000, 1000), "contaminated", "repeat", True),
        (Evidence(EMPTY, EMPTY, False, 100, 0), "unknown", "did not show", False),
        (Evidence(CacheState(0, [], [], ["EIO"]), FULL, True, 100, 1000), "unknown", "EIO", True),
        (Evidence(CacheState(9, ["hot"], ["hm"]), FULL, False, 9, 0), "contaminated", "hot", False),
    ],
    ids=["cold", "blind-counter", "neighbour", "repeats", "no-page-cache", "error", "both"],
)
def test_verdict(evidence, verdict, words, counter_is_reliable):
    found, reasons = judge(evidence)
    assert (found, evidence.counter_is_reliable) == (verdict, counter_is_reliable)
    assert words in reasons[0] if words else not reasons


def test_one_slow_rank_and_one_blind_node_are_not_averaged_away():
    nodes = [Node(0, "a", "kernel a", (0, 1)), Node(1, "b", "kernel b", (2,))]
    timings = [Timing(10, 1.0, wait, Counter({0: 10}), 100) for wait in (0.0, 3.0, 0.0)]
    states = [(EMPTY, FULL, True), (CacheState(None, [], ["unseen"]), CacheState(None), False)]
    reads = list(map(RankReads, timings, (500, 500, 0)))
    epoch = summarise(1, timings, judge_nodes(nodes, states, reads, evicting=True), 2)
    assert (epoch.au_percent, epoch.worst_rank, epoch.worst_rank_au_percent) == (75, 1, 25)
    assert (epoch.samples_per_second, epoch.verdict, epoch.amplification) == (15, "unknown", None)
    assert [(n.evicted, n.bytes_fetched) for n in epoch.nodes] == [(True, 1000), (False, None)]


def outcome(wait_s=0.0, fetched=1000, before=EMPTY, evicting=True, steps=100, dataset_bytes=50):
    """One rank that computed for 1 s and asked for 1,000 bytes, on a node of 10 bytes of memory."""
    nodes, timings = [Node(0, "a", "kernel", (0,))], [Timing(100, 1.0, wait_s, Counter([0]), 1000)]
    reads = [RankReads(timings[0], fetched)]
    epoch = summarise(
        1, timings, judge_nodes(nodes, [(before, FULL, True)], reads, evicting=evicting), 1
    )
    work = Workload(8, 1, compute_ms=10, ranks=1, steps=steps)
    return Outcome(Blend((), None), work, nodes, SizeCheck(dataset_bytes, 10), [epoch], evicting)


CACHED = CacheState(1000, ["cached"])


@pytest.mark.parametrize(
    ("result", "feeds_gpus", "caveats", "next_step"),
    [
        (outcome(wait_s=0.11), True, [], NextStep.DONE),
        (outcome(wait_s=0.12), False, [], NextStep.DONE),
        (outcome(fetched=4000), True, [Caveat.AMPLIFIED], NextStep.TRY_RANDOM_READS),
        (outcome(dataset_bytes=49), True, [Caveat.SMALL_DATASET], NextStep.DONE),
        (outcome(steps=39), True, [Caveat.FEW_STEPS], NextStep.DONE),
        (outcome(before=CACHED, evicting=False), None, [], NextStep.EVICT),
        (outcome(before=CACHED), None, [], NextStep.GENERATE_DATASET),
    ],
)
def test_the_conclusions_are_fields_that_the_view_words(result, feeds_gpus, caveats, next_step):
    assert (result.feeds_gpus, result.caveats, result.next_step) == (feeds_gpus, caveats, next_step)
    document = describe(result, ["hotpath", "storage"])
    assert (document.data["feeds_gpus"], len(document.warnings)) == (feeds_gpus, len(caveats))


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/job/step", {"job/memory.max": "4096", "job/step/memory.max": "max"}, 4096),
        ("0::/job", {"job/memory.max": "8192", "job/memory.high": "4096"}, 4096),
        ("4:cpu,memory:/docker/id\n0::/", {"memory/memory.limit_in_bytes": "4096"}, 4096),
        ("4:memory:/a", {"memory/a/memory.limit_in_bytes": str(2**63 - 4096)}, None),
    ],
    ids=["slurm", "high", "container-v1", "unlimited"],
)
def test_memory_respects_cgroups(tmp_path, membership, files, expected):
    texts = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (texts | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert memory_bytes(tmp_path) == (expected or psutil.virtual_memory().total)


def test_sizes():
    sizes = {"2TB": 2 * 10**12, "1.5 gib": 3 << 29, "4G": 4 << 30, "100": 100}
    assert {text: parse_size(text) for text in sizes} == sizes
    for text in ("", "-1GB", "1,5GB", "GB", "1XB"):
        with pytest.raises(argparse.ArgumentTypeError):
            parse_size(text)

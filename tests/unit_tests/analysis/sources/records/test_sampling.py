"""A sample of a long record gives the answers that the whole record gives."""

import random

import pytest

from megatron.hotpath.analysis.results.compare import compare
from megatron.hotpath.analysis.results.report import analyze_record
from megatron.hotpath.analysis.sources.records import files, reader
from tests import records
from tests.records import both, on

STEPS, READ, ALL = range(1, 2401), 150, range(8)


def now_and_then(count, **extra):
    """A fault of any one rank, in steps with no period."""
    dice = random.Random(count)
    hit = {(dice.randrange(4), step) for step in dice.sample(STEPS, count)}
    return lambda rank, step: extra if (rank, step) in hit else {}


FAULTS = {
    "healthy": (on([]), []),
    "a straggler": (on([2], forward=80), ["straggler"]),
    "a straggler for a while": (on([1], range(900, 1000), backward=500), ["straggler"]),
    "a rank that stalls seldom": (on([3], [200, 777, 1500, 1901], other=20_000), ["straggler"]),
    "too seldom to matter": (on([3], [200, 777, 1500, 1901], other=400), []),
    "rare long saves": (on(ALL, STEPS[799::800], checkpoint=60_000), ["checkpoint"]),
    "a short period": (on(ALL, STEPS[9::10], logging=300), ["periodic_stall"]),
    "a long period": (on(ALL, STEPS[499::500], logging=15_000), ["periodic_stall"]),
    "a jump": (on(ALL, range(1733, 9999), backward=100), ["slowdown"]),
    "a ramp": (lambda rank, step: {"forward": step / 10}, ["slowdown"]),
    "collections": (now_and_then(150, gc=400, gc_pauses=1), ["gc"]),
    "late batches": (now_and_then(12, data=9000), ["data_wait"]),
    "retries that cost nothing": (on([1], [700, 1500, 1900], allocator_retries=1), ["allocator"]),
    "a leak": (
        lambda rank, step: {"host_bytes": 2**30 + (rank == 1) * step * 2**20},
        ["host_memory_growth"],
    ),
    "several": (
        both(
            on([2], forward=80),
            on(ALL, STEPS[599::600], checkpoint=30_000),
            on(ALL, STEPS[99::100], evaluation=5000),
            now_and_then(150, gc=600, gc_pauses=1),
        ),
        ["straggler", "checkpoint", "gc"],
    ),
}


@pytest.fixture
def whole_and_sampled(monkeypatch):
    def read(function, *args, **options):
        whole = function(*args, **options)
        with monkeypatch.context() as patch:
            patch.setattr(files, "MOST_BYTES_READ", 0)
            patch.setattr(files, "FEWEST_STEPS_READ", READ)
            return whole, function(*args, **options)

    return read


def assert_alike(whole, sampled):
    assert [(f.cause, f.ranks) for f in sampled.findings] == [
        (f.cause, f.ranks) for f in whole.findings
    ]
    costs = [[f.ms_per_step or 0 for f in each.findings] for each in (sampled, whole)]
    assert costs[0] == pytest.approx(costs[1], rel=0.05)
    assert (sampled.verdict, sampled.warnings) == (whole.verdict, whole.warnings)
    a, b = sampled.figures, whole.figures
    assert (a.steps, a.ranks, a.attempts, a.goodput) == (b.steps, b.ranks, b.attempts, b.goodput)
    assert a.budget.mean_step_ms == pytest.approx(b.budget.mean_step_ms, rel=0.002)
    assert a.budget.ms["ideal"] == pytest.approx(b.budget.ms["ideal"], rel=0.01)


@pytest.mark.parametrize("name", FAULTS)
def test_a_sample_gives_the_same_findings(tmp_path, whole_and_sampled, name):
    fault, causes = FAULTS[name]
    records.write(tmp_path, fault, steps=STEPS, microbatches=2)
    whole, sampled = whole_and_sampled(analyze_record, tmp_path)
    assert sorted(finding.cause for finding in sampled.findings) == sorted(causes)
    assert len(sampled.figures.steps_read) < 2 * READ
    assert_alike(whole, sampled)
    if causes in (["periodic_stall"], ["slowdown"]) and name != "a ramp":  # the period, or the step
        assert sampled.findings[0].evidence.split()[:5] == whole.findings[0].evidence.split()[:5]


@pytest.mark.parametrize("seed", range(3))
def test_noise_blames_none_of_a_stragglers_peers(tmp_path, whole_and_sampled, seed):
    records.write(tmp_path, on([2], forward=70), steps=STEPS, microbatches=1, noise=0.05, seed=seed)
    for result in whole_and_sampled(analyze_record, tmp_path):
        assert [each.ranks for each in result.findings if each.cause == "straggler"] == [[2]]


@pytest.mark.parametrize("options", [{}, {"attempt": 1}, {"window": range(700, 1500)}])
def test_attempts_and_windows_are_sampled_too(tmp_path, whole_and_sampled, options):
    watched = on([3], [1200, 1201], watched=1, other=5000)
    records.write(tmp_path, on([1], forward=200), steps=range(1, 1001), microbatches=1)
    records.write(tmp_path, watched, steps=range(801, 1801), microbatches=1, time=5000)
    assert_alike(*whole_and_sampled(analyze_record, tmp_path, **options))


def test_the_largest_file_may_lack_most_steps(tmp_path, whole_and_sampled):
    records.write(tmp_path, on([2], range(600, 1001), forward=200), steps=range(1, 1001))
    lines = (path := tmp_path / "rank-00000.jsonl").read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join(lines[:400]) + bytes(900_000))
    whole, sampled = whole_and_sampled(analyze_record, tmp_path)
    assert [finding.ranks for finding in sampled.findings] == [[2]]
    assert_alike(whole, sampled)


def test_a_short_window_of_a_long_record_is_read_in_full(tmp_path, whole_and_sampled):
    records.write(tmp_path, on([2], forward=80), steps=range(1, 501))
    whole, window = whole_and_sampled(analyze_record, tmp_path, range(300, 400))
    assert window.findings == whole.findings != []


def test_a_comparison_counts_rare_steps_as_rare(tmp_path, whole_and_sampled):
    steps = range(1, 1201)
    records.write(tmp_path / "a", steps=steps, microbatches=1)
    records.write(tmp_path / "b", on(ALL, steps[99::100], other=5000), steps=steps, microbatches=1)
    whole, sampled = whole_and_sampled(
        lambda: compare(*(reader.load_run(tmp_path / name) for name in "ab"))
    )
    assert sampled.step.change_ms == pytest.approx(whole.step.change_ms, rel=0.01)
    assert whole.step.change_ms == pytest.approx(50, rel=0.02)

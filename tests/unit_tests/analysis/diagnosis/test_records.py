import random

import pytest

from megatron.hotpath.analysis.diagnosis.diagnose import diagnose
from megatron.hotpath.analysis.sources.records.reader import load_run
from tests.records import both, on, write

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

ALL = [0, 1, 2, 3]
FIFTH = range(5, 99, 5)  # 8 of the 40 steps after warm-up
LATE = range(23, 99)  # the last 20
MB = 1 << 20


def judge(folder, *args, **kwargs):
    run = load_run(write(folder, *args, **kwargs))
    diagnosis = diagnose(run)
    assert sum(diagnosis.budget.ms.values()) == pytest.approx(run.total_ms.mean(), rel=1e-4)
    return diagnosis


def found(folder, *args, **kwargs):
    return [(f.cause, f.ranks, f.ms_per_step) for f in judge(folder, *args, **kwargs).findings]


def mean_step(folder, *args, **kwargs):
    return load_run(write(folder, *args, **kwargs)).total_ms.mean()


def about(ms):
    return pytest.approx(ms, rel=0.1)


def by_chance(most):
    return lambda rank, step: {"forward": most * random.Random(100 * rank + step).random()}


CASES = {
    "steady straggler": (on([2], backward=60), "straggler", [2], 60),
    "straggler now and then": (on([2], FIFTH, forward=200), "straggler", [2], 40),
    "most ranks slow": (on([0, 1, 3], backward=60), "straggler", [0, 1, 3], 60),
    "two ranks slow, one after the other": (
        both(on([0], range(3, 23), forward=90), on([1], LATE, forward=90)),
        *("straggler", [0, 1], 90),
    ),
    "a straggler from mid-run": (on([1], LATE, forward=300), "straggler", [1], 150),
    "each rank in turn": (lambda r, s: {"forward": 300 * (s % 4 == r)}, "uneven_work", [], 225),
    "each for a while": (
        lambda r, s: {"forward": 300 * ((s - 3) // 10 == r)},
        "uneven_work",
        [],
        225,
    ),
    "sequence lengths": (by_chance(600), "uneven_work", [], 180),
    "gc on one rank": (on([1], FIFTH, gc=250), "gc", [1], 50),
    "gc on each rank in turn": (lambda r, s: {"gc": 80 * (s % 4 == r)}, "gc", ALL, 80),
    "one slow loader": (on([3], data=70), "data_wait", [3], 70),
    "all loaders slow": (on(ALL, data=200), "data_wait", ALL, 200),
    "each loader in turn": (lambda r, s: {"data": 200 * (s % 4 == r)}, "data_wait", ALL, 200),
    "bulk reads": (on([1], backward=50, read_bytes=90 * MB), "file_io", [1], 50),
    "one small, slow read": (on([1], backward=50, read_calls=2), "file_io", [1], 50),
    "reads through a map": (on([1], forward=50, major_faults=30), "file_io", [1], 50),
    "stat on one rank": (on([1], forward=100, kernel_us=40_000), "file_io", [1], 100),
    "all read, now and then": (on(ALL, FIFTH, other=100, read_bytes=9 * MB), "file_io", ALL, 20),
    "all read, always": (on(ALL, read_bytes=90 * MB, kernel_us=40_000), "file_io", ALL, 40),
    "all write and sync": (on(ALL, other=400, kernel_us=60_000), "file_io", ALL, 390),
    "retries": (on([0], FIFTH, forward=150, allocator_retries=1), "allocator", [0], 30),
    "retries on all": (on(ALL, FIFTH, forward=150, allocator_retries=1), "allocator", ALL, 30),
    "a busy core": (on([1], forward=90, cpu_wait_us=90_000), "cpu_contention", [1], 90),
    "a straggler that queues least": (
        both(on([1], forward=160), on([0, 2, 3], cpu_wait_us=99_000), on([1], cpu_wait_us=80_000)),
        *("straggler", [1], 160),
    ),
    "a slow network": (on(ALL, grad_sync=300), "exposed_comm", ALL, 300),
    "checkpoints": (on(ALL, [20, 40], checkpoint=4000), "checkpoint", ALL, 200),
    "a stall every tenth step": (on(ALL, range(10, 99, 10), other=800), "periodic_stall", ALL, 80),
    "or every second": (on(ALL, range(0, 99, 2), logging=200), "periodic_stall", ALL, 100),
    "two pairs of stalls": (on(ALL, [5, 7, 29, 31], other=900), "unexplained", [], 90),
    "ever slower": (lambda r, s: {"forward": 8 * s}, "slowdown", ALL, 140),
    "suddenly slower": (on(ALL, LATE, forward=100), "slowdown", ALL, 50),
    "slower for a while": (on(ALL, range(10, 34), backward=200), "unexplained", [], 120),
    "a hiccup that ate the run": (on([1], [20], backward=5000), "unexplained", [], 125),
    "a slow callback": (on(ALL, other=400), "unexplained", [], 390),
}


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("name", CASES)
def test_a_fault_gives_one_finding(tmp_path, name, version):
    fault, cause, ranks, ms = CASES[name]
    assert found(tmp_path, fault, version=version) == [(cause, ranks, about(ms))]


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (CASES["suddenly slower"][0], "began at step 23"),
        (lambda r, s: {"forward": 100 * (s >= 23) + 4 * max(0, s - 30)}, "began at step 23"),
        (CASES["a straggler from mid-run"][0], "began at step 23"),
        (both(on([1], forward=8), on([1], range(15, 99), forward=300)), "40 steps (steps 15-42)"),
        (lambda r, s: {"data": 12 * max(0, s - 19)}, "ms before step 20, to 2"),
        (CASES["a stall every tenth step"][0], "Every 10 steps the job stalls for 80"),
        (both(on(ALL, [9], checkpoint=10_700), on(ALL, [30], checkpoint=80)), "10,700 and 80 ms"),
        (CASES["slower for a while"][0], "(steps 10-33), with no period, in backward"),
        (CASES["a slow callback"][0], "`other`"),
        (CASES["a slow callback"][0], "hotpath capture DIR audit"),
    ],
)
def test_a_finding_says_when_and_where(tmp_path, fault, words):
    (finding,) = judge(tmp_path, fault).findings
    assert words in f"{finding.evidence} {finding.advice}"


HARMLESS = {
    "nothing": on([]),
    "slow warm-up": on([1], [1, 2], forward=9000),
    "one hiccup": on([1], [20], backward=1000),
    "the first full collection": lambda r, s: {"gc": 900 if s == 10 + r % 2 else 0.3},
    "evaluation": on(ALL, FIFTH, evaluation=3000),
    "batch size ramp-up": lambda r, s: {"forward": 900 * (s // 12), "microbatches": 8 + s // 12},
    "reads that cost nothing": on([1], read_calls=40, read_bytes=MB),
    "all queue alike": on(ALL, cpu_wait_us=300_000),
    "a host that waits in the driver": on(ALL, kernel_us=500_000),
    "audited steps": both(on([0], [20, 21], watched=1), on(ALL, [20, 21, 22], other=5000)),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_what_is_no_fault_gives_no_finding(tmp_path, name):
    assert found(tmp_path, HARMLESS[name]) == []


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("gpu", "noise", "ranks"), [(True, 0.01, 64), (False, 0.1, 2)])
def test_noise_blames_no_rank(tmp_path, gpu, noise, ranks, seed):
    assert found(tmp_path, gpu=gpu, noise=noise, ranks=ranks, seed=seed) == []


def test_uneven_work_on_many_ranks_blames_none_and_hides_no_straggler(tmp_path):
    assert [f[:2] for f in found(tmp_path / "a", by_chance(600), ranks=64)] == [("uneven_work", [])]
    fault = both(by_chance(600), on([9], backward=700))
    assert found(tmp_path / "b", fault, ranks=64)[0][:2] == ("straggler", [9])


def test_a_cause_that_another_hides_gains_nothing_alone_but_is_in_the_budget(tmp_path):
    diagnosis = judge(tmp_path, both(on([0], gc=30), on([1], backward=200), on([2], data=90)))
    costs = {f.cause: f.ms_per_step for f in diagnosis.findings}
    assert costs == pytest.approx({"straggler": 110, "data_wait": 0, "gc": 0}, abs=3)
    shares = {"ideal": 937, "straggler": 110, "data_wait": 60, "gc": 30, "unexplained": 0}
    assert diagnosis.budget.ms == pytest.approx(shares, abs=5)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (on(ALL, forward=200, kernel_us=150_000), "file_io"),
        (on(ALL, forward=200, cpu_us=950_000, dirtied_bytes=4096), "file_io"),
        (on(ALL, forward=200, kernel_us=150_000, minor_faults=50_000), "launch_bound"),
    ],
)
def test_calls_that_all_ranks_make_count_where_the_gpu_waits_for_them(tmp_path, fault, cause):
    findings = judge(tmp_path, both(fault, on(ALL, starved_us=1_100_000))).findings
    assert findings[0].cause == cause and "--cuda-graph-impl" in findings[-1].advice


def test_slow_page_faults_on_one_rank_are_no_file_calls(tmp_path):
    (finding,) = judge(tmp_path, on([1], forward=60, kernel_us=50_000, minor_faults=4096)).findings
    assert (finding.cause, finding.ranks) == ("straggler", [1])
    assert "4,096 more page faults" in finding.evidence and "host memory" in finding.advice


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(("stages", "microbatches"), [(2, 1), (4, 8)])
def test_the_bubble_is_that_of_the_textbook(tmp_path, stages, microbatches, version):
    bubble = 900 * (stages - 1) / microbatches
    options = {"stages": stages, "microbatches": microbatches, "version": version}
    assert found(tmp_path, **options) == [("pipeline_bubble", [], about(bubble))]


def test_stages_that_wait_alike_are_not_told_apart(tmp_path):
    (finding,) = judge(tmp_path, stages=2, microbatches=1, noise=0).findings
    assert finding.evidence.endswith(f": {finding.ms_per_step:.1f} ms on each.")


def test_a_cost_is_what_the_step_gains_without_the_cause(tmp_path):
    layout = {"ranks": 8, "stages": 4}
    heavy, slow = on([6, 7], forward=400), on([2], backward=900)
    even = on(range(8), forward=100)
    costs = {f[0]: f[1:] for f in found(tmp_path / "both", both(heavy, slow), **layout)}
    now = mean_step(tmp_path / "now", both(heavy, slow), **layout)
    assert costs["straggler"] == ([2], about(now - mean_step(tmp_path / "a", heavy, **layout)))
    assert costs["stage_imbalance"][0] == [6, 7]
    gain = mean_step(tmp_path / "b", heavy, **layout) - mean_step(tmp_path / "c", even, **layout)
    assert ("stage_imbalance", [6, 7], about(gain)) in found(tmp_path / "d", heavy, **layout)


def test_one_long_microbatch_is_uneven_work(tmp_path):
    fault, layout = on(ALL, first_microbatch=290), {"stages": 4, "microbatches": 32}
    gain = mean_step(tmp_path / "a", fault, **layout) - mean_step(tmp_path / "b", **layout)
    assert ("uneven_work", [], about(gain)) in found(tmp_path / "c", fault, **layout)


def test_the_predictions_come_true(tmp_path):
    heavy, layout = on([3], forward=150, backward=300), {"stages": 4}
    now = mean_step(tmp_path / "now", heavy, **layout)
    gains = {
        each.change: each.gain_ms for each in judge(tmp_path, heavy, **layout).pipeline.predictions
    }
    twice = both(heavy, heavy, on(ALL, forward=300, backward=600, microbatches=16))
    assert gains["microbatches"] == about(now - mean_step(tmp_path / "a", twice, **layout) / 2)
    moved = both(heavy, on([3], forward=-37.5, backward=-75), on([0], forward=37.5, backward=75))
    assert gains["move_layer"] == about(now - mean_step(tmp_path / "b", moved, **layout))
    even = judge(tmp_path / "c", **layout).pipeline.predictions
    assert {each.change: each.gain_ms for each in even}["virtual_stages"] == about(900 * 3 / 16)


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (both(on([1], gc=100), on([0], forward=100)), "gc"),
        (both(on([0, 1], forward=100), on([0], host_forward=-100)), "straggler"),
        (
            both(
                on([0, 1], forward=100), on(ALL, sampled_passes=2), on([0], sampled_wait_us=12_500)
            ),
            "straggler",
        ),
    ],
    ids=["a pause", "a slow host", "a slow GPU"],
)
def test_the_slow_member_of_a_tensor_group_on_gpus_is_named(tmp_path, fault, cause, ranks):
    assert found(tmp_path, fault, tensor=2, ranks=ranks) == [(cause, [1], about(100))]


def test_a_loaders_pipes_are_not_file_io(tmp_path):
    fault = on([0], backward=400, read_calls=500, read_bytes=9000)
    assert found(tmp_path, fault, ranks=2, tensor=2, gpu=False) == [("straggler", [0], about(400))]


def test_waiting_for_a_missing_rank_is_not_blamed_on_the_network(tmp_path):
    (write(tmp_path, on([3], backward=400)) / "rank-00003.jsonl").unlink()
    diagnosis = diagnose(load_run(tmp_path))
    (finding,) = diagnosis.findings
    assert finding.cause == "unexplained" and "that is missing here" in finding.evidence
    assert "rank 3 is missing" in diagnosis.warnings[0]


def test_retries_whose_cost_cannot_be_told_are_still_named(tmp_path):
    assert found(tmp_path, on(ALL, allocator_retries=2)) == [("allocator", ALL, None)]


def test_a_rank_that_reads_does_not_excuse_another_that_is_as_late(tmp_path):
    faults = both(
        on([1], range(20, 25), backward=400),
        on([0], range(35, 40), backward=400, read_bytes=90 * MB),
    )
    assert sorted(found(tmp_path, faults, ranks=2)) == [
        ("file_io", [0], about(50)),
        ("straggler", [1], about(50)),
    ]


@pytest.mark.parametrize(("profiled", "blamed"), [(ALL, [("straggler", [1])]), ([1], [])])
def test_a_short_job_is_judged_by_the_steps_that_all_ranks_profiled(tmp_path, profiled, blamed):
    faults = both(on(profiled, range(3, 9), watched=1), on([1], range(3, 9), backward=400))
    diagnosis = judge(tmp_path, faults, steps=range(1, 10))
    assert [(f.cause, f.ranks) for f in diagnosis.findings] == blamed
    assert any("profiled" in warning for warning in diagnosis.warnings) == bool(blamed)

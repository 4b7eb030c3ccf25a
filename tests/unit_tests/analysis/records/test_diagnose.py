import pytest

from megatron.hotpath.analysis.records.diagnose import diagnose
from megatron.hotpath.analysis.sources.records.reader import load_run
from tests.records import both, on, write

ALL = [0, 1, 2, 3]
FIFTH = range(5, 99, 5)  # 8 of the 40 steps after warm-up
MB = 1 << 20


def found(folder, *args, **kwargs):
    findings, _ = diagnose(load_run(write(folder, *args, **kwargs)))
    return [(f.cause, f.ranks, f.ms_per_step) for f in findings]


def about(ms):
    return pytest.approx(ms, rel=0.1)


CASES = {
    "steady straggler": (on([2], backward=60), "straggler", [2], 60),
    "straggler now and then": (on([2], FIFTH, forward=200), "straggler", [2], 40),
    "most ranks slow": (on([0, 1, 3], backward=60), "straggler", [0, 1, 3], 60),
    "ranks slow in turn": (
        both(on([0], range(3, 23), forward=90), on([1], range(23, 43), forward=90)),
        *("straggler", [0, 1], 90),
    ),
    "gc on one rank": (on([1], FIFTH, gc=250), "gc", [1], 50),
    "gc on each rank in turn": (lambda r, s: {"gc": 80 * (s % 4 == r)}, "gc", ALL, 80),
    "one slow loader": (on([3], data=70), "data_wait", [3], 70),
    "all loaders slow": (on(ALL, data=200), "data_wait", ALL, 200),
    "bulk reads": (on([1], backward=50, read_bytes=90 * MB), "file_io", [1], 50),
    "one small, slow read": (on([1], backward=50, read_calls=2), "file_io", [1], 50),
    "reads through a map": (on([1], forward=50, major_faults=30), "file_io", [1], 50),
    "all read, now and then": (on(ALL, FIFTH, other=100, read_bytes=9 * MB), "file_io", ALL, 20),
    "all read, always": (on(ALL, read_bytes=90 * MB, kernel_us=40_000), "file_io", ALL, 40),
    "retries": (on([0], FIFTH, forward=150, allocator_retries=1), "allocator", [0], 30),
    "retries on all": (on(ALL, FIFTH, forward=150, allocator_retries=1), "allocator", ALL, 30),
    "a slow network": (on(ALL, grad_sync=300), "exposed_comm", ALL, 300),
    "checkpoints": (on(ALL, [20, 40], checkpoint=4000), "checkpoint", ALL, 200),
    "slowdown": (lambda r, s: {"forward": 8 * s}, "slowdown", ALL, 120),
    "a straggler from mid-run": (on([1], range(23, 43), forward=300), "straggler", [1], 150),
}


@pytest.mark.parametrize("name", CASES)
def test_a_fault_gives_one_finding(tmp_path, name):
    fault, cause, ranks, ms = CASES[name]
    assert found(tmp_path, fault) == [(cause, ranks, about(ms))]


HARMLESS = {
    "nothing": on([]),
    "slow warm-up": on([1], [1, 2], forward=9000),
    "one hiccup": on([1], [20], backward=5000),
    "the first full collection": lambda r, s: {"gc": 900 if s == 10 + r % 2 else 0.3},
    "evaluation": on(ALL, FIFTH, evaluation=3000),
    "batch size ramp-up": lambda r, s: {"forward": 900 * (s // 12), "microbatches": 8 + s // 12},
    "reads that cost nothing": on([1], read_calls=40, read_bytes=MB),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_what_is_no_fault_gives_no_finding(tmp_path, name):
    assert found(tmp_path, HARMLESS[name]) == []


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("gpu", "noise", "ranks"), [(True, 0.01, 64), (False, 0.1, 2)])
def test_noise_blames_no_rank(tmp_path, gpu, noise, ranks, seed):
    assert found(tmp_path, gpu=gpu, noise=noise, ranks=ranks, seed=seed) == []


def test_findings_come_costliest_first(tmp_path):
    fault = both(on([0], gc=30), on([1], backward=200), on([2], data=90))
    assert [cause for cause, *_ in found(tmp_path, fault)] == ["straggler", "data_wait", "gc"]


def test_a_heavy_stage_is_told_from_a_straggler_in_a_light_one(tmp_path):
    fault = both(on([6, 7], forward=200), on([2], backward=80))
    assert found(tmp_path, fault, ranks=8, stages=4) == [
        ("stage_imbalance", [6, 7], about(200)),
        ("straggler", [2], about(80)),
    ]


def test_a_tensor_group_on_gpus_is_not_blamed_for_one_members_pause(tmp_path):
    fault = both(on([2], gc=100), on([3], forward=100))
    assert found(tmp_path, fault, tensor=2) == [("gc", [2], about(100))]


def test_a_loaders_pipes_are_not_file_io(tmp_path):
    fault = on([0], backward=400, read_calls=500, read_bytes=9000)
    assert found(tmp_path, fault, ranks=2, tensor=2, gpu=False) == [("straggler", [0], about(400))]


def test_waiting_for_a_missing_rank_is_not_blamed_on_the_network(tmp_path):
    (write(tmp_path, on([3], backward=400)) / "rank-00003.jsonl").unlink()
    findings, warnings = diagnose(load_run(tmp_path))
    assert findings == []
    assert "rank 3 is missing" in warnings[0]


def test_retries_whose_cost_cannot_be_told_are_still_named(tmp_path):
    assert found(tmp_path, on(ALL, allocator_retries=2)) == [("allocator", ALL, None)]


def test_a_rank_starved_of_cpu_gets_a_warning_not_the_blame(tmp_path):
    findings, warnings = diagnose(
        load_run(write(tmp_path, on([1], forward=90, cpu_wait_us=90_000)))
    )
    assert findings == []
    assert "made rank 1 late" in warnings[0]

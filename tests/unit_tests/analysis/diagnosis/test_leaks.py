"""Growth of memory is found, what only looks like it is not, and advice keeps within the memory."""

import numpy as np
import pytest

from megatron.hotpath.analysis.diagnosis.growth import steady_growth
from tests import asking
from tests.records import write

GIB, MIB = 2**30, 2**20
GPU = {"gpu_bytes": 80 * GIB}

# GiB above the base, from the step's number, the number of steps, and random numbers.
STEADY = {
    "one jump": lambda s, n, dice: 5 * (s > n / 2),
    "jumps at the first evaluation, save and graph": lambda s, n, dice: (
        1.0 * (s > 0.3 * n) + (s > 0.6 * n) + (s > 0.9 * n)
    ),
    "a cache that fills": lambda s, n, dice: 4 * (1 - np.exp(-5 * s / n)),
    "a ramp that has ended": lambda s, n, dice: np.minimum(s / n, 0.5),
    "noise": lambda s, n, dice: dice.exponential(1, n),
    "a saw": lambda s, n, dice: (s % (0.34 * n)) * 10 / n,
    "growth too small to matter": lambda s, n, dice: s / n / 32,
}
LEAKS = {
    "in every step": lambda s, n, dice: s / 4,
    "with noise": lambda s, n, dice: s / 4 + dice.exponential(n / 400, n),
    "with spikes": lambda s, n, dice: s / 4 + 500 * (s % 7 == 0),
    "after a warm-up": lambda s, n, dice: s / 4 + np.minimum(s, n / 8),
    "from the middle on": lambda s, n, dice: np.maximum(s - n // 2, 0) / 4,
    "at each evaluation": lambda s, n, dice: s // (n // 10) * (n // 10) / 4,
}


def growth_of(shape, count, seed=0):
    steps = np.arange(1, count + 1)
    sizes = GIB * (10.0 + shape(steps, count, np.random.default_rng(seed)))
    return steady_growth(steps, sizes, 64 * MIB)


@pytest.mark.parametrize("count", [12, 40, 3000])
@pytest.mark.parametrize("name", STEADY)
def test_no_growth(name, count):
    assert not any(growth_of(STEADY[name], count, seed) for seed in range(50))


@pytest.mark.parametrize("count", [40, 3000])
@pytest.mark.parametrize("name", LEAKS)
def test_growth_and_its_rate(name, count):
    assert growth_of(LEAKS[name], count).bytes_per_step == pytest.approx(GIB / 4, rel=0.15)


def on_gpu(held, activations=10 * GIB, **more):
    peak = held + activations
    return {"held_bytes": held, "allocated_bytes": peak, "reserved_bytes": peak, **more}


def on_host(own, workers=0, used=100 * GIB):
    sizes = {"host_bytes": own, "workers_bytes": workers}
    return sizes | {"host_used_bytes": used, "host_limit_bytes": 200 * GIB}


def test_a_gpu_leak_that_an_earlier_peak_hides(tmp_path):
    def counts(rank, step):
        return on_gpu(20 * GIB + (rank == 2) * step * 256 * MIB) | {"allocated_bytes": 70 * GIB}

    (finding,) = asking.memory_findings(write(tmp_path, counts, start=GPU))
    assert (finding["cause"], finding["ranks"]) == ("gpu_memory_growth", [2])
    assert finding["ms_per_step"] is None and "256.0 MiB a step" in finding["evidence"]


def test_peaks_that_creep_up_with_the_experts_load_are_no_leak(tmp_path):
    write(tmp_path, lambda rank, step: on_gpu(20 * GIB, 10 * GIB + step * 256 * MIB), start=GPU)
    assert asking.memory_findings(tmp_path) == []


def test_ranks_that_share_a_node_run_out_together(tmp_path):
    write(tmp_path, lambda rank, step: on_host(GIB, (rank < 2) * step * GIB, (16 + 2 * step) * GIB))
    report = asking.document("report", tmp_path)
    assert [(e["rank"], e["runs_out_at_step"]) for e in report["memory_growth"]] == [
        (0, 93),
        (1, 93),
    ]
    assert "dataset" in report["findings"][0]["advice"] and report["verdict"] == "findings"


@pytest.mark.parametrize(("last_step", "found"), [(42, False), (10**6, True)])
def test_a_small_leak_counts_if_the_job_is_long_enough(tmp_path, last_step, found):
    start = {"settings": {"train_iters": last_step}}
    write(tmp_path, lambda rank, step: on_host(20 * GIB + step * 8 * MIB), start=start)
    assert bool(asking.memory_findings(tmp_path)) == found


def test_each_attempt_starts_afresh(tmp_path):
    for attempt in range(8):
        steps, sizes = range(1 + 10 * attempt, 11 + 10 * attempt), on_gpu((10 + attempt) * GIB)
        write(tmp_path, lambda *_, sizes=sizes: sizes, steps=steps, time=1000 * attempt, start=GPU)
    assert asking.memory_findings(tmp_path) == []


@pytest.mark.parametrize(
    ("fault", "words", "roomy", "full"),
    [
        ({"starved_us": 900_000}, "larger --micro", on_gpu(20 * GIB), on_gpu(20 * GIB, 35 * GIB)),
        ({"starved_us": 900_000}, "--cuda-graph-impl", on_gpu(20 * GIB), on_gpu(65 * GIB)),
        ({"data": 300}, "--num-workers", on_host(GIB), on_host(GIB, used=195 * GIB)),
        ({"checkpoint": 300}, "--async-save", on_host(GIB), on_host(GIB, used=195 * GIB)),
        ({"microbatches": 4}, "--num-virtual-stages", on_gpu(20 * GIB), on_gpu(65 * GIB)),
        ({"microbatches": 4}, "Fewer stages wait less", on_gpu(20 * GIB), on_gpu(40 * GIB)),
    ],
)
def test_no_advice_asks_for_memory_that_is_not_there(tmp_path, fault, words, roomy, full):
    def is_advised(name, sizes):
        stages = 4 if "microbatches" in fault else 1
        write(tmp_path / name, lambda *_: fault | sizes, start=GPU, stages=stages)
        findings = asking.document("report", tmp_path / name)["findings"]
        assert findings
        return any(words in each["advice"] for each in findings)

    assert is_advised("roomy", roomy) and not is_advised("full", full)

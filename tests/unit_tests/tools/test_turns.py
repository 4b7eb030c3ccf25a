import random

import pytest

from tools.benchmarks.turns import cpu_seconds_side_by_side, ratio


def noisy_rounds(rng, gain, rounds=8, turns=6):
    """Drift that both sides share, a bias for each process, and a rare long turn."""
    above, below = [], []
    for _ in range(rounds):
        drift = [rng.uniform(0.7, 1.3) for _ in range(turns)]
        for side, factor in ((above, gain), (below, 1)):
            bias = factor * rng.gauss(1, 0.005)
            spikes = rng.choices([1, 2], [19, 1], k=turns)
            side.append(
                [d * bias * s * rng.gauss(1, 0.01) for d, s in zip(drift, spikes, strict=True)]
            )
    return above, below


def test_the_interval_holds_the_true_ratio_19_times_in_20():
    rng = random.Random(0)
    ratios = [ratio(*noisy_rounds(rng, gain=1.02)) for _ in range(1000)]
    assert 930 < sum(r.low < 1.02 < r.high for r in ratios) < 975
    assert sum(r.low > 1 for r in ratios) > 900


def test_two_rounds_give_a_wide_interval():
    result = ratio([[1.0], [1.1]], [[1.0], [1.0]])
    assert result == pytest.approx((1.049, 0.572, 1.922), abs=0.001)


def test_steps_count_only_while_all_jobs_share_the_core():
    def steps(*spans):
        return [{"start": at, "seconds": wall, "cpu_seconds": cpu} for at, wall, cpu in spans]

    slow = steps((0, 4, 2), (4, 2, 4), (6, 1, 100))
    fast = steps((2, 2, 1), (4, 2, 1))
    assert cpu_seconds_side_by_side([slow, fast]) == pytest.approx([(2 / 2 + 4) / 1.5, 1])

"""A job on CPUs trains with all the advice that it is given."""

import pytest

from tests import advised_jobs, advising


@pytest.mark.slow
def test_on_two_ranks(tmp_path):
    followed = advising.follow_all_advice(advised_jobs.ON_CPUS, tmp_path)
    assert {"OVERLAP", "BF16", "BALANCING_LOSS", "SAVE_LESS_OFTEN"} <= followed

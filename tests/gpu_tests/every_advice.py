"""Each piece of advice on each kind of job. `make test-advice` runs this, and no other target."""

import pytest

from tests import advised_jobs, advising


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("name", advised_jobs.ALL)
def test_the_job_trains_with_each_piece_of_advice(tmp_path, name):
    kind = advised_jobs.ALL[name]
    # Bridge cannot be forked, so its jobs are slow to start.
    assert advising.follow_all_advice(kind, tmp_path, together=kind.bridge is not None)

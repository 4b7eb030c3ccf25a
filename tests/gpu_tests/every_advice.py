"""All advice on every kind of job. `make test-advice` runs this file, and no other target does."""

import pytest

from tests import advised_jobs, advising

pytestmark = pytest.mark.timeout(1800)


@pytest.mark.parametrize("name", advised_jobs.ALL)
def test_together(tmp_path, name):
    assert advising.follow_all_advice(advised_jobs.ALL[name], tmp_path)


@pytest.mark.parametrize("name", ["dense", "experts", "pipeline"])
def test_alone(tmp_path, name):
    """No piece relies on a setting that another piece adds."""
    assert advising.follow_all_advice(advised_jobs.ALL[name], tmp_path, together=False)

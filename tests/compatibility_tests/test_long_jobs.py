"""A time limit that runs out by the clock."""

import concurrent.futures
import re

import pytest

from tests import jobs
from tests.comparing import STOCK
from tests.functional_tests.test_other_scripts import run

pytestmark = pytest.mark.full


def test_a_time_limit_of_two_minutes_stops_both_ranks_with_a_checkpoint(tmp_path):
    # One minute would be all margin, in which upstream's own check runs.
    flags = ["--exit-duration-in-mins", 2, "--train-iters", 1000, "--save", "saved"]
    flags += ["--save-interval", 1000]
    options = {"ranks": 2, "plan": {2: {"count_waits": True}}}
    with concurrent.futures.ThreadPoolExecutor() as pool:  # they sleep for most of the time
        stock, patched = pool.map(
            lambda name, more: run(tmp_path / name, "dawdle", *flags, *more, **options),
            ("stock", "patched"),
            (STOCK, []),
        )
    for job in (stock, patched):
        last = int((job.folder / "saved/latest_checkpointed_iteration.txt").read_text())
        assert [len(steps) for steps in job.steps] == [last, last]
        minutes = float(re.search(r"exiting program after (\S+) minutes", job.output)[1])
        # The step before had ended within the limit.
        began = job.steps[0][-1]["start"] - job.steps[0][0]["start"]
        assert minutes > 2 and began < 120
    for ours, theirs in zip(jobs.numbers(patched), jobs.numbers(stock), strict=True):
        shared = min(len(ours), len(theirs))
        assert ours[:shared] == theirs[:shared]
    asks = ["decide_exit" in str(step["waits"]) for step in patched.steps[0][2:-1]]
    assert asks == sorted(asks) and not asks[0] and asks[-1]

"""Ray's workers get hotpath from their driver, and are ended as Ray ends them."""

import json
import re

import pytest

from tests import hanging, jobs, own_loops

DRIVER = jobs.ROOT / "tests/compatibility_tests/ray_driver.py"


def drive(folder, rollouts, *flags, error_at=0, **options):
    ray = jobs.fetched("ray/2.61.0", "ray==2.61.0")
    env = {
        "first": [own_loops.SCRIPT.parent, ray],
        "ERROR_AT": error_at,
        "RAY_USAGE_STATS_ENABLED": 0,
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 0,  # which keeps Ray on loopback
    }
    words = json.dumps(rollouts), "--hotpath-dir", "run", "--hotpath-device", "cpu", *flags
    script = [*own_loops.LAUNCHER, DRIVER]
    return jobs.run(folder, *words, script=script, ranks=1, device=None, env=env, **options)


def test_a_long_rollout_is_no_hang_and_has_its_share(tmp_path):
    states = set()

    def watch(processes):
        states.update(own_loops.states_until_the_end(tmp_path, processes))

    job = drive(tmp_path, [3, 22, 12], *hanging.SOON, meanwhile=watch)
    assert "running" in states and not {"hung", "stalled"} & states
    status = hanging.wait_for(tmp_path, "stopped", "finished")
    assert (status["state"], status["step"], status["failure"]) == ("stopped", 12, None)
    found = own_loops.report(tmp_path)
    assert (found["steps"], found["ranks"], found["verdict"]) == (12, 2, "findings")
    share = float(re.search(r"share of rollouts (\S+)", job.output)[1])
    assert found["shares"]["outside"] == pytest.approx(share, abs=0.05)
    assert found["findings"][0]["cause"] == "between_updates"
    print("by the driver's clock", share, "by the report", found["shares"]["outside"])


def test_a_workers_error_outlives_the_worker(tmp_path):
    drive(tmp_path, [0, 0], error_at=6, check=False)
    failure = hanging.wait_for(tmp_path, "stopped", "finished")["failure"]
    assert (failure["kind"], failure["rank"], failure["step"]) == ("error", 1, 6)
    assert own_loops.line("the error") in failure["where"]

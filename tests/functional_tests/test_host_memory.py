"""Real jobs whose host memory grows until a rank is killed."""

from pathlib import Path

import pytest

from tests import asking, cgroups, hanging, jobs

SCRIPT = Path(__file__).with_name("planted_host_memory.py")

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("plant", "shown_by"), [("rank", "growth"), ("worker", "kernel"), ("dying_worker", "kernel")]
)
def test_a_leak_and_then_a_kill(tmp_path, plant, shown_by):
    cgroups.write(tmp_path / "root")
    flags = [*jobs.SMALL, "--train-iters", 1000, "--hotpath-dir", "run"]
    flags += ["--num-workers", int(plant != "rank")]
    jobs.run(tmp_path, *flags, script=[SCRIPT], env={"PLANT": plant}, forked=True, check=False)
    hanging.wait_for(tmp_path, "stopped")

    failure = asking.failure(tmp_path / "run")
    assert (failure["kind"], failure["rank"]) == ("host_memory", 1)
    assert failure["memory"]["shown_by"] == shown_by
    assert failure["where"] is None and (plant == "dying_worker" or failure["step"] == 30)
    assert failure["memory"]["limit_bytes"] == 8 * cgroups.GIB
    assert ("loader workers" in failure["evidence"]) == (plant != "rank")
    (leak,) = asking.document("report", tmp_path / "run")["memory_growth"]
    assert (leak["cause"], leak["rank"]) == ("host_memory_growth", 1)
    assert leak["bytes_per_step"] == pytest.approx(8 << 20, rel=0.25)
    assert leak["runs_out_at_step"] == pytest.approx(30 + 5 * 1024 / 8, rel=0.3)

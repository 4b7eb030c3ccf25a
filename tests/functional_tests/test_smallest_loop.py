"""A `Loop` that gives only where a step begins and ends gets the record, audit and watchdog."""

import json
import re

from megatron.hotpath.commands import main
from tests import hanging, jobs

SCRIPT = [jobs.ROOT / "tests/functional_tests/smallest_loop.py"]
RECORD = ["--hotpath-dir", "run"]


def run(folder, *flags, **options):
    return jobs.run(folder, *flags, script=SCRIPT, forked=True, **options)


def test_it_is_recorded_and_audited_and_told_what_it_lacks(tmp_path, capsys):
    stock = run(tmp_path / "stock", "--hotpath-disable", "all")
    job = run(tmp_path, *RECORD, "--hotpath-audit-steps", "3-4")
    losses = [re.findall(r"(?m)^loss .*", each.output) for each in (job, stock)]
    assert losses[0] == losses[1] and len(losses[0]) == 24
    assert "stat x2" in job.output and "smallest_loop.py" in job.output
    assert "time-limit skipped (The smallest loop has no function for" in job.output
    assert "not working" not in job.output and hanging.look(tmp_path)["state"] == "finished"
    assert main(["report", str(tmp_path / "run"), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["steps"], report["ranks"]) == (12, 2)


def test_its_hang_is_named(tmp_path):
    seen = []
    run(
        tmp_path,
        *RECORD,
        *hanging.SOON,
        env={"PLANT": "hang in 6 on 1"},
        meanwhile=lambda _: seen.append(hanging.wait_for(tmp_path, "hung", "stopped")) or True,
    )
    ((culprit,),) = (found["culprits"] for found in seen)
    assert (seen[0]["step"], culprit["rank"]) == (6, 1) and "smallest_loop.py" in culprit["line"]


def test_its_crash_is_no_finished_run(tmp_path):
    run(tmp_path, *RECORD, ranks=1, env={"PLANT": "error in 6 on 0"}, check=False)
    found = hanging.look(tmp_path)
    assert found["state"] == "stopped" and "LookupError" in found["evidence"]

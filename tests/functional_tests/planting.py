"""Starts plant_nan.py, and reads what it leaves."""

import json
import re
from pathlib import Path

from tests import jobs

SCRIPT = Path(__file__).with_name("plant_nan.py")


def plant(folder, what, *flags, run=jobs.run, spike="", **options):
    flags = [*jobs.SMALL, "--train-iters", 4, "--result-rejected-tracker-filename", "log", *flags]
    options = {"forked": True, "check": False, "timeout": 240} | options
    # Without it, whether rank 0 logs that it is missing depends on which rank starts first.
    folder.mkdir(exist_ok=True)
    (folder / "log").touch()
    job = run(folder, *flags, script=[SCRIPT], env={"PLANT": what, "SPIKE": spike}, **options)
    job.finite = [json.loads(path.read_text()) for path in sorted(folder.glob("finite-*"))]
    job.tracked = re.sub(r"ts=\S+ \S+ ", "", (folder / "log").read_text()).splitlines()
    return job

"""Starts planted_hangs.py, and asks `hotpath status` about it while it runs."""

import json
import time

from megatron.hotpath.analysis import hangs
from megatron.hotpath.liveness import pulses
from megatron.hotpath.reports.as_json import to_json
from megatron.hotpath.reports.views import status
from tests import jobs
from tests.comparing import PP

SCRIPT = jobs.ROOT / "tests/functional_tests/planted_hangs.py"
FLAGS = [*jobs.SMALL, "--train-iters", 12, "--hotpath-dir", "run"]
SOON = ["--hotpath-hang-seconds", 7]

# The flags that each hang needs; its phase; and the function that must be named.
HANGS = {
    "sleep": ([], "forward", "planted_sleep"),
    "gil": ([], "forward", "planted_hold"),
    "stop": ([], "forward", "planted_stop"),
    "skip": (PP, "gate", "train_step"),
    "sizes": ([], "forward", "planted_all_reduce"),
    "order": (PP, "other", "planted_receive"),
    "loader": (["--num-workers", 1], "data", "planted_sleep"),
    "writer": (["--save", "saved", "--save-interval", 4], "checkpoint", "planted_sleep"),
    "start_up": ([], "start-up", "planted_sleep"),
    "evaluation": (["--eval-interval", 4, "--eval-iters", 2], "evaluation", "planted_sleep"),
    "shutdown": (["--save", "saved", "--save-interval", 99], "shutdown", "planted_sleep"),
}


def look(folder):
    """Return what `hotpath status --json` prints, without touching this process's stdout."""
    if (directory := pulses.find(folder / "run")) is None:
        return {"state": None}
    try:
        result = hangs.of_directory(directory).result
    except pulses.UsageError:  # the first file is there, and still empty
        return {"state": None}
    document = status.describe(result)
    return json.loads(json.dumps(to_json(document)))


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.25)
    return result


def wait_for(folder, *states):
    return wait_until(lambda: (found := look(folder))["state"] in states and found)


def start(folder, plant, guilty, *flags, run=jobs.run, env=None, **options):
    env = {"PLANT": plant, "GUILTY": guilty, **(env or {})}
    return run(folder, *FLAGS, *flags, script=[SCRIPT], env=env, forked=True, **options)


def hang(folder, plant, guilty, *flags, then=None, until=("hung",), **options):
    """Return the first status of a hang or an end, its delay after the fault, and the job."""
    seen = []

    def watch(processes):
        wait_until(lambda: (folder / "planted").exists() or processes[0].poll() is not None)
        seen.append(wait_for(folder, *until, "stopped", "finished"))
        seen.append(time.time() - (folder / "planted").stat().st_mtime)
        return then(processes) if then else True

    job = start(folder, plant, guilty, *flags, meanwhile=watch, **options)
    return *seen, job

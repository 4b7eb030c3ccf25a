"""Runs functional_tests/own_loop.py under the launcher, and reads what it leaves."""

import json
import re

from tests import asking, hanging, jobs

SCRIPT = jobs.ROOT / "tests/functional_tests/own_loop.py"
LAUNCHER = ["-m", "megatron.hotpath.run"]


def run(folder, *flags, run=jobs.run, with_=None, **options):
    """Run it with these `Options`. `with_` has the arguments for `jobs.run`."""
    given = {"forked": True, "script": [*LAUNCHER, SCRIPT], **(with_ or {})}
    return run(folder, json.dumps(options), "--hotpath-dir", "run", *flags, **given)


def stock(folder, run=jobs.run, with_=None, **options):
    given = {"forked": True, "script": [*LAUNCHER, SCRIPT], **(with_ or {})}
    return run(folder, json.dumps(options), "--hotpath-disable", "all", **given)


def losses(job):
    return [re.findall(r"(?m)^loss (\S+)", output) for output in job.outputs]


def report(folder, *flags):
    return asking.document("report", folder / "run", *flags)


def findings(document, cause):
    return [each for each in document["findings"] if each["cause"] == cause]


def line(comment):
    """The place in the script that has this comment, as a stack names it."""
    lines = SCRIPT.read_text().splitlines()
    (number,) = (n for n, text in enumerate(lines, 1) if text.endswith(f"# {comment}"))
    return f"own_loop.py:{number} in"


def states_until_the_end(folder, processes):
    """Every state that `hotpath status` gives while the processes live."""
    states = set()

    def has_ended():
        states.add(hanging.look(folder)["state"])
        return all(process.poll() is not None for process in processes)

    hanging.wait_until(has_ended, 240)
    return states - {None}

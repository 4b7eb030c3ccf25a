"""Runs `hotpath verify` as a user does."""

import json
import sys

from tests import jobs, venvs

VERIFY = (sys.executable, "-m", "megatron.hotpath", "verify")
# One rank, without the seconds that torchrun takes to start.
ALONE = ("env", "RANK=0", "LOCAL_RANK=0", "WORLD_SIZE=1", "MASTER_ADDR=127.0.0.1", "MASTER_PORT=0")
PYTHON = (*ALONE, sys.executable)


def torchrun(ranks):
    options = f"--nproc-per-node {ranks} --master-addr 127.0.0.1 --master-port {jobs.free_port()}"
    return (sys.executable, "-m", "torch.distributed.run", *options.split())


def attempt(folder, *command, options=("--steps", 4), env=None):
    words = (*VERIFY, "--json", *options, "--", *command)
    return venvs.run(*words, env=env or jobs.environment(), cwd=folder, check=False, timeout=550)


def verify(folder, *command, **options):
    """The verdict's JSON. The exit code must agree with it."""
    done = attempt(folder, *command, **options)
    assert done.stdout, done.stderr
    result = json.loads(done.stdout)
    assert done.returncode == (0 if result["verdict"] == "same" else 3)
    return result


def refusal(folder, *command, **options):
    """The message of a verification that must end as an error."""
    done = attempt(folder, *command, **options)
    assert (done.returncode, done.stdout) == (1, ""), done.stderr
    return done.stderr


def contents(folder):
    """Everything under a folder, to show that nothing was added, removed or written."""
    return {path: path.is_file() and path.stat().st_mtime_ns for path in folder.rglob("*")}

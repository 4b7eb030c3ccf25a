"""How verify starts, watches and ends a command, with small programs in place of a job."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from megatron.hotpath.commands import main
from tests import jobs, verifying

# A rank of two that reports one step.
RANK = """
import os, pathlib, sys, msgspec
from megatron.hotpath.formats import verification as v
folder = pathlib.Path(os.environ["HOTPATH_VERIFY"])
stock = msgspec.json.decode((folder / v.REQUEST).read_bytes())["stock"]
for rank in map(int, sys.argv[1:]):
    report = v.Report(
        rank=rank, world_size=2, megatron="1", device="cpu", losses=["loss"], digests={},
        steps=[v.Step(1, {"loss": "1.0"})], patches=[v.PatchState("a", applied=not stock)],
    )
    v.report_file(folder, rank).write_bytes(msgspec.json.encode(report))
"""
# It leaves its session and its parent, as a daemon does, and would save a checkpoint on SIGTERM.
STUBBORN = """
import os, pathlib, signal, time
signal.signal(signal.SIGTERM, lambda *_: pathlib.Path("checkpoint").touch())
if not os.fork():
    os.setsid()
    if os.fork():
        os._exit(0)
    pathlib.Path("pid.new").write_text(str(os.getpid()))
    os.rename("pid.new", "pid")
time.sleep(500)
"""


@pytest.fixture
def verify(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(jobs.ROOT))

    def run(*command, options=()):
        code = main(["verify", *options, "--", *map(str, command)])
        return code, *capsys.readouterr()

    return run


def test_a_command_gets_its_own_words_and_leaves_nothing(verify, tmp_path):
    script = '[ "$1 $2" = "-- --json" ] && "$0" -c "$3" 0 1'
    code, out, _ = verify("sh", "-c", script, sys.executable, "--", "--json", RANK)
    assert code == 0 and out.startswith("same") and "Next: " in out
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("command", "options", "code", "message"),
    [
        ((), (), 2, "give your launch command"),
        (("/opt/slurm/bin/sbatch", "job.sh"), (), 2, "only queues a job"),
        (("HF_TOKEN=abc", "torchrun"), (), 2, "begin the command with `env`"),
        (("no-such-program",), (), 2, "cannot run 'no-such-program'"),
        (("true",), ("--steps", "0"), 2, "--steps"),
        (("true",), ("--scratch", "absent"), 2, "cannot write in absent"),
        (("true",), (), 1, "no rank was heard from"),
        (("sleep", "500"), ("--timeout", "0.3"), 1, "no rank was heard from in 0.3 seconds"),
        (("sh", "-c", "kill -9 $$"), (), 1, "killed by signal 9"),
        ((sys.executable, "-c", RANK, 0), (), 1, "rank 1 of 2 did not report"),
        ((sys.executable, "-c", f"{RANK}exit(4)", 0, 1), (), 1, "trained, and then the command"),
        (("sh", "-c", "echo using world size: 8; sleep 500"), (), 1, "beyond verify's reach"),
        (
            ("sh", "-c", 'cd "$HOTPATH_VERIFY"; touch started; printf 7 >progress; sleep 500'),
            ("--timeout", "2"),
            1,
            "no progress for 2 seconds (--timeout), after about 7 steps",
        ),
    ],
)
def test_errors(verify, tmp_path, command, options, code, message):
    found, out, err = verify(*command, options=("--json", *options))
    assert (found, out) == (code, "") and message in err
    assert list(tmp_path.iterdir()) == []


def test_a_failure_quotes_the_ranks_traceback_without_secrets_and_keeps_the_log(verify, tmp_path):
    script = 'MY_TOKEN=swordfish1 "$0" -c "$1" --api-key hunter2hunter; seq 100; exit 3'
    program = "import os, sys; raise OSError(f'refused {sys.argv[2]} {os.getenv(\"MY_TOKEN\")}')"
    code, _, err = verify("sh", "-c", script, sys.executable, program)
    (log,) = tmp_path.iterdir()
    assert code == 1 and "exited with code 3" in err and str(log) in err
    assert "OSError: refused [redacted] [redacted]" in err and "100" in log.read_text()
    assert "hunter2" not in err and "swordfish" not in err and log.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_interruption_ends_every_process_without_a_checkpoint(tmp_path, number):
    process = subprocess.Popen(
        [*verifying.VERIFY, "--", sys.executable, "-c", STUBBORN],
        cwd=tmp_path,
        env=jobs.environment(),
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),  # pytest may run under nohup
    )
    while not (tmp_path / "pid").exists():
        assert process.poll() is None
        time.sleep(0.05)
    process.send_signal(number)
    assert process.wait() > 128
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))
    assert os.listdir(tmp_path) == ["pid"]


def test_the_guard_stops_only_a_job_and_keeps_the_users_sitecustomize(
    verify, tmp_path, monkeypatch
):
    tree = tmp_path / "tree"
    (tree / "megatron/training").mkdir(parents=True)
    (tree / "megatron/training/__init__.py").touch()
    (tree / "megatron/training/arguments.py").write_text("def validate_args(): pass")
    (tree / "sitecustomize.py").write_text("MINE = True")
    monkeypatch.setenv("PYTHONPATH", str(tree))
    program = """
import sitecustomize
from megatron.training.arguments import validate_args
sitecustomize.MINE and open("imported", "w")
validate_args()
open("trained", "w")
"""
    code, _, err = verify(sys.executable, "-c", program)
    assert code == 1 and "hotpath is not installed in the job" in err
    assert sorted(os.listdir(tmp_path)) == ["imported", "tree"]

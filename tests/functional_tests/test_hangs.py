"""Real jobs that hang, crash or only take their time, and what `hotpath status` says of them."""

import json
import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from megatron.hotpath.commands import main
from megatron.hotpath.liveness import pulses
from tests import jobs
from tests.comparing import PP, STOCK
from tests.functional_tests import planting
from tests.hanging import HANGS, SOON, hang, look, start, wait_for, wait_until

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("plant", "ranks", "guilty"),
    [
        ("gil", 4, 0),
        ("skip", 4, 3),
        ("sizes", 2, 1),
        ("order", 2, 0),
        ("loader", 2, 1),
        ("writer", 2, 0),
        ("start_up", 2, 1),
    ],
)
def test_the_rank_and_the_line_are_named(tmp_path, plant, ranks, guilty):
    flags, phase, function = HANGS[plant]

    def names_the_line():
        stacks = (culprit["stack"][-12:] for culprit in look(tmp_path)["culprits"])
        return any(frame.endswith(f" in {function}") for stack in stacks for frame in stack)

    def verdicts_in_the_log():
        logs = "".join(log.read_text() for log in tmp_path.glob("output-*"))
        return re.findall(r"The job is hung.*?: rank (\d+), on ", logs)

    def look_again(processes):
        wait_until(names_the_line)  # a held GIL's comes some seconds after its rank
        (culprit,) = look(tmp_path)["culprits"]
        assert (culprit["rank"], culprit["phase"]) == (guilty, phase)
        assert wait_until(verdicts_in_the_log) == [str(guilty)]
        return True

    found, *_ = hang(tmp_path, plant, guilty, *flags, *SOON, ranks=ranks, then=look_again)
    assert (found["state"], [each["rank"] for each in found["culprits"]]) == ("hung", [guilty])


def test_a_sleeping_rank_is_named_by_every_command_and_the_job_recovers(tmp_path, capsys):
    def ask(*words):
        code = main([words[0], str(tmp_path / "run"), *words[1:], "--json"])
        return code, json.loads(capsys.readouterr().out)

    def look_and_wake(processes):
        code, status = ask("status", "--follow", "--fail-on", "hung")
        (culprit,) = status["culprits"]
        assert (code, culprit["rank"], culprit["step"]) == (3, 1, 5)
        assert culprit["line"].endswith(" in planted_sleep")
        assert "DATA_PARALLEL_GROUP" in culprit["collective"]
        first = ask("report")[1]["findings"][0]
        assert (first["cause"], first["ranks"]) == ("hang", [1])
        (answer,) = ask("capture", "stacks", "--ranks", "1")[1]["answers"]
        assert "planted_sleep" in "".join(answer["stack"][-4:])
        assert main(["capture", str(tmp_path / "run"), "audit"]) == 1
        (tmp_path / "go-on").touch()

    *_, job = hang(tmp_path, "sleep", 1, *SOON, then=look_and_wake)
    assert ask("status", "--fail-on", "hung")[0] == 0 and look(tmp_path)["state"] == "finished"
    assert "hang" not in [finding["cause"] for finding in ask("report")[1]["findings"]]
    assert len(job.losses) == 12


def test_a_stopped_process_is_named_and_runs_again(tmp_path):
    def resume(processes):
        (tmp_path / "go-on").touch()
        os.kill(processes[1].pid, signal.SIGCONT)
        assert wait_for(tmp_path, "running", "stopped", "finished")["state"] == "running"
        return wait_until(lambda: "running again" in (tmp_path / "output-0.txt").read_text())

    def once_said(processes):
        wait_until(lambda: "The job is hung" in (tmp_path / "output-0.txt").read_text())
        return resume(processes)

    found, *_ = hang(
        tmp_path, "stop", 1, "--hotpath-hang-seconds", 10, "--train-iters", 2000, then=once_said
    )
    (culprit,) = found["culprits"]
    assert culprit["rank"] == 1 and "gone silent" in culprit["note"]
    assert culprit["line"].endswith(" in planted_stop")


def test_a_hang_is_still_known_after_the_job_is_ended(tmp_path):
    def end(processes):
        for process in processes:
            os.kill(process.pid, signal.SIGTERM)

    *_, job = hang(tmp_path, "sleep", 0, *SOON, then=end, check=False)
    found = wait_for(tmp_path, "stopped")
    assert -signal.SIGTERM in job.codes and found["had_hung"]
    assert [(c["rank"], c["line"].split()[-1]) for c in found["culprits"]] == [(0, "planted_sleep")]


@pytest.mark.parametrize(
    ("plant", "said"),
    [
        ("crash", "MemoryError: no room"),
        ("kill", "gone silent"),
        ("segfault", "Segmentation fault"),
    ],
)
def test_the_first_rank_to_fail_is_named(tmp_path, plant, said, capsys):
    start(tmp_path, plant, 1, check=False)
    found = wait_for(tmp_path, "stopped", "finished", "hung")
    (culprit,) = found["culprits"]
    assert (found["state"], culprit["rank"]) == ("stopped", 1) and said in culprit["note"]
    assert main(["report", str(tmp_path / "run")]) == 0
    printed = capsys.readouterr().out
    assert said in printed and "healthy" not in printed and "\x1b" not in printed
    assert main(["capture", str(tmp_path / "run"), "stacks"]) == 1
    assert "no rank is alive" in capsys.readouterr().err


def test_a_nan_that_the_gate_raises_has_its_kind_on_the_rank_that_saw_it(tmp_path):
    planting.plant(tmp_path, "loss 1 3 always", "--rerun-mode", "disabled", "--hotpath-dir", "run")
    failures = [each.failure for each in pulses.read(tmp_path / "run").heartbeats.values()]
    assert [(each.kind, each.secondary) for each in failures] == [("error", True), ("nan", False)]


def test_what_only_takes_long_raises_no_alarm(tmp_path):
    states = set()

    def watch(processes):
        while processes[0].poll() is None:
            states.add(
                wait_for(tmp_path, "starting", "running", "hung", "finished", "stopped")["state"]
            )
            time.sleep(0.5)

    flags = ["--save", "saved", "--save-interval", 12, "--eval-interval", 12, "--eval-iters", 12]
    flags += ["--hotpath-hang-seconds", 8]
    job = start(tmp_path, "dawdle", 1, *flags, env={"SECONDS": 15}, meanwhile=watch)
    assert states - {"finished"} == {"starting", "running"} and "hung" not in job.output
    assert look(tmp_path)["state"] == "finished"


def states_of(folder, plant, *flags, until="no state", guilty=1, **options):
    """Each state that a job goes through with default limits, and its first document."""
    seen = {}

    def watch(processes):
        while processes[0].poll() is None and until not in seen:
            found = look(folder)
            seen.setdefault(found["state"], found)
            time.sleep(1)
        return until in seen

    return seen, start(folder, plant, guilty, *flags, meanwhile=watch, **options)


@pytest.mark.full
def test_by_default_a_stall_is_a_hang_only_on_evidence(tmp_path):
    with ThreadPoolExecutor() as pool:  # each takes over a minute, mostly asleep
        asleep = pool.submit(states_of, tmp_path / "asleep", "gil", until="hung")
        busy = pool.submit(states_of, tmp_path / "busy", "busy", env={"SECONDS": 70})
        deadlock = pool.submit(
            states_of, tmp_path / "deadlock", "order", *PP, until="hung", guilty=0
        )

    seen, _ = asleep.result()
    for state in ("stalled", "hung"):
        assert [(c["rank"], c["line"].split()[-1]) for c in seen[state]["culprits"]] == [
            (1, "planted_hold")
        ]
    assert (
        seen["hung"]["seconds_since_progress"] >= 55
        and "no sign of work" in seen["hung"]["evidence"]
    )

    seen, job = busy.result()
    assert seen.keys().isdisjoint({"hung", "stopped"}) and len(job.losses) == 12
    assert [each["rank"] for each in seen["stalled"]["culprits"]] == [1]
    assert "is stalled in step 5: rank 1" in job.output and "hung" not in job.output

    assert "No rank can go on" in deadlock.result()[0]["hung"]["evidence"]


def test_no_secret_is_stored(tmp_path, capsys):
    flags = [
        "--metrics-backend",
        "postgres://me:hidden1@db/x",
        "--auth-mode",
        "hidden2",
        "--retries",
        3,
    ]
    start(
        tmp_path, "leak", 1, *flags, env={"PLAIN": "hidden3", "MY_API_KEY": "hidden4"}, check=False
    )
    assert main(["report", str(tmp_path / "run"), "--html", str(tmp_path / "run/page.html")]) == 0
    assert "store.example/x" in capsys.readouterr().out
    stored = [path.read_text() for path in (tmp_path / "run").rglob("*") if path.is_file()]
    assert len(stored) > 4 and not re.search(r"hidden\d", "".join(stored))
    settings = json.loads((tmp_path / "run/rank-00000.jsonl").read_text().splitlines()[0])[
        "settings"
    ]
    assert (settings["retries"], settings["transformer_impl"]) == (3, "local")


def test_a_stall_in_every_tenth_step_is_reported_with_its_function(tmp_path, capsys):
    start(tmp_path, "tenth", 1, "--train-iters", 40)  # the last has no tick after it
    assert main(["report", str(tmp_path / "run"), "--json"]) == 0
    place = json.loads(capsys.readouterr().out)["slow_places"][0]
    assert place["line"].endswith(" in planted_stall")
    assert place["ranks"] == [1] and {20, 30, 40} <= set(place["steps"]) <= {10, 20, 30, 40}
    main(["report", str(tmp_path / "run")])
    assert "planted_stall" in capsys.readouterr().out


@pytest.mark.full
def test_captures_are_of_the_same_steps_on_all_ranks_and_change_no_loss(tmp_path, capsys):
    def capture(*words):
        assert main(["capture", str(tmp_path / "run"), *words, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    def ask(processes):
        wait_until(lambda: look(tmp_path).get("step_ms"))
        audit = capture("audit", "--steps", "1")
        assert audit["next"] == f"hotpath report {tmp_path / 'run'}"
        (step,) = audit["steps"]
        for rank, answer in enumerate(audit["answers"]):
            assert answer["audit"][0].startswith(f"audit of step {step} on rank {rank}.")
            assert "    path: go-on" in answer["audit"]
        profile = capture("profile", "--ranks", "1")
        assert (audit["ranks"], profile["ranks"]) == ([0, 1], [1])
        assert main(["trace", profile["directory"], "--json"]) == 0
        assert [rank["rank"] for rank in json.loads(capsys.readouterr().out)["ranks"]] == [1]
        return wait_until(lambda: look(tmp_path)["step"] > profile["steps"][-1] + 1)

    flags = ["--train-iters", 2000, "--global-batch-size", 8]
    job = start(tmp_path, "until_told", 1, *flags, meanwhile=ask)
    last = ["--exit-interval", max(job.losses)]
    stock = jobs.run(tmp_path / "stock", *jobs.SMALL, *flags, *last, *STOCK, forked=True)
    assert job.losses == stock.losses and "hung" not in job.output

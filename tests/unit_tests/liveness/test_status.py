"""`hotpath status` on simulated heartbeats. functional_tests/test_hangs.py has real jobs."""

import json
import threading
import time

import pytest

from megatron.hotpath.commands import main
from megatron.hotpath.formats.collectives import PendingCall
from megatron.hotpath.formats.pulse import Failure, GpuPosition
from megatron.hotpath.formats.request import Answer, Request
from megatron.hotpath.liveness import captures
from megatron.hotpath.liveness import pulses as reader
from megatron.hotpath.reports import show
from megatron.hotpath.reports.views import capture as capture_view
from tests.pulses import one, write

LONG_AGO = 1.0


@pytest.fixture
def status(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(reader, "_PATIENCE_SECONDS", 0.3)

    def of(heartbeats):
        assert main(["status", str(write(tmp_path, heartbeats)), "--json"]) == 0
        found = json.loads(capsys.readouterr().out)
        of.last = found
        return found["state"], [each["rank"] for each in found["culprits"]]

    return of


def job(guilty=(2,), only=None, **all_):
    return [
        one(
            rank, **{"waits": rank not in guilty} | all_ | (only if only and rank in guilty else {})
        )
        for rank in range(4)
    ]


SAVING = {"ordinary": False, "phase": "checkpoint"}
FIRST = {"ordinary": False, "step": 1, "steps_done": 0, "step_seconds": None}
ON_A_FILE = {"quiet_seconds": 0, "awaits_file": True}
ABORTED = Failure("DistBackendError: NCCL", 12, "gate", 5.0, [], secondary=True)
OUTSIDE = {"loop": "core", "outside": True, "ordinary": False, "phase": "outside"}
OUTSIDE |= {"between_steps": True, "timeout_seconds": 1800}
ROLLOUT = OUTSIDE | {"guilty": range(4)}
EVERY_RANK = [0, 1, 2, 3]
CASES = {
    "a first long rollout": (ROLLOUT | {"idle": 3000}, "running", []),
    "a rollout of over an hour": (ROLLOUT | {"idle": 9000}, "stalled", EVERY_RANK),
    "a gap that 100 steps never had": (
        ROLLOUT | {"idle": 301, "steps_done": 100},
        "stalled",
        EVERY_RANK,
    ),
    "a rollout past the flag": (
        ROLLOUT | {"limit_given": True, "timeout_seconds": 7},
        "running",
        [],
    ),
    "a rollout far past the flag": (
        ROLLOUT | {"idle": 1801, "limit_given": True},
        "hung",
        EVERY_RANK,
    ),
    "one rank generates for all": (OUTSIDE | {"idle": 200}, "running", []),
    "one rank is stuck between steps": (OUTSIDE | {"steps_done": 100}, "stalled", [2]),
    "the others wait for it in their step": ({"only": OUTSIDE, "idle": 100}, "stalled", [2]),
    "they wait until their timeout": (OUTSIDE | {"idle": 1801}, "hung", [2]),
    "a rank has died in a rollout": (
        ROLLOUT | {"guilty": (2,), "only": {"time": LONG_AGO}},
        "stalled",
        [2],
    ),
    "asleep": ({}, "stalled", [2]),
    "two asleep": ({"guilty": (0, 3)}, "stalled", [0, 3]),
    "all asleep": ({"guilty": range(4)}, "stalled", [0, 1, 2, 3]),
    "all in the collective": ({"guilty": ()}, "stalled", []),
    "not for long": ({"idle": 14}, "running", []),
    "long steps": ({"limit_seconds": 70}, "running", []),
    "one makes progress": ({"only": {"idle": 1}}, "running", []),
    "silent": ({"only": {"idle": 0, "time": LONG_AGO}}, "stalled", [2]),
    "no flight recorder": ({"stall": None}, "stalled", [2]),
    "stuck in a save": (SAVING, "stalled", [2]),
    "working in a save": (SAVING | {"only": {"quiet_seconds": 1}}, "running", []),
    "working for too long": (SAVING | {"idle": 301, "quiet_seconds": 1}, "stalled", [2]),
    "all saving": (SAVING | {"guilty": range(4)}, "running", []),
    "all saving, by the flag": (
        SAVING | {"guilty": range(4), "limit_given": True},
        "hung",
        [0, 1, 2, 3],
    ),
    "asleep for a minute": ({"idle": 61}, "hung", [2]),
    "all in the collective for a minute": ({"guilty": (), "idle": 61}, "hung", []),
    "a minute is not long for it": (
        {"idle": 71, "limit_seconds": 70, "quiet_seconds": 65},
        "stalled",
        [2],
    ),
    "busy in a step": ({"idle": 999, "only": {"quiet_seconds": 1}}, "stalled", [2]),
    "asleep in a callback": ({"idle": 599, "between_steps": True}, "stalled", [2]),
    "asleep in a save": (SAVING | {"idle": 599}, "stalled", [2]),
    "past the timeout": (SAVING | {"idle": 601}, "hung", [2]),
    "a longer timeout": (SAVING | {"idle": 601, "timeout_seconds": 3600}, "stalled", [2]),
    "on a slow file": ({"idle": 599, "only": ON_A_FILE}, "stalled", [2]),
    "on a dead file": ({"idle": 601, "only": ON_A_FILE}, "hung", [2]),
    "silent for minutes": ({"idle": 599, "only": {"time": LONG_AGO}}, "stalled", [2]),
    "silent past the timeout": ({"idle": 601, "only": {"time": LONG_AGO}}, "hung", [2]),
    "within the flag": ({"idle": 99, "limit_given": True, "timeout_seconds": 100}, "stalled", [2]),
    "past the flag": ({"limit_given": True, "timeout_seconds": 20}, "hung", [2]),
    "a first step": (FIRST, "starting", []),
    "finished": ({"ending": "finished"}, "finished", []),
    "all silent": ({"idle": 0, "time": LONG_AGO}, "stopped", []),
    "hung, then killed": ({"time": LONG_AGO}, "stopped", [2]),
    "hung, then timed out": (
        {
            "time": LONG_AGO,
            "ending": "exception",
            "failure": ABORTED,
            "only": {"ending": None, "failure": None},
        },
        "stopped",
        [2],
    ),
    "a NaN": ({"idle": 0, "ending": "exit", "exit_code": 17}, "stopped", []),
}


@pytest.mark.parametrize("name", CASES)
def test_verdicts(status, name):
    changes, *expected = CASES[name]
    assert status(job(**changes)) == tuple(expected)
    assert ("Cannot tell" in status.last["evidence"]) == (
        name.startswith(("all in the collective", "all silent"))
    )


@pytest.mark.parametrize(("idle", "after"), [(20, "a stall"), (70, "a hang")])
def test_a_job_that_was_cancelled_had_hung_only_on_evidence(status, idle, after):
    assert status(job(time=LONG_AGO, idle=idle)) == ("stopped", [2])
    assert f"after {after}" in status.last["evidence"]
    assert (status.last["had_stalled"], status.last["had_hung"]) == (True, idle > 60)


@pytest.mark.parametrize("doubt", ["none", "moving", "computing"])
def test_ranks_that_wait_for_each_other_are_hung_at_once(status, doubt):
    ranks = [one(rank, 2) for rank in range(2)]
    for each in ranks:
        each.stall.calls.pending = [PendingCall("0", "recv", peer=1 - each.rank)]
    ranks[1].stall.moving, ranks[1].waiting = doubt == "moving", doubt != "computing"
    assert status(ranks)[0] == ("hung" if doubt == "none" else "stalled")


def test_ranks_that_went_silent_in_a_launch_are_not_blamed(status, tmp_path):
    ranks = [
        one(rank, waits=rank != 2, time=time.time() if rank == 2 else LONG_AGO) for rank in range(4)
    ]
    launcher = "/opt/site-packages/torch/_inductor/runtime/static_triton_launcher.py"
    write(tmp_path, ranks)
    for rank in (0, 1, 3):
        stack = f'Thread 0x1 (most recent call first):\n  File "{launcher}", line 9 in run\n'
        (tmp_path / f"watch/rank-0000{rank}.stacks").write_text(stack)
    assert status(ranks) == ("stalled", [2])


def test_the_gpu_that_is_furthest_behind_is_named(status):
    ranks = job(guilty=())
    streams = [
        ("forward", 3, False),
        ("forward", 1, False),
        ("grad_sync", 4, True),
        ("gate", 5, True),
    ]
    for each, stream in zip(ranks, streams, strict=True):
        each.stall.stream = GpuPosition(*stream)
    assert status(ranks) == ("stalled", [1])


def test_a_rank_whose_clock_is_wrong_is_not_silent(status, tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "_PATIENCE_SECONDS", 30)
    skewed = {"time": time.time() - 7200}
    beat = threading.Timer(0.3, write, [tmp_path, [one(0, beat=1, **skewed)]])
    beat.start()
    assert status([one(0, **skewed), *job()[1:]]) == ("stalled", [2])


def test_an_earlier_attempt_is_not_mistaken_for_this_one(status):
    old = [one(rank, 8, time=LONG_AGO, started=1.0, attempt="0") for rank in range(8)]
    assert status([*old, *job(idle=0)]) == ("running", []) and not status.last["warnings"]
    same_name = job(time=LONG_AGO, started=1.0)
    starting = one(0, **FIRST | {"joined": False, "phase": "start-up", "step": 0})
    assert status([*same_name, starting]) == ("starting", [])


def test_a_missing_or_damaged_heartbeat_is_a_warning_and_no_culprit(status, tmp_path):
    assert status([one(0), one(1)]) == ("stalled", [])
    assert "nothing from ranks 2-3" in status.last["evidence"]
    (tmp_path / "watch/rank-00003.pulse").write_bytes(b'{"format":1,"att')
    assert status(job()[:3]) == ("stalled", [2]) and "rank 3" in status.last["warnings"][0]


def test_many_ranks_fit_on_a_screen_and_a_hostname_stays_text(tmp_path, capsys):
    ranks = [one(rank, 512, waits=rank != 77, hostname="[red]\x1b[2J") for rank in range(512)]
    for each in ranks[100:200]:
        each.stack = [*each.stack, f"/project/other.py:{each.rank} in elsewhere"]
    assert main(["status", str(write(tmp_path, ranks)), "--fail-on", "stalled"]) == 3
    printed = capsys.readouterr().out
    assert len(printed.splitlines()) < 40 and "rank 77, on [red]\\x1b[2J" in printed


def test_bad_input_is_one_message(tmp_path, capsys):
    assert main(["status", str(tmp_path / "none")]) == main(["status", str(tmp_path)]) == 2
    assert main(["status", str(write(tmp_path, [one(0, format=2)]))]) == 2
    said = capsys.readouterr().err.splitlines()
    assert len(said) == 3 and "newer hotpath" in said[2]


def test_a_request_that_nobody_answers_times_out(tmp_path, capsys):
    folder = str(write(tmp_path, job(idle=0)))
    assert main(["capture", folder, "audit", "--timeout", "0.1"]) == 1
    assert "timed out: no rank has answered" in capsys.readouterr().err
    assert main(["capture", folder, "stacks", "--ranks", "1,4"]) == 2
    assert main(["capture", folder, "profile", "--steps", "0"]) == 2


SILENT = {"idle": 0, "time": LONG_AGO}
# The job, and the next command with and without a step record.
FOLLOW_UPS = {
    "starting": (FIRST, "capture DIR stacks", "capture DIR stacks"),
    "running": ({"idle": 0}, "report DIR", "capture DIR stacks"),
    "stalled": ({}, "capture DIR stacks --ranks 2", "capture DIR stacks --ranks 2"),
    "a silent culprit": ({"only": SILENT}, "capture DIR stacks", "capture DIR stacks"),
    "finished": ({"ending": "finished"}, "report DIR", ""),
    "stopped": (SILENT, "report DIR", ""),
    "stopped in its first step": (FIRST | SILENT, "doctor", "doctor"),
}


@pytest.mark.parametrize("name", FOLLOW_UPS)
def test_the_next_command_is_one_that_works_and_adds_something(status, tmp_path, name):
    def next_command():
        status(job(**changes))
        return status.last["next"].replace(str(tmp_path), "DIR").removeprefix("hotpath ")

    changes, with_a_record, without = FOLLOW_UPS[name]
    assert next_command() == without
    (tmp_path / "rank-00000.jsonl").touch()
    assert next_command() == with_a_record


OURS = "/opt/megatron/hotpath"
WRAPPED = [
    "/opt/megatron/training/training.py:1 in pretrain",
    *[f"{OURS}/job/hosts/common/loop.py:40 in train"] * 11,  # as hotpath 0.1 stored them
    f"{OURS}/engine/hooks.py:75 in with_hooks",
    f"{OURS}/gpt/step.py:9 in forward_step",
    f"{OURS}/job/patches/eager/rope_tables.py:5 in passes_it_on",
    "/project/model.py:7 in doze",
    f"{OURS}/job/step/lazy.py:3 in read",
]


@pytest.mark.parametrize("command", ["status", "capture"])
def test_a_shown_stack_has_our_frame_only_where_that_was_running(tmp_path, capsys, command):
    write(tmp_path, job(only={"stack": WRAPPED}))
    if command == "status":
        main(["status", str(tmp_path)])
    else:
        asked = Request(number=1, kind="stacks", first_step=1, steps=1)
        answers = {2: Answer(format=1, rank=2, step=12, stack=WRAPPED)}
        show(capture_view.describe(captures.result_of(reader.read(tmp_path), asked, answers)))
    printed = capsys.readouterr().out
    assert all(f" in {name}" in printed for name in ("pretrain", "forward_step", "doze", "read"))
    assert not any(name in printed for name in ("loop.py", "with_hooks", "passes_it_on"))


@pytest.mark.parametrize("digests", [("a", "b", "a"), ("", "", "")], ids=["now", "hotpath 0.1"])
def test_a_capture_groups_equal_audits_and_sets_refusals_apart(tmp_path, digests):
    audits = [["stat x2"], ["open x2"], ["stat x3"]]
    answers = {
        rank: Answer(format=1, rank=rank, step=20, audit=audits[rank], audit_digest=digest)
        for rank, digest in enumerate(digests)
    }
    answers[3] = Answer(format=1, rank=3, step=20, refusal="it is busy")
    asked = Request(number=1, kind="audit", first_step=20, steps=1)
    running = reader.read(write(tmp_path, [one(rank, 5, idle=0) for rank in range(5)]))
    result = captures.result_of(running, asked, answers)
    assert result.audit_groups == [[1], [0, 2]]
    assert (result.refusals, result.unanswered) == ({"it is busy": [3]}, {4})


def test_a_failure_that_was_stored_without_a_kind_is_a_plain_error(tmp_path):
    write(tmp_path, [one(0, 1, failure=ABORTED, ending="exception")])
    path = tmp_path / "watch/rank-00000.pulse"
    stored = json.loads(path.read_text())
    del stored["failure"]["kind"]
    path.write_text(json.dumps(stored))
    failure = reader.read(tmp_path).heartbeats[0].failure
    assert (failure.kind, failure.text) == ("error", ABORTED.text)

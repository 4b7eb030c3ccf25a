"""`hotpath status` on simulated pulses. functional_tests/test_hangs.py has real jobs."""

import json
import threading
import time

import pytest

from megatron.hotpath.commands import main
from megatron.hotpath.formats.pulse import Failure, Stream
from megatron.hotpath.liveness import pulses as reader
from tests.pulses import one, write

LONG_AGO = 1.0


@pytest.fixture
def status(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(reader, "_PATIENCE_SECONDS", 0.3)

    def of(pulses):
        assert main(["status", str(write(tmp_path, pulses)), "--json"]) == 0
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
ABORTED = Failure("DistBackendError: NCCL", 12, "gate", 5.0, [], secondary=True)
CASES = {
    "asleep": ({}, "hung", [2]),
    "two asleep": ({"guilty": (0, 3)}, "hung", [0, 3]),
    "all asleep": ({"guilty": range(4)}, "hung", [0, 1, 2, 3]),
    "all in the collective": ({"guilty": ()}, "hung", []),
    "not for long": ({"idle": 14}, "running", []),
    "long steps": ({"limit_seconds": 70}, "running", []),
    "one makes progress": ({"only": {"idle": 1}}, "running", []),
    "silent": ({"only": {"idle": 0, "time": LONG_AGO}}, "hung", [2]),
    "no flight recorder": ({"stall": None}, "hung", [2]),
    "stuck in a save": (SAVING, "hung", [2]),
    "working in a save": (SAVING | {"only": {"quiet_seconds": 1}}, "running", []),
    "working for too long": (SAVING | {"idle": 301, "quiet_seconds": 1}, "hung", [2]),
    "all saving": (SAVING | {"guilty": range(4)}, "running", []),
    "all saving, by the flag": (
        SAVING | {"guilty": range(4), "limit_given": True},
        "hung",
        [0, 1, 2, 3],
    ),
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
        name in ("all in the collective", "all silent")
    )


def test_the_gpu_that_is_furthest_behind_is_named(status):
    ranks = job(guilty=())
    streams = [
        ("forward", 3, False),
        ("forward", 1, False),
        ("grad_sync", 4, True),
        ("gate", 5, True),
    ]
    for each, stream in zip(ranks, streams, strict=True):
        each.stall.stream = Stream(*stream)
    assert status(ranks) == ("hung", [1])


def test_a_rank_whose_clock_is_wrong_is_not_silent(status, tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "_PATIENCE_SECONDS", 30)
    skewed = {"time": time.time() - 7200}
    beat = threading.Timer(0.3, write, [tmp_path, [one(0, beat=1, **skewed)]])
    beat.start()
    assert status([one(0, **skewed), *job()[1:]]) == ("hung", [2])


def test_an_earlier_attempt_is_not_mistaken_for_this_one(status):
    old = [one(rank, 8, time=LONG_AGO, started=1.0, attempt="0") for rank in range(8)]
    assert status([*old, *job(idle=0)]) == ("running", []) and not status.last["warnings"]
    same_name = job(time=LONG_AGO, started=1.0)
    starting = one(0, **FIRST | {"joined": False, "phase": "start-up", "step": 0})
    assert status([*same_name, starting]) == ("starting", [])


def test_a_missing_or_damaged_pulse_is_a_warning_and_no_culprit(status, tmp_path):
    assert status([one(0), one(1)]) == ("hung", [])
    assert "nothing from ranks 2-3" in status.last["evidence"]
    (tmp_path / "watch/rank-00003.pulse").write_bytes(b'{"format":1,"att')
    assert status(job()[:3]) == ("hung", [2]) and "rank 3" in status.last["warnings"][0]


def test_many_ranks_fit_on_a_screen_and_a_hostname_stays_text(tmp_path, capsys):
    ranks = [one(rank, 512, waits=rank != 77, hostname="[red]\x1b[2J") for rank in range(512)]
    for each in ranks[100:200]:
        each.stack = [*each.stack, f"/project/other.py:{each.rank} in elsewhere"]
    assert main(["status", str(write(tmp_path, ranks)), "--fail-on", "hung"]) == 3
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

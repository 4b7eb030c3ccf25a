"""The watchdog's guards, each in a process of its own: it takes over faulthandler."""

import errno
import gc
import json
import os
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import pytest
import torch

from megatron.hotpath.formats import request
from megatron.hotpath.formats.phases import Phase
from megatron.hotpath.job.monitors.watchdog import flight_recorder, rank_stacks, remote_stacks
from megatron.hotpath.job.monitors.watchdog.activity import Activity
from megatron.hotpath.job.monitors.watchdog.progress import Progress
from megatron.hotpath.job.step import phases
from tests import jobs, venvs

GOOD = {"number": 1, "kind": "stacks", "first_step": 1, "steps": 1}


def test_only_a_file_that_we_alone_can_write_is_read(tmp_path, monkeypatch):
    path = tmp_path / "request"
    path.write_text("mine")
    path.chmod(0o644)
    assert request.read(path, b"") == request.read(path, b"min") == b"mine"

    (tmp_path / "link").symlink_to(path)
    os.mkfifo(tmp_path / "pipe")
    for name in ("link", "pipe"):
        with pytest.raises(OSError):
            request.read(tmp_path / name, b"")
    path.chmod(0o664)
    with pytest.raises(PermissionError):
        request.read(path, b"")
    path.chmod(0o644)
    monkeypatch.setattr(os, "geteuid", lambda: path.stat().st_uid + 1)
    with pytest.raises(PermissionError):
        request.read(path, b"")


@pytest.mark.parametrize(
    "change",
    [{"number": "../x"}, {"kind": "eval"}, {"steps": 10**6}, {"path": "/x"}, {"format": 2}],
)
def test_a_request_is_plain_data(change):
    assert msgspec.json.decode(json.dumps(GOOD), type=request.Request).kind == "stacks"
    with pytest.raises(msgspec.ValidationError):
        msgspec.json.decode(json.dumps(GOOD | change), type=request.Request)


@pytest.mark.parametrize(
    ("trouble", "said"),
    [("full", "No space left"), ("hung", ""), ("pause", ""), ("ray", "")],
)
def test_training_goes_on_and_ends(tmp_path, trouble, said):
    script = Path(__file__).with_name("watched.py")
    done = venvs.run(
        sys.executable, script, trouble, cwd=tmp_path, env=jobs.environment(), timeout=90
    )
    assert done.stdout == "trained\n" and said in done.stderr
    assert done.stderr.count("[hotpath]") == bool(said)


def test_another_process_can_read_our_stack_whatever_its_names():
    memory = os.open("/proc/self/mem", os.O_RDONLY)
    layout = remote_stacks.find_layout(memory)
    for name in ("plain", "é", "模型", "𐐀"):
        code = compile(f"def {name}():\n\n    return read()", f"/{name}.py", "exec")
        exec(code, scope := {"read": lambda: remote_stacks.stacks(memory, layout)})
        assert (f"/{name}.py", 3, name) in scope[name]()[layout.training_thread]
    os.close(memory)


@pytest.mark.parametrize("blocked_in", ["a FIFO", "a lock", "a pipe"])
def test_a_wait_for_a_file_is_told_from_idleness(tmp_path, blocked_in):
    os.mkfifo(tmp_path / "fifo")
    program = {
        "a FIFO": "open('fifo')",
        "a lock": "[fcntl.flock(f, fcntl.LOCK_EX) for f in (open('x', 'w'), open('x', 'w'))]",
        "a pipe": "os.read(os.pipe()[0], 1)",
    }[blocked_in]
    command = [sys.executable, "-uc", f"import fcntl, os; print(); {program}"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        activity, signs = Activity(child.pid, 0.1), []
        for _ in range(3):
            time.sleep(0.5)
            signs.append(activity.since_last_call(waiting=False))
        child.kill()
    assert signs[0].working and not signs[-1].working
    assert signs[-1].awaits_file == (blocked_in != "a pipe")


def test_no_flight_recorder_is_dumped_on_a_torch_where_that_can_crash(monkeypatch):
    monkeypatch.setattr(flight_recorder.dist, "is_initialized", lambda: True)
    dumped = []
    monkeypatch.setattr(
        flight_recorder, "_recorded", lambda only_active: dumped.append(version) or []
    )
    for version in ("2.9.1", "2.14.0a0+abc.nv26.7", "2.14.1+cu130", "2.15.0a0+abc"):
        monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
        flight_recorder.snapshot()
    assert dumped == ["2.14.1+cu130", "2.15.0a0+abc"]


def test_looking_at_a_stack_keeps_nothing_in_it_alive():
    def forward():
        activation = threading.Event()
        with ThreadPoolExecutor() as pool:
            stack = pool.submit(rank_stacks.training_stack, threading.get_ident()).result()
            pool.submit(rank_stacks.all_stacks).result()
        assert any(frame.endswith(" in forward") for frame in stack)
        return weakref.ref(activation)

    gc.disable()
    try:
        assert forward()() is None
    finally:
        gc.enable()


def failure_of(action):
    progress = Progress()
    with pytest.raises(Exception) as raised:
        phases.run(Phase.FORWARD, action)
    progress.note_error(raised.value)
    return progress.failure


def raising(error):
    def action():
        raise error

    return action


def check(value, rejection_func):
    """Return an action that makes one of Megatron's checks, with reruns disabled."""

    def action():
        from megatron.core.rerun_state_machine import RerunMode, RerunStateMachine

        machine = RerunStateMachine(mode=RerunMode.DISABLED)
        machine.should_run_forward_backward(None)
        machine.validate_result(torch.tensor(value), rejection_func, "found NaN")

    return action


def out_of_memory_and_then_a_clean_up_that_fails():
    try:
        raise torch.cuda.OutOfMemoryError("no room")
    finally:
        raise KeyError("range")


KINDS = {
    "torch's allocator": (raising(torch.cuda.OutOfMemoryError("no room")), "gpu_memory"),
    "CUDA": (raising(RuntimeError("CUDA error: out of memory")), "gpu_memory"),
    "the first in a chain": (out_of_memory_and_then_a_clean_up_that_fails, "gpu_memory"),
    "Python's allocator": (lambda: bytearray(2**62), "host_memory"),
    "a tensor on the host": (lambda: torch.empty(2**60, dtype=torch.uint8), "host_memory"),
    "a fork": (raising(OSError(errno.ENOMEM, "no room")), "host_memory"),
    "a NaN": (check(float("nan"), torch.isnan), "nan"),
    "an Inf": (check(float("inf"), torch.isinf), "nan"),
    "a spike": (check(9.0, lambda loss: loss > 5), "error"),
    "only the words": (raising(RuntimeError("found NaN, or ran out of memory")), "error"),
}


@pytest.mark.parametrize("name", KINDS)
def test_a_failures_kind_comes_from_the_errors_type_or_origin(name, monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)  # for Megatron's message
    action, kind = KINDS[name]
    failure = failure_of(action)
    assert failure.kind == kind
    assert name != "a spike" or failure.stack[-1].endswith(" in validate_result")


def test_a_failures_stack_leaves_out_our_hidden_wrappers():
    stack = failure_of(raising(KeyError())).stack
    assert [frame.split()[-1] for frame in stack] == ["failure_of", "action"]

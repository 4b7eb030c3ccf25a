"""The watchdog's guards, each in a process of its own: it takes over faulthandler."""

import gc
import json
import os
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import pytest

from megatron.hotpath.formats import request
from megatron.hotpath.job.recording.watch import threads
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
    [("full", "No space left"), ("hung", ""), ("pause", "")],
)
def test_training_goes_on_and_ends(tmp_path, trouble, said):
    script = Path(__file__).with_name("watched.py")
    done = venvs.run(
        sys.executable, script, trouble, cwd=tmp_path, env=jobs.environment(), timeout=90
    )
    assert done.stdout == "trained\n" and said in done.stderr
    assert done.stderr.count("[hotpath]") == bool(said)


def test_looking_at_a_stack_keeps_nothing_in_it_alive():
    def forward():
        activation = threading.Event()
        with ThreadPoolExecutor() as pool:
            stack = pool.submit(threads.training_stack, threading.get_ident()).result()
            pool.submit(threads.all_stacks).result()
        assert any(frame.endswith(" in forward") for frame in stack)
        return weakref.ref(activation)

    gc.disable()
    try:
        assert forward()() is None
    finally:
        gc.enable()

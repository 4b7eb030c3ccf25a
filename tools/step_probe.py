"""Runs a training script and measures each step from outside, with or without the patches.

    python tools/step_probe.py OUT_DIR PLAN SCRIPT <Megatron flags>

Writes OUT_DIR/probe-RANK.json: each step's time, loss, gradient norm, file calls and host waits.
PLAN is JSON from a step's number to what changes there: {"4": {"count_waits": true}}, and likewise
"nvtx" (true or false), "file_delay_us", "kernel_us" (on the simulated GPU), "mark" (name each step
to strace), "pause" (a socket: wait there until told to go on), "thread_times" (note the CPU time of
Python's other threads) and "callgrind" (a library whose `next_step` is called as each step begins).

Where tests/gpu_tests/count_waits.c is preloaded, each step also has the CUDA runtime's own counts.
The simulated GPU adds its launches, and the time that those on the default stream take.

The benchmark and the tests share this. It does not use hotpath's own audit or record, which are
among the things that it checks.
"""

import _io
import builtins
import collections
import ctypes
import functools
import io
import json
import os
import posix
import resource
import runpy
import socket
import sys
import threading
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from types import CodeType
from typing import Any

import torch

from megatron import hotpath

type Function = Callable[..., Any]

# The ways in which Python learns a tensor's value.
_READS = ("item", "tolist", "numpy", "__bool__", "__float__", "__int__", "__index__")
# These read tensors that live on the host in a GPU run too: Adam's step count and RNG state.
_HOST_ONLY = {"_get_value", "fork"}
_FILE_CALLS = ("stat", "lstat", "open", "access", "listdir", "scandir", "readlink")
_LOOPS = ("megatron/training/training.py", "megatron/bridge/training/train.py")
_TOOL = sys.monitoring.COVERAGE_ID

_library = functools.cache(ctypes.CDLL)
_PRELOADED = ctypes.CDLL(None)
_RUNTIME_COUNTS = {
    name: ctypes.c_long.in_dll(_PRELOADED, name)
    for name in ("runtime_waits", "pageable_reads", "simgpu_launches", "simgpu_busy_ns")
    if hasattr(_PRELOADED, name)
}

now: dict[str, Any] = {"file_delay_us": 0, "mark": False}
_synchronize = torch.cuda.synchronize  # the uncounted one
counts: collections.Counter[str] = collections.Counter()
waits: collections.Counter[str] = collections.Counter()


def _wait_counted(original: Function) -> Function:
    def wait(*args: Any, **kwargs: Any) -> Any:
        frame: Any = sys._getframe(1)
        # On a CPU, a torch function mode passes on a read that has been counted already.
        again = frame.f_code.co_name == "__torch_function__"
        if not again and frame.f_code.co_name not in _HOST_ONLY:
            while frame.f_back and not _is_megatron(frame.f_globals["__name__"]):
                frame = frame.f_back
            waits[f"{frame.f_globals['__name__']}.{frame.f_code.co_name}"] += 1
        return original(*args, **kwargs)

    return wait


def _is_megatron(module: str) -> bool:
    return module.startswith("megatron.") and not module.startswith(
        "megatron.hotpath.job.patches.cpu"
    )


def count_waits() -> None:
    """Count the operations that torch says synchronise a GPU, or on a CPU, tensor reads."""
    torch.cuda.synchronize = _wait_counted(torch.cuda.synchronize)
    if torch.cuda.is_available():
        warnings.filterwarnings("always", message="called a synchronizing CUDA operation")
        show, count = warnings.showwarning, _wait_counted(lambda *args: None)

        def show_or_count(text: Any, *rest: Any) -> None:
            (count if "called a synchronizing" in str(text) else show)(text, *rest)

        warnings.showwarning = show_or_count  # type: ignore[assignment]
        torch.cuda.set_sync_debug_mode("warn")
    else:
        for name in _READS:
            setattr(torch.Tensor, name, _wait_counted(getattr(torch.Tensor, name)))


def _is_a_helper(thread: threading.Thread) -> bool:
    # Python did not start autograd's threads, and knows them as dummies.
    return thread is not threading.main_thread() and not thread.name.startswith("Dummy")


def _slowed(original: Function) -> Function:
    """Simulates a network filesystem, for the calls that Python makes."""

    @functools.wraps(original)
    def file_call(*args: Any, **kwargs: Any) -> Any:
        if not _is_a_helper(threading.current_thread()):
            counts["file_calls"] += 1
            until = time.perf_counter() + now["file_delay_us"] / 1e6
            while time.perf_counter() < until:  # a sleep would overshoot
                pass
        return original(*args, **kwargs)

    return file_call


def _change(changes: dict[str, Any]) -> None:
    from megatron.core import utils

    if "file_delay_us" in changes and not hasattr(os.stat, "__wrapped__"):
        for module in (os, posix):
            for name in _FILE_CALLS:
                setattr(module, name, _slowed(getattr(module, name)))
        builtins.open = io.open = _io.open = _slowed(io.open)  # pickle looks for it in _io
    if "nvtx" in changes:
        utils.configure_nvtx_profiling(changes["nvtx"])
    if changes.get("count_waits"):
        count_waits()
    if "kernel_us" in changes:
        ctypes.c_double.in_dll(_PRELOADED, "simgpu_kernel_us").value = changes["kernel_us"]
    now.update(changes)
    if "pause" in changes:
        if torch.cuda.is_available():
            _synchronize()  # or the GPU would still be at work in another job's turn
        turns = _connection(changes["pause"])
        turns.send(b".")
        turns.recv(1)


@functools.cache
def _connection(path: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(path)
    return connection


def _begin_step(plan: dict[str, Any], steps: list[dict[str, Any]]) -> None:
    from megatron.core.rerun_state_machine import get_rerun_state_machine

    if steps:  # a step lasts until the next begins, so its logging is included
        seconds = time.perf_counter() - steps[-1]["start"]
        steps[-1].update(seconds=seconds, waits=dict(waits), file_calls=counts["file_calls"])
        steps[-1].update(cpu_seconds=time.process_time() - steps[-1].pop("cpu_start"))
        steps[-1].update({name: count.value for name, count in _RUNTIME_COUNTS.items()})
    number = get_rerun_state_machine().current_iteration + 1  # every loop keeps this count
    _change(plan.get(str(number), {}))
    if "callgrind" in now:
        _library(now["callgrind"]).next_step()
    if now["mark"]:
        os.access(f"/step-probe/{number}", os.F_OK)
    waits.clear()
    counts.clear()
    for count in _RUNTIME_COUNTS.values():
        count.value = 0
    steps.append({"step": number, "start": time.perf_counter(), "cpu_start": time.process_time()})
    if now.get("thread_times"):
        started = (thread.ident for thread in threading.enumerate() if _is_a_helper(thread))
        clocks = map(time.pthread_getcpuclockid, filter(None, started))
        steps[-1]["other_threads_seconds"] = sum(map(time.clock_gettime, clocks))


def _watch(plan: dict[str, Any], steps: list[dict[str, Any]]) -> None:
    """Watches the loop's own train_step. A wrapper would be part of what is being measured."""
    monitoring, events = sys.monitoring, sys.monitoring.events

    def started(code: CodeType, offset: int) -> object:
        if code.co_name != "train_step" or not code.co_filename.endswith(_LOOPS):
            return monitoring.DISABLE
        if not steps:
            monitoring.set_local_events(_TOOL, code, events.PY_START | events.PY_RETURN)
            monitoring.set_events(_TOOL, 0)
        _begin_step(plan, steps)
        return None

    def returned(code: CodeType, offset: int, result: Any) -> None:
        steps[-1].update(loss=result[0].get("lm loss"), grad_norm=result[5])  # read at the end

    monitoring.use_tool_id(_TOOL, "step probe")
    monitoring.register_callback(_TOOL, events.PY_START, started)
    monitoring.register_callback(_TOOL, events.PY_RETURN, returned)
    monitoring.set_events(_TOOL, events.PY_START)


def main() -> None:
    folder, plan = Path(sys.argv[1]), json.loads(sys.argv[2])
    del sys.argv[:3]
    sys.path[0] = str(Path(sys.argv[0]).resolve().parent)
    hotpath.install()
    steps: list[dict[str, Any]] = []
    _watch(plan, steps)
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    finally:
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        peaks = {"peak_bytes": resident, "peak_reserved_bytes": resident}
        if torch.cuda.is_available():
            peaks["peak_bytes"] = torch.cuda.max_memory_allocated()
            peaks["peak_reserved_bytes"] = torch.cuda.max_memory_reserved()
        text = json.dumps({"steps": steps, **peaks}, default=float)
        (folder / f"probe-{os.environ.get('RANK', '0')}.json").write_text(text)


if __name__ == "__main__":
    main()

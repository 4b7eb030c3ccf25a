"""The sentinel: a small process beside each rank, which reports while the rank can run no Python.

A rank cannot write its heartbeat while one thread keeps the GIL, or while its process is stopped.
The sentinel notices that the rank's ticks have ceased, and writes the rank's stacks and signs of
work into its `.stacks` file. It sends the rank no signal, and ends with it. If the rank dies, the
sentinel writes that, and whether the kernel has just killed for memory.

The process runs as `python -ISB` and imports this module, so import nothing heavy here.
"""

import contextlib
import functools
import itertools
import json
import os
import select
import signal
import struct
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from megatron.hotpath.base import host_memory
from megatron.hotpath.job.monitors.watchdog import remote_stacks

_REPORT_SECONDS = 2.5  # the first report comes this long after the last tick, and so does each next
_BUSY = 0.1  # share of a core. A thread that waits for the GIL uses about 0.01
# In reports. A reader takes only the file's end, so the stacks must be near the end.
_REPEAT_STACKS_EVERY = 100
_DISMISSED = b"!"
_START = f"import sys; sys.path += sys.argv[2:]; from {__name__} import main; main(sys.argv[1])"


class Sentinel:
    """Starts the sentinel from the rank, and sends it ticks. Create it on the training thread."""

    def __init__(self) -> None:
        # The pipe's reading end stays open here too, since a script may have made SIGPIPE fatal.
        self._descriptors = list(os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC))
        self._layout = None
        with contextlib.suppress(OSError):  # without this file, only the last heartbeat has a stack
            self._descriptors.append(os.open("/proc/self/mem", os.O_RDONLY))
            self._layout = remote_stacks.find_layout(self._descriptors[-1])
        os.register_at_fork(after_in_child=self.stop)

    def start(self, stacks_file: int, root: Path) -> None:
        import subprocess

        import psutil

        if not self._descriptors:  # the job is over already
            return
        ticks, _, *memory = self._descriptors
        kills = host_memory.kills_file(host_memory.cgroups(root))
        task = json.dumps([os.getpid(), self._layout, stacks_file, kills, ticks, *memory])
        path = [Path(__file__).parents[__name__.count(".")], Path(psutil.__file__).parents[1]]
        subprocess.run(
            [sys.executable, "-ISBc", _START, task, *path],
            # Pass no other variable, so that no profiler or preloaded library attaches to it.
            env={"LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", "")},
            pass_fds=[stacks_file, ticks, *memory],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            check=True,
        )

    def tick(self, message: bytes = b".") -> None:
        """Tell the sentinel that the rank still runs Python."""
        for writing_end in self._descriptors[1:2]:
            with contextlib.suppress(BlockingIOError):
                os.write(writing_end, message)

    def dismiss(self) -> None:
        """End the sentinel, and tell it that the rank has not died."""
        self.tick(_DISMISSED)

    def stop(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.pop())


def _stack_dump(memory: int | None, layout: remote_stacks.Layout | None) -> str:
    """Return the rank's stacks in faulthandler's format, or none if they change as we read."""
    found: dict[int, list[remote_stacks.Frame]] = {0: []}
    with contextlib.suppress(OSError, ValueError, OverflowError, KeyError, struct.error):
        if memory is not None and layout:
            first, second = (remote_stacks.stacks(memory, layout) for _ in range(2))
            found = (
                second if first[layout.training_thread] == second[layout.training_thread] else found
            )
    lines = []
    for thread, stack in found.items():
        lines.append(f"Thread {thread:#x} (most recent call first):\n")
        lines += [f'  File "{file}", line {line or 0} in {name}\n' for file, line, name in stack]
    return "".join(lines)


def _report_while_silent(pid: int, ticks: int, file: int, stacks: Callable[[], str]) -> None:
    from megatron.hotpath.job.monitors.watchdog.activity import Activity

    activity, written, end = Activity(pid, _BUSY), "", 0
    began = worked = time.monotonic() - _REPORT_SECONDS
    for count in itertools.count():
        signs, text, now = activity.since_last_call(waiting=False), stacks(), time.monotonic()
        worked = now if signs.working or signs.moved_bytes or signs.awaits_file else worked
        state = "stopped" if signs.stopped else "file" if signs.only_awaits_file else "held"
        report = f"Silent for {now - began:.1f} s, quiet for {now - worked:.1f} s: {state}\n"
        emptied = os.fstat(file).st_size < end  # a heartbeat got through, and emptied the file
        if text != written or emptied or count % _REPEAT_STACKS_EVERY == 0:
            report, written = text + report, text
        with contextlib.suppress(OSError):
            os.write(file, report.encode(errors="replace"))
        if threading.active_count() == 1:  # a sync may queue behind a checkpoint
            threading.Thread(target=os.fdatasync, args=[file], daemon=True).start()  # for NFS
        end = os.fstat(file).st_size
        if select.select([ticks], [], [], _REPORT_SECONDS)[0]:
            return


def main(task: str) -> None:
    """Run the sentinel's process. `task` is the JSON that `Sentinel.start` passes."""
    pid, layout, file, kills_file, ticks, *memory = json.loads(task)
    layout = remote_stacks.Layout(*layout) if layout else None
    stacks = functools.partial(_stack_dump, next(iter(memory), None), layout)
    kills = host_memory.KillCounter(kills_file)
    kills.recent()
    if os.fork():  # detach, since the rank's script may wait for all of its children
        return
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)  # the rank may handle one, and go on
    while True:
        if not select.select([ticks], [], [], _REPORT_SECONDS)[0]:
            with contextlib.suppress(Exception):  # as when the rank ends during the report
                _report_while_silent(pid, ticks, file, stacks)
        elif not (received := os.read(ticks, 1 << 16)):
            line = f"Process {pid} has ended. Recent kills for memory: {kills.recent()}\n"
            os.write(file, line.encode())
            return os.fdatasync(file)  # also flush what faulthandler wrote, if the rank crashed
        elif _DISMISSED in received:
            return
        else:
            kills.recent()

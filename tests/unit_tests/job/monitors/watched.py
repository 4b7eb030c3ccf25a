"""Empty steps under a watchdog: on a full or hung disk, with a pause, or with an error on Ray."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

from megatron.hotpath.formats.phases import Phase
from megatron.hotpath.job.monitors.watchdog.files import WatchFiles
from megatron.hotpath.job.monitors.watchdog.watchdog import Watchdog
from megatron.hotpath.job.step import phases
from megatron.hotpath.liveness import pulses
from tests.pulses import one

trouble = sys.argv[1]
if trouble == "full":
    full, write = os.open("/dev/full", os.O_WRONLY), os.pwrite
    os.pwrite = lambda fd, *rest: write(full, *rest)
elif trouble == "hung":
    os.fdatasync = lambda fd: threading.Event().wait()

watchdog = Watchdog(Path("run").absolute(), one(0, 1), lambda: None)
watchdog.start()
for phases.step in range(1, 41):
    phases.run(Phase.ITERATION, time.sleep, 0.1)
if trouble == "pause":
    resume = subprocess.Popen(["sh", "-c", f"sleep 12; kill -CONT {os.getpid()}"])
    WatchFiles.write_heartbeat = lambda *args: None  # which would empty the file
    os.kill(os.getpid(), signal.SIGSTOP)
    resume.wait()
    dump = pulses.read_stack_dump(Path("run/watch/rank-00000.stacks"))
    assert dump.report.state == "stopped" and dump.stacks[-1][0].startswith(__file__)
    # The pause itself says nothing of whether it works.
    time.sleep(1)
    assert watchdog.heartbeat.quiet_seconds < 5
elif trouble == "hung":
    time.sleep(4)
    assert pulses.read(Path("run")).heartbeats[0].beat >= 3
elif trouble == "ray":
    watchdog.heartbeat.in_ray, write = True, os.pwrite
    os.pwrite = lambda *args: time.sleep(0.2) or write(*args)
    for key in ("caught", "fatal"):
        with contextlib.suppress(KeyError):
            phases.run(Phase.ITERATION, {}.pop, key)
        # From here on, the driver may kill the worker.
        assert key in pulses.read(Path("run")).heartbeats[0].failure.text
watchdog.close()
print("trained")

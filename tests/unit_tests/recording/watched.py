"""Empty steps under a watchdog, on a disk that is full or hung, or with a pause among them."""

import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

from megatron.hotpath.formats.phases import Phase
from megatron.hotpath.job.recording.watch.files import Files
from megatron.hotpath.job.recording.watch.watchdog import Watchdog
from megatron.hotpath.job.step import phases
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
    # Longer than any wait of ours. Stacks that were written as it ends could crash the process.
    resume = subprocess.Popen(["sh", "-c", f"sleep 12; kill -CONT {os.getpid()}"])
    Files.beat = lambda *args: None  # which would empty the file
    os.kill(os.getpid(), signal.SIGSTOP)
    resume.wait()
    time.sleep(0.5)
    assert Path("run/watch/rank-00000.stacks").read_text() == ""
watchdog.close()
print("trained")

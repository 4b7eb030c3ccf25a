"""Empty steps under a watchdog, on a disk that is full or hung, or with a fork among them."""

import os
import sys
import threading
import time
from pathlib import Path

from megatron.hotpath.formats.phases import Phase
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
if trouble == "fork":
    if not (child := os.fork()):
        sys.exit()  # through Python's own clean-up, which waits for faulthandler's timer
    os.waitpid(child, 0)
watchdog.close()
print("trained")

"""Read when, and as part of which launch, this rank was started."""

import os
import sys
import time
from pathlib import Path

# Together, these variables are the same on every rank, and differ from one launch to the next.
_ATTEMPT = ("SLURM_JOB_ID", "SLURM_RESTART_COUNT", "TORCHELASTIC_RUN_ID", "MASTER_PORT")


def attempt_name() -> str:
    """Return a name that the ranks of this launch share, and that a requeued job does not."""
    return "/".join(os.environ.get(name, "") for name in _ATTEMPT)


def in_ray_worker() -> bool:
    """Return whether Ray started this process, and will end it when it sees fit."""
    main = str(getattr(sys.modules.get("__main__"), "__file__", ""))
    return main.endswith("/ray/_private/workers/default_worker.py")


def launch_time() -> float | None:
    """Return the Unix time at which this process began, or None if /proc does not say."""
    try:
        ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19])
    except (OSError, ValueError, IndexError):
        return None
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK")

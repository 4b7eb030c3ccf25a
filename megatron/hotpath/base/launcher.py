"""How this rank was launched."""

import os
import time
from pathlib import Path

# Alike on every rank, and changed from one attempt to the next.
_ATTEMPT = ("SLURM_JOB_ID", "SLURM_RESTART_COUNT", "TORCHELASTIC_RUN_ID", "MASTER_PORT")


def attempt_name() -> str:
    return "/".join(os.environ.get(name, "") for name in _ATTEMPT)


def launch_time() -> float | None:
    """The Unix time at which this process began."""
    try:
        ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19])
    except (OSError, ValueError, IndexError):
        return None
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK")

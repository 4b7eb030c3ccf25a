"""Prints a line in the job's own log when the job stalls, and another if it turns out to be hung.

Only the first and the last rank read the other ranks' files, and only while they are stalled
themselves. The last rank prints only if the first is silent.
"""

import contextlib
import shlex
import time
from pathlib import Path

from megatron.hotpath.base import console
from megatron.hotpath.base.errors import HotpathError
from megatron.hotpath.base.text import one_line
from megatron.hotpath.formats.pulse import Heartbeat
from megatron.hotpath.job.step import threads
from megatron.hotpath.liveness import pulses, verdict

_LONGEST_PAUSE_SECONDS = 60


class Announcer:
    def __init__(self, directory: Path, rank: int, world_size: int) -> None:
        self._directory, self._rank = directory, rank
        self._may_announce = rank in (0, world_size - 1)
        self._announced, self._checking = "", False  # the state last announced
        self._next_check = 0.0

    def on_heartbeat(self, heartbeat: Heartbeat) -> None:
        over = heartbeat.idle_seconds - heartbeat.limit_seconds
        if over < 0 and self._announced:
            self._announced = ""
            console.warn(f"the job is running again, in step {heartbeat.step}")
        busy = self._announced == "hung" or self._checking or time.monotonic() < self._next_check
        if over >= 0 and self._may_announce and not busy:
            # Check less and less often, since start-up can keep a large job waiting for long.
            self._next_check = time.monotonic() + min(over / 4, _LONGEST_PAUSE_SECONDS)
            self._checking = True
            # Reading the files can take long, and must not delay the next heartbeat.
            threads.start("status", self._check)

    def _check(self) -> None:
        with contextlib.suppress(HotpathError, OSError, ValueError):
            job = pulses.read(self._directory)
            status = verdict.of(job)
            is_news = status.is_stuck and status.state != self._announced
            if is_news and (self._rank == 0 or 0 not in job.alive):
                self._announced = status.state
                more = f"hotpath status {shlex.quote(str(self._directory))}"
                console.warn(one_line(f"{status.headline} {status.evidence} For more: {more}"))
        self._checking = False

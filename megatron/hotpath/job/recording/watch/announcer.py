"""One short verdict on a hang, in the job's own log.

Only the first and the last rank read the others' files, and only while they are stalled themselves.
The last speaks only if the first is silent.
"""

import contextlib
import shlex
import threading
import time
from pathlib import Path

from megatron.hotpath.base import console
from megatron.hotpath.base.errors import HotpathError
from megatron.hotpath.base.text import one_line
from megatron.hotpath.formats.pulse import Pulse
from megatron.hotpath.job.recording.watch import threads
from megatron.hotpath.liveness import pulses, verdict

_LONGEST_PAUSE_SECONDS = 60


class Announcer:
    def __init__(self, directory: Path, rank: int, world_size: int) -> None:
        self._directory, self._rank = directory, rank
        self._on_duty = rank in (0, world_size - 1)
        self._said = self._looking = False
        self._next_look = 0.0

    def consider(self, own: Pulse) -> None:
        over = own.idle_seconds - own.limit_seconds
        if over < 0 and self._said:
            self._said = False
            console.warn(f"the job is running again, in step {own.step}")
        busy = self._said or self._looking or time.monotonic() < self._next_look
        if over >= 0 and self._on_duty and not busy:
            # Less and less often, since start-up can keep a large job waiting for long.
            self._next_look = time.monotonic() + min(over / 4, _LONGEST_PAUSE_SECONDS)
            self._looking = True
            # On a thread of its own: reading can take longer than a beat.
            threading.Thread(target=self._look, name=f"{threads.OURS}verdict", daemon=True).start()

    def _look(self) -> None:
        with contextlib.suppress(HotpathError, OSError, ValueError):
            job = pulses.read(self._directory)
            found = verdict.of(job)
            if found.state == "hung" and (self._rank == 0 or 0 not in job.heard):
                self._said = True
                more = f"hotpath status {shlex.quote(str(self._directory))}"
                console.warn(one_line(f"{found.headline} {found.evidence} For more: {more}"))
        self._looking = False

"""Connects `hotpath capture` to the job. These swaps are part of the `watchdog` patch.

The watchdog's threads poll for requests and write the answers, so even a hung rank can answer.
"""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from megatron.hotpath.job.loops import CORE, LOOPS, Loop
from megatron.hotpath.job.monitors.watchdog import patch as watchdog

if TYPE_CHECKING:
    from megatron.hotpath.job.monitors.capture.captures import Captures
    from megatron.hotpath.job.monitors.watchdog.watchdog import Watchdog

_captures: "Captures | None" = None


def _attach(started: "Watchdog") -> None:
    global _captures
    from megatron.hotpath.job.monitors.capture.captures import Captures  # it needs msgspec

    _captures = Captures(started)


@contextlib.contextmanager
def _training(loop: Loop) -> Iterator[None]:
    with _captures.serving(loop) if watchdog.current and _captures else contextlib.nullcontext():
        yield


watchdog.on_start.append(_attach)

SWAPS = [loop.while_training(_training) for loop in (*LOOPS, CORE)]

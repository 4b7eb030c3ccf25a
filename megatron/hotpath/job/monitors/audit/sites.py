"""Counts and times one rank's file calls and host waits, by call site."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from time import perf_counter
from types import FrameType
from typing import NamedTuple

import torch

from megatron.hotpath.formats.known_sites import Cause
from megatron.hotpath.formats.phases import Phase
from megatron.hotpath.job.step import frames, phases, stacks, threads

MAX_PATHS = 3  # kept per site: a loader may open a new file each time

# Frames of torch and Python that stand between a caller and its callee, and tell the reader
# nothing.
_WRAPPERS = (
    "/torch/nn/modules/module.py",
    "/torch/overrides.py",
    "/torch/utils/_contextlib.py",
    "/contextlib.py",
    "warnings.py",
)


class Frame(NamedTuple):
    file: str
    line: int
    function: str


class Site(NamedTuple):
    """What makes two calls the same call: their kind, their phase or thread, and their stack."""

    cause: Cause
    call: str
    phase: str
    thread: str  # "" for the training thread
    background: bool  # the step does not wait for this thread
    stack: tuple[Frame, ...]  # outermost first
    reason: str = ""  # why one of our patches left this wait in place


@dataclass
class Tally:
    count: int = 0
    seconds: float = 0.0
    paths: list[str] = field(default_factory=list)  # one more than is shown, if there are more

    def add(self, other: "Tally") -> None:
        self.count += other.count
        self.seconds += other.seconds
        self.paths = list(dict.fromkeys([*self.paths, *other.paths]))[: MAX_PATHS + 1]


def _stack(frame: FrameType | None) -> tuple[Frame, ...]:
    """Return the stack down to `frame`, from Megatron's `train`, the script or a loader's loop."""
    frames: list[Frame] = []
    while frame is not None:
        file, function = frame.f_code.co_filename, frame.f_code.co_qualname
        if file == "<frozen runpy>":  # what is above this only launched the script
            break
        if file.startswith("<frozen importlib"):  # an import is one site, however deep it goes
            frames = [Frame("<import>", 0, "import")]
        elif not (stacks.has_role(file, stacks.Role.HIDDEN) or file.endswith(_WRAPPERS)):
            # A schedule runs its first and last microbatches from lines of their own. Drop the line
            # number, so that they are one site.
            schedule = frames and function.startswith("forward_backward_")
            frames.append(Frame(file, 0 if schedule else frame.f_lineno, function))
            if (function == "train" and "/megatron/" in file) or function == "_worker_loop":
                break
        frame = frame.f_back
    return tuple(reversed(frames))


class SiteCounter:
    def __init__(self) -> None:
        self.sites: dict[Site, Tally] = {}
        self.calls_on_our_threads = 0  # a user can do nothing about these, so they get no site
        self._training_thread = threading.get_ident()
        self._waiting: set[int] = set()

    def count_call(self, cause: Cause, call: str, path: str = "") -> Tally:
        """Count a call that this thread is making. Return its tally, for the caller to time."""
        nesting = [Phase.OUTSIDE if phases.thread else Phase.ITERATION, *phases.stack]
        phase = (Phase.EVALUATION if Phase.EVALUATION in nesting else nesting[-1]).key
        if threading.get_ident() == self._training_thread:
            place = phase, "", False
        # Autograd's thread, which the training thread waits for.
        elif torch._C._current_graph_task_id() >= 0:
            place = phase, "autograd", False
        elif threads.is_ours(name := threading.current_thread().name):
            self.calls_on_our_threads += 1
            return Tally()
        else:
            place = "", name, True
        reason = frames.wait_reason if cause == "host_sync" else ""
        site = Site(cause, call, *place, _stack(sys._getframe()), reason)
        tally = self.sites.setdefault(site, Tally())
        tally.count += 1
        if path and path not in tally.paths and len(tally.paths) <= MAX_PATHS:
            tally.paths.append(path)
        return tally

    def is_waiting(self) -> bool:
        """Return whether this thread is inside `wait`."""
        return threading.get_ident() in self._waiting

    @contextlib.contextmanager
    def wait(self, call: str) -> Iterator[None]:
        """Count and time a host wait. Any wait inside it counts as part of the same wait."""
        if self.is_waiting():
            yield
            return
        tally = self.count_call("host_sync", call)
        self._waiting.add(threading.get_ident())
        began = perf_counter()
        try:
            yield
        finally:
            tally.seconds += perf_counter() - began
            self._waiting.remove(threading.get_ident())

"""Tracks the training thread's progress: when each phase begins and ends, and what it raised.

This is the only part of the watchdog that runs on the training thread.
"""

import bisect
import contextlib
import errno
import re
import statistics
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from time import monotonic

import torch
import torch.distributed as dist

from megatron.hotpath.base import redaction
from megatron.hotpath.formats import frames, pulse
from megatron.hotpath.formats.memory import OutOfMemory
from megatron.hotpath.formats.phases import Phase
from megatron.hotpath.job.step import phases, stacks
from megatron.hotpath.job.step.check_queue import FINITE_TESTS, is_another_ranks_fault
from megatron.hotpath.job.step.raised import checkpoint_failures, is_an_error

_ITERATION, _TRAIN_STEP = Phase.ITERATION, Phase.TRAIN_STEP
_OCCASIONAL = (Phase.CHECKPOINT, Phase.EVALUATION, Phase.OFFLOAD)
_MOST_MARKS = 100_000  # a user's own loop may have no iteration, which would empty the list
# Characters of an error's text. Redaction comes before the cut, since it finds only whole secrets.
_MOST_READ, _MOST_KEPT = 100_000, 500
_USUAL_STEPS, _PERIOD_STEPS = 9, 64
_STALL_SECONDS, _LATELY_STEPS = 0.3, 1000
_COMMUNICATION_WORDS = (
    "gloo",
    "nccl",
    "connection",
    "distbackenderror",
    "distnetworkerror",
    "tcpstore",
)
# torch raises these as a plain RuntimeError, so only the text of torch, CUDA or NCCL tells them.
_HOST_ALLOCATOR = "DefaultCPUAllocator"
_OUT_OF_GPU_MEMORY = re.compile(
    r"CUDA( driver| runtime)? ?error: out of memory|Cuda failure (2 )?'out of memory'|"
    r"\[CUDA\]: out of memory|CUDA_ERROR_OUT_OF_MEMORY|Failed to CUDA calloc|"
    r"CU(BLAS|DNN)_STATUS_(ALLOC|INTERNAL_ERROR_DEVICE_ALLOCATION)_FAILED",
    re.IGNORECASE,
)
_WORKER_KILLED = re.compile(r"DataLoader worker \(pid \d+\) is killed by signal: Killed")


class Progress(phases.Listener):
    order = phases.Order.TIMING

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self.phase_outside_steps = pulse.START_UP  # start-up, and later shutdown
        self.marks = [monotonic()]  # when each phase of the current step began or ended
        self.in_step = False
        self.steps_done = 0
        # The marks of the recent ordinary steps, of the model that trained last and of each.
        self.usual: deque[list[float]] = deque()
        self._usual_of: dict[int, deque[list[float]]] = {}
        # The longest time between two steps, in a loop on Core, and when the latest ended.
        self.longest_gap = 0.0
        self._steps_ended: deque[float] = deque(maxlen=_PERIOD_STEPS)
        self._gap_before_training = 0.0
        self.on_failure: Callable[[], None] = lambda: None
        self.failure: pulse.Failure | None = None
        self.loading = False  # a checkpoint is being loaded, or its load has raised
        # Returns the state of the GPU at an error of the kind "gpu_memory".
        self.describe_gpu: Callable[[BaseException], OutOfMemory | None] = lambda error: None
        self._ordinary = False
        self._alert_until = 0  # `stalled_lately` holds until this many steps are done
        self._outer_exception = sys.exception()  # training may run inside a script's `except`

    def enter(self, phase: Phase) -> None:
        self.failure = None  # training goes on, so the script has caught the error
        if phases.thread:  # a loop on Core may change its thread, or retry a step in an `except`
            self.thread, self._outer_exception = phases.thread, sys.exception()
        if phase is _ITERATION:
            self.marks = [now := monotonic()]
            self.in_step, self._ordinary = True, phases.model in self._usual_of
            self.usual = self._usual_of.get(phases.model, deque())
            if self._steps_ended:
                self.longest_gap = max(self.longest_gap, now - self._steps_ended[-1])
        else:
            self.marks.append(monotonic())
            if phase in _OCCASIONAL:
                self._ordinary = False

    def exit(self, phase: Phase) -> None:
        marks = self.marks
        marks.append(monotonic())
        if (error := sys.exception()) is not None and error is not self._outer_exception:
            # Note it now: the callers' clean-up may hang, or raise another error.
            self.note_error(error)
        elif phase is _ITERATION:
            self.steps_done += 1
            self._steps_ended.append(marks[-1])
            if phases.model not in self._usual_of:
                self.usual = self._usual_of[phases.model] = deque(maxlen=_USUAL_STEPS)
            if self._ordinary:
                last = self.usual[-1] if self.usual else marks
                if marks[-1] - marks[0] > last[-1] - last[0] + _STALL_SECONDS:
                    self._alert_until = self.steps_done + _LATELY_STEPS
                self.usual.append(marks)
        if phase is _ITERATION or len(marks) > _MOST_MARKS:
            self.in_step, self.marks = False, marks[-1:]

    def enter_a_loop_on_core(self, ready_seconds: float) -> None:
        self.phase_outside_steps, self._gap_before_training = Phase.OUTSIDE.key, ready_seconds

    @property
    def expected_gap(self) -> float:
        """The longest that this loop has stayed outside a step.

        At first, that includes the time from its set-up to its first step, which may be a rollout.
        """
        early = self.steps_done < pulse.STEPS_THAT_SHOW_THE_GAPS
        return max(self.longest_gap, self._gap_before_training if early else 0)

    def period_seconds(self, span: float) -> float:
        """Return the mean time between updates, in the `span` seconds that lately had the most."""
        ends = list(self._steps_ended)
        most = max((bisect.bisect(ends, end + span) - i for i, end in enumerate(ends)), default=0)
        if most < len(ends):
            return span / most
        return (ends[-1] - ends[0]) / len(ends) if ends else 0.0  # they all fit in one span

    def leave_the_loop(self) -> None:
        self.phase_outside_steps, self.marks = pulse.SHUTDOWN, [monotonic()]

    @property
    def phase(self) -> str:
        stack = phases.stack[:]
        inner = next(
            (phase for phase in stack if phase in _OCCASIONAL), stack[-1] if stack else None
        )
        if inner is None:
            return self.phase_outside_steps
        return Phase.OTHER.key if inner in (_ITERATION, _TRAIN_STEP) else inner.key

    @property
    def ordinary(self) -> bool:
        """Whether a step is under way whose usual length is known: no save and no evaluation."""
        occasional = any(phase in _OCCASIONAL for phase in phases.stack[:])
        return self.in_step and bool(self.usual) and not occasional

    @property
    def stalled_lately(self) -> bool:
        return self.steps_done < self._alert_until

    @property
    def step_seconds(self) -> float | None:
        """The median length of the recent ordinary steps."""
        return (
            statistics.median([m[-1] - m[0] for m in usual])
            if (usual := list(self.usual))
            else None
        )

    def note_error(self, error: BaseException | None) -> None:
        """Keep the first error of a step. From a chain of errors, keep the one that began it."""
        if self.failure or not is_an_error(error):
            return
        if isinstance(error, StopIteration) and phases.thread:  # the loop has used up its data
            return
        raised = cause = _first_in_chain(error)
        secondary, stack = is_another_ranks_fault(cause), _traceback_of(cause)
        if failures := checkpoint_failures(raised):
            own = failures.get(dist.get_rank() if dist.is_initialized() else 0)
            secondary = own is None
            if own:
                cause = own[0]
                stack += [frames.frame(each.filename, each.lineno, each.name) for each in own[1]]
        text, kind = _redacted_text(cause), _kind_of(cause)
        consequence = "" if raised is error else f" (which led to {_redacted_text(error)})"
        gpu = None
        if kind == "gpu_memory":
            with contextlib.suppress(Exception):  # the job's own error must be the one that it sees
                gpu = self.describe_gpu(cause)
        elif kind == "error" and isinstance(cause, RuntimeError):  # as torch.distributed's all are
            secondary |= any(word in text.lower() for word in _COMMUNICATION_WORDS)
        self.failure = pulse.Failure(
            text=text + consequence,
            step=phases.step,
            phase=self.phase,
            time=time.time(),
            stack=stack,
            secondary=secondary,
            kind=kind,
            gpu=gpu,
        )
        self.on_failure()


def _first_in_chain(error: BaseException) -> BaseException:
    chain = [error]
    while (earlier := chain[-1].__context__) and earlier not in chain:
        if chain[-1].__suppress_context__ and not chain[-1].__cause__:
            break
        chain.append(earlier)
    return chain[-1]


def _redacted_text(error: BaseException) -> str:
    text = "".join(traceback.format_exception_only(error)).strip()
    return redaction.without_own_secrets(text[:_MOST_READ])[:_MOST_KEPT]


def _traceback_of(error: BaseException) -> list[str]:
    """Return the error's frames without our hidden wrappers, unless one of those raised it."""
    stack = [
        frames.frame(frame.f_code.co_filename, line, frame.f_code.co_name)
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    callers = [each for each in stack[:-1] if not stacks.has_role(each, stacks.Role.HIDDEN)]
    return callers + stack[-1:]


def _kind_of(error: BaseException) -> pulse.FailureKind:
    if isinstance(error, MemoryError) or (
        isinstance(error, OSError) and error.errno == errno.ENOMEM
    ):
        return "host_memory"
    if isinstance(error, RuntimeError):
        text = "".join(traceback.format_exception_only(error))[:_MOST_READ]
        if _WORKER_KILLED.search(text):
            return "killed"
        if _HOST_ALLOCATOR in text:
            return "host_memory"
        if isinstance(error, torch.cuda.OutOfMemoryError) or _OUT_OF_GPU_MEMORY.search(text):
            return "gpu_memory"
        if _is_a_failed_nan_check(error):
            return "nan"
    return "error"


def _is_a_failed_nan_check(error: BaseException) -> bool:
    """Return whether Megatron's `validate_result` raised the error in a test for NaN or Inf.

    Its other tests, such as that for a loss spike, raise the same type from the same line.
    """
    for frame, _ in list(traceback.walk_tb(error.__traceback__))[-1:]:
        if frame.f_code.co_name == "validate_result":
            return any(frame.f_locals.get("rejection_func") is test for test in FINITE_TESTS)
    return False

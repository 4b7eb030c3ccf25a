"""Holds a step's NaN and Inf checks until the gate. See patches/checks/deferred_checks.py."""

import contextlib
import enum
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import torch

from megatron.hotpath.job.step import frames, gate, lazy
from megatron.hotpath.job.step.device import training_device

_WHY_THE_GATE_WAITS = "The one read that a step needs: it keeps a NaN from the weights."
FINITE_TESTS = (torch.isnan, torch.isinf)

# Upstream's validate_result, and the test, message, args and kwargs to give it.
type Check = tuple[Callable[..., None], Callable[..., Any], str, tuple[Any, ...], dict[str, Any]]


class Rejection(NamedTuple):
    """A check that a value failed by not being finite."""

    message: str
    number: int | None = None  # how many checks with that message the step had made by then


class Rerun(enum.Enum):
    """How a step whose check has failed can run again."""

    MEGATRONS = enum.auto()  # the rerun state machine is about to run it again
    RESUMED = enum.auto()  # likewise, from the checkpoint that an earlier attempt saved
    OFFERED = enum.auto()  # the machine has the batches and generators, but would not use them
    OURS = enum.auto()  # reruns are disabled, so the batches must be read again
    OVER = enum.auto()  # the value only showed in the machine's rerun


class Investigator(Protocol):
    """Looks for the origin of a NaN. The gate makes each of these calls on all ranks or on none."""

    def begin(self, rejection: Rejection | None, iterators: list[Any], rerun: Rerun) -> bool:
        """Look at the failed step, and return whether it is to run again. All ranks agree."""

    def finish(self, *, repeated: bool, stops: bool) -> None:
        """Give the verdict if the job stops. `repeated`: a check failed here in the rerun."""


investigator: Investigator | None = None  # the `nan-origin` patch sets this


def _summed_over_ranks(tensor: torch.Tensor) -> list[float]:
    if torch.distributed.is_initialized():
        torch.distributed.all_reduce(tensor)
    return lazy.read(tensor)


def ranks_where(true_here: bool) -> list[int]:
    """Return the ranks that passed true. This costs one collective and one read."""
    world = torch.distributed
    rank, size = (world.get_rank(), world.get_world_size()) if world.is_initialized() else (0, 1)
    votes = torch.zeros(size, dtype=torch.float64, device=training_device())
    votes[rank].fill_(true_here)
    return [rank for rank, vote in enumerate(_summed_over_ranks(votes)) if vote]


def is_non_finite(result: Any) -> bool:
    return isinstance(result, torch.Tensor | float) and not torch.as_tensor(result).isfinite().all()


def stopped_for_another_rank(message: str) -> RuntimeError:
    """Return the error for a rank that stops only because a check failed on another.

    Its type is upstream's, so it is marked by an attribute, which `is_another_ranks_fault` reads.
    """
    error = RuntimeError(message)
    vars(error)["hotpath_another_rank"] = True
    return error


def is_another_ranks_fault(error: BaseException) -> bool:
    return getattr(error, "hotpath_another_rank", False)


class Copies:
    """Copies of the values to check. The NaN check and the Inf check of one value share a copy.

    A deferred check needs one, since the schedule divides the loss in place and may then free it.
    """

    def __init__(self) -> None:
        self.tensors: list[torch.Tensor] = []
        self._last: Any = None
        self._last_version: int | None = None

    def take(self, value: torch.Tensor, is_a_copy: bool = False) -> torch.Tensor:
        version = None if value.is_inference() else value._version
        if value is not self._last or version is None or version != self._last_version:
            self._last, self._last_version = value, version
            value = value.detach() if value.requires_grad else value
            self.tensors.append(value if is_a_copy else value.clone())
        return self.tensors[-1]


class CheckQueue:
    """One step's deferred checks.

    It needs no lock: autograd's thread adds to it only while the training thread waits in backward.
    """

    def __init__(self) -> None:
        self.cleared = False  # true in the gate, once all ranks have reported no failure
        self.of_gradients = self._given_copies = False
        self.open(frames.Caller("", False), 0)
        self.investigating: Investigator | None = None
        # Set during a rerun that only the investigator wants. It then stops the job.
        self.stop_after_rerun: Callable[[], None] | None = None

    def open(self, caller: frames.Caller, thread: int) -> None:
        """Begin a step, and drop any checks that a step which raised has left behind."""
        self.opened_by, self.thread = caller, thread
        gate.ruled_out.clear()
        self.error: RuntimeError | None = None  # a fatal failure, held until all ranks can stop
        self.rejected: tuple[str, Any] | None = None  # the message and the value behind `error`
        self.non_finite: str | None = None  # the message of a fatal check that saw such a value
        self.failed_again = False  # a check in the rerun saw a NaN or an Inf
        self._reset()

    def _reset(self) -> None:
        self._checks: list[tuple[Any, Check, Any]] = []
        self._copies, self._untested = Copies(), Copies()

    @contextlib.contextmanager
    def given_copies(self, of_gradients: bool = False) -> Iterator[None]:
        """Queue the block's checks without copying their values, which nothing else will change."""
        self._given_copies, self.of_gradients = True, of_gradients
        try:
            yield
        finally:
            self._given_copies = self.of_gradients = False

    def add(self, result: Any, check: Check, call: Any, copy: bool = True) -> None:
        if copy:
            result = self._copies.take(result, self._given_copies)
        self._checks.append((result, check, call))

    def add_untested(self, result: Any, check: Check, call: Any) -> None:
        """Add a check that is made only if another fails, or if this step has no other."""
        self._checks.append((self._untested.take(result), check, call))

    def all_ranks_clear(self, alarmed: bool) -> bool:
        """Return whether no check failed on any rank. This costs one all-reduce and one read."""
        flags = torch.zeros(1 + len(gate.Risk), dtype=torch.float64, device=training_device())
        failed = flags[0]
        if alarmed or self.error is not None:
            failed.fill_(1)
        for risk in gate.open_risks():
            flags[risk].fill_(1)
        alike: dict[Any, list[torch.Tensor]] = {}
        for value in self._copies.tensors or self._untested.tensors:
            alike.setdefault((value.dtype, value.shape, value.device), []).append(value)
        for values in alike.values():
            # Zero times NaN or Inf is NaN. NCCL can be set to abort on one, so we send a count.
            failed += (torch.stack(values) * 0).sum().isnan()
        with frames.explaining_waits(_WHY_THE_GATE_WAITS):
            counts = _summed_over_ranks(flags)
        if counts[0]:
            return False
        self._reset()
        gate.ruled_out.update(risk for risk in gate.Risk if not counts[risk])
        return True

    def replay(self, machine: Any) -> None:
        """Make the queued checks now, each under the identity that it was given at the time."""
        if not self._checks:
            return
        checks, counts = self._checks, machine.validation_counts
        first_iteration_complete = machine.first_iteration_complete
        self._reset()
        machine.validation_counts = counts.copy()
        machine.first_iteration_complete = True  # otherwise upstream checks nothing
        try:
            for result, (validate, test, message, args, kwargs), call in checks:
                if call is not None:
                    machine.validation_counts[call.caller] = call.sequence - 1
                    validate(machine, result, test, message, *args, **kwargs)
                elif self.error is None:  # reruns are disabled: no identities, and failures raise
                    try:
                        validate(machine, result, test, message, *args, **kwargs)
                    except RuntimeError as error:
                        self.rejected = message, result
                        # The gate raises it later, where this frame would only be noise.
                        self.error = error.with_traceback(error.__traceback__.tb_next)  # type: ignore[union-attr]
        finally:
            machine.validation_counts = counts
            machine.first_iteration_complete = first_iteration_complete


def queue_of(machine: Any) -> CheckQueue:
    try:
        return machine._hotpath_checks
    except AttributeError:
        return vars(machine).setdefault("_hotpath_checks", CheckQueue())

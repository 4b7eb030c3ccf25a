"""The checks of one step, waiting for the gate. See patches/deferred_checks.py."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from megatron.hotpath.job.step import late

FINITE_TESTS = (torch.isnan, torch.isinf)

# Upstream's validate_result, and the test, message, args and kwargs to give it.
type Check = tuple[Callable[..., None], Callable[..., Any], str, tuple[Any, ...], dict[str, Any]]


def _summed_over_ranks(tensor: torch.Tensor) -> list[float]:
    if torch.distributed.is_initialized():
        torch.distributed.all_reduce(tensor)
    return late.read(tensor)


def ranks_where(true_here: bool) -> list[int]:
    """One collective and one read."""
    world = torch.distributed
    rank, size = (world.get_rank(), world.get_world_size()) if world.is_initialized() else (0, 1)
    votes = torch.zeros(size, dtype=torch.float64, device=late.device())
    votes[rank].fill_(true_here)
    return [rank for rank, vote in enumerate(_summed_over_ranks(votes)) if vote]


class Copies:
    """The schedule divides the loss in place, and a pipeline stage may free it. So a check that is
    made later needs a copy, which the NaN and the Inf check of one value share."""

    def __init__(self) -> None:
        self.tensors: list[torch.Tensor] = []
        self._last: Any = None
        self._last_version = 0

    def take(self, value: torch.Tensor, is_a_copy: bool = False) -> torch.Tensor:
        version = value._version
        if value is not self._last or version != self._last_version:
            self._last, self._last_version = value, version
            value = value.detach() if value.requires_grad else value
            self.tensors.append(value if is_a_copy else value.clone())
        return self.tensors[-1]


class CheckQueue:
    """The autograd thread adds to it only while the training thread waits for backward."""

    def __init__(self) -> None:
        self.cleared = False  # the gate has just heard from all ranks that nothing is wrong
        self._given_copies = False
        self.open("", 0)

    def open(self, caller: str, thread: int) -> None:
        """A step begins. One that ended in an exception may have left checks behind."""
        self.opened_by, self.thread = caller, thread
        self.error: RuntimeError | None = None  # a fatal failure, held until all ranks can stop
        self.non_finite: str | None = None  # the message of a fatal check that saw such a value
        self._reset()

    def _reset(self) -> None:
        self._checks: list[tuple[Any, Check, Any]] = []
        self._copies = Copies()

    @contextlib.contextmanager
    def given_copies(self) -> Iterator[None]:
        """For checks of values that nothing else will change."""
        self._given_copies = True
        try:
            yield
        finally:
            self._given_copies = False

    def add(self, result: Any, check: Check, call: Any, copy: bool = True) -> None:
        if copy:
            result = self._copies.take(result, self._given_copies)
        self._checks.append((result, check, call))

    def all_ranks_clear(self, alarmed: bool) -> bool:
        """One all-reduce and one read, whatever this rank has queued."""
        flag = late.on_device(alarmed or self.error is not None, torch.float64)
        alike: dict[Any, list[torch.Tensor]] = {}
        for value in self._copies.tensors:
            alike.setdefault((value.dtype, value.shape, value.device), []).append(value)
        for values in alike.values():
            # Zero times NaN or Inf is NaN. NCCL can be set to abort on one, so it stays here.
            flag += (torch.stack(values) * 0).sum().isnan()
        clear = _summed_over_ranks(flag) == [0]
        if clear:
            self._reset()
        return clear

    def replay(self, machine: Any) -> None:
        """Make the queued checks now, each under the identity that it was given at the time."""
        if not self._checks:
            return
        checks, counts = self._checks, machine.validation_counts
        first_iteration_complete = machine.first_iteration_complete
        self._reset()
        machine.validation_counts = counts.copy()
        machine.first_iteration_complete = True  # or upstream would check nothing
        try:
            for result, (validate, test, message, args, kwargs), call in checks:
                if call is not None:
                    machine.validation_counts[call.caller] = call.sequence - 1
                    validate(machine, result, test, message, *args, **kwargs)
                elif self.error is None:  # reruns are disabled: no identities, and failures raise
                    try:
                        validate(machine, result, test, message, *args, **kwargs)
                    except RuntimeError as error:
                        self.error = error
        finally:
            machine.validation_counts = counts
            machine.first_iteration_complete = first_iteration_complete


def queue_of(machine: Any) -> CheckQueue:
    try:
        return machine._hotpath_checks
    except AttributeError:
        return vars(machine).setdefault("_hotpath_checks", CheckQueue())

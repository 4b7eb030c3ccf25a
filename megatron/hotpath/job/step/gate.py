"""Questions that the ranks settle at the gate, to avoid a wait later in the step.

The gate is the point between backward and the optimizer where Megatron's rerun state machine asks
all ranks whether a check failed. It is the one place in a step where the host must read the GPU.

After the update, stock Megatron also asks all ranks whether one skipped it, whether the time limit
has passed, and whether one has had a signal to exit. If every rank can rule those out at the gate,
nobody has to wait for the answers.
"""

import contextlib
import enum
from collections.abc import Callable, Iterator


class Risk(enum.IntEnum):
    """Something that may happen later in the step. The value is its index in the gate's tensor."""

    SKIPPED_UPDATE = 1  # index 0 counts the failed checks
    TIME_LIMIT = 2
    EXIT_SIGNAL = 3


ruled_out: set[Risk] = set()  # by all ranks, at this step's gate

_tests: dict[Risk, Callable[[], bool]] = {}


@contextlib.contextmanager
def testing_for(risk: Risk, is_possible: Callable[[], bool]) -> Iterator[None]:
    """Call `is_possible` at each gate, to learn whether this rank can rule the risk out."""
    _tests[risk] = is_possible
    try:
        yield
    finally:
        _tests.pop(risk, None)
        ruled_out.clear()


def open_risks() -> list[Risk]:
    """Return the risks that this rank cannot rule out, which include any that has no test."""
    return [risk for risk in Risk if risk not in _tests or _tests[risk]()]

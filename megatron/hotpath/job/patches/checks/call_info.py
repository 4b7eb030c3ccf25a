"""Removes the `stat` call under the gradient hook.

Each NaN check asks the rerun state machine who is calling. Up to Core 0.18 the answer starts with
`inspect.getframeinfo`, which calls `stat` on the caller's source file, and is then thrown away.
Every version also looks up the rank and builds two tuples per check.

A step makes the same checks as the one before, so we cache the checks' identities and only count.
They are upstream's own (message, rank, sequence) tuples, and go into checkpoints unchanged.
"""

from types import ModuleType
from typing import Any

from megatron.hotpath.base.wrapping import Function
from megatron.hotpath.engine import ITSELF, CannotApply, Patch, Swap

_MAX_MESSAGES = 4096  # a script might put the step number into its messages


def _cached(original: Function, module: ModuleType) -> Function:
    if (module.Caller._fields, module.Call._fields) != (
        ("message", "rank"),
        ("caller", "sequence"),
    ):
        raise CannotApply("a call's identity is not (message, rank, sequence)")
    known: dict[str, tuple[Any, dict[int, Any]]] = {}
    counts_seen = rank = None

    def _get_validation_call_info(self: Any, message: str) -> Any:
        nonlocal counts_seen, rank
        counts = self.validation_counts
        # Upstream makes new counts for each pass. The rank changes only on an in-process restart.
        if counts is not counts_seen:
            previous, rank, counts_seen = rank, module.safe_get_rank(), counts
            if rank != previous or len(known) > _MAX_MESSAGES:
                known.clear()
        try:
            caller, calls = known[message]
        except KeyError:
            caller, calls = known[message] = module.Caller(message, rank), {}
        sequence = counts[caller] = counts[caller] + 1
        try:
            return calls[sequence]
        except KeyError:
            return calls.setdefault(sequence, module.Call(caller, sequence))

    return _get_validation_call_info


PATCH = Patch(
    name="call-info",
    reason="Every NaN check looks up its rank and, up to Core 0.18, calls stat on a source file.",
    swaps=(
        Swap(
            "megatron.core.rerun_state_machine:RerunStateMachine._get_validation_call_info",
            _cached,
            needs=("Caller", "Call", "safe_get_rank"),
            parameters=("message",),
            stands_for=(ITSELF, "safe_get_rank"),
        ),
    ),
)

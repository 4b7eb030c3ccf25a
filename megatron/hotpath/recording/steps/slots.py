"""Every moment of a step belongs to one slot: a phase, at work or waiting for other ranks."""

from collections.abc import Sequence

from megatron.hotpath.record_format import PHASES, Spent

# A phase's index is its slot at work, and that plus WAIT is its slot waiting.
WAIT = len(PHASES)
IDLE = 2 * WAIT  # between steps
COUNT = IDLE + 1

GC = PHASES.index("gc")
OTHER = PHASES.index("other")
# train_step outside any phase: its work is `other`, and its waits are the pipeline's.
SCHEDULE = PHASES.index("pipeline")

_ABSORBING = (PHASES.index("checkpoint"), PHASES.index("evaluation"))
_COMPUTE = (PHASES.index("forward"), PHASES.index("backward"))


def transitions(*, on_device: bool, pipelined: bool) -> dict[str, list[int]]:
    """For each phase, the slot that entering it leads to from each slot."""
    targets = {name: slot for slot, name in enumerate(PHASES)}
    targets["train_step"] = SCHEDULE if pipelined else OTHER
    targets["gate"] += WAIT
    if on_device:  # its stream waits on other streams in ways that no wrapper sees
        targets["grad_sync"] += WAIT
    # The forward passes of an evaluation are evaluation.
    return {
        name: [slot if slot == IDLE or slot % WAIT in _ABSORBING else to for slot in range(COUNT)]
        for name, to in targets.items()
    }


def timed_waits(*, in_compute: bool) -> list[bool]:
    """For each slot, whether a collective made there is timed as a wait."""
    return [
        slot < WAIT and slot not in _ABSORBING and (in_compute or slot not in _COMPUTE)
        for slot in range(COUNT)
    ]


def fold(ns: Sequence[float]) -> tuple[Spent, Spent]:
    """From nanoseconds by slot to the record's phases and their waits."""
    us = [int(value / 1000) if value > 0 else 0 for value in ns]
    us[OTHER] += us[SCHEDULE]
    us[SCHEDULE] = 0
    waits = us[WAIT:IDLE]
    return Spent(*map(int.__add__, us, waits)), Spent(*waits)

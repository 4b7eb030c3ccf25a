"""Every moment of a step belongs to one slot: a phase, at work or waiting for other ranks."""

from collections.abc import Sequence

from megatron.hotpath.formats.phases import MARKED, OCCASIONAL, PHASES, Phase

# A phase's index is its slot at work, and that plus WAIT is its slot waiting.
WAIT = len(PHASES)
# On a GPU, a wait in a sampled pass. It still counts as work, as in all the other passes.
SAMPLED = 2 * WAIT
IDLE = 3 * WAIT  # between steps
COUNT = IDLE + 1

GC = PHASES.index("gc")
OTHER = PHASES.index("other")
FORWARD = PHASES.index("forward")
BACKWARD = PHASES.index("backward")
OPTIMIZER = PHASES.index("optimizer")
# train_step outside any phase: its work is `other`, and its waits are the pipeline's.
SCHEDULE = PHASES.index("pipeline")

_ABSORBING = tuple(map(PHASES.index, OCCASIONAL))
COMPUTE = (FORWARD, BACKWARD)
BETWEEN_PASSES = (OTHER, SCHEDULE)

# As a pass ends: its slot, and the step's seconds so far in that phase at work, in that phase
# waiting, and waiting for other stages.
type PassEnd = tuple[int, float, float, float]


def pass_end(slot: int, spent: Sequence[float]) -> PassEnd:
    return slot, spent[slot] + spent[slot + SAMPLED], spent[slot + WAIT], spent[SCHEDULE + WAIT]


def transitions(*, on_device: bool, pipelined: bool) -> dict[Phase, list[int]]:
    """For each phase, the slot that entering it leads to from each slot."""
    targets = {phase: PHASES.index(phase.key) for phase in MARKED if phase.key in PHASES}
    targets[Phase.TRAIN_STEP] = SCHEDULE if pipelined else OTHER
    targets[Phase.GATE] += WAIT
    if on_device:  # its stream waits on other streams in ways that no wrapper sees
        targets[Phase.GRAD_SYNC] += WAIT
    # The forward passes of an evaluation are evaluation.
    return {
        phase: [
            slot if slot == IDLE or slot in _ABSORBING else targets.get(phase, slot)
            for slot in range(COUNT)
        ]
        for phase in MARKED
    }


def timed_waits(*, in_compute: bool) -> list[bool]:
    """For each slot, whether a collective made there is timed as a wait."""
    return [
        slot < WAIT and slot not in _ABSORBING and (in_compute or slot not in COMPUTE)
        for slot in range(COUNT)
    ]


def fold(seconds: Sequence[float]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """From seconds by slot to the record's phases and their waits."""
    us = [round(value * 1e6) if value > 0 else 0 for value in seconds]
    us[OTHER] += us[SCHEDULE]
    us[SCHEDULE] = 0
    for slot in COMPUTE:
        us[slot] += us[slot + SAMPLED]
    waits = us[WAIT:SAMPLED]
    return tuple(map(int.__add__, us, waits)), tuple(waits)

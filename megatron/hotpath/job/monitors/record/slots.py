"""Slots, in which the recorder adds up time. A slot is a phase, either working or waiting.

Every moment of a step belongs to exactly one slot. Waiting means waiting for other ranks.
"""

from collections.abc import Sequence
from typing import NamedTuple

from megatron.hotpath.formats.phases import MARKED, OCCASIONAL, PHASES, Phase

# A phase's working slot is its index in PHASES. Its waiting slot is that index plus WAIT.
WAIT = len(PHASES)
# The offset for a wait in a sampled pass on a GPU. It counts as work, as it does in the other
# passes.
SAMPLED = 2 * WAIT
IDLE = 3 * WAIT  # between steps
COUNT = IDLE + 1

GC = PHASES.index(Phase.GC.key)
OTHER = PHASES.index(Phase.OTHER.key)
FORWARD = PHASES.index(Phase.FORWARD.key)
BACKWARD = PHASES.index(Phase.BACKWARD.key)
CHECKPOINT = PHASES.index(Phase.CHECKPOINT.key)
EVALUATION = PHASES.index(Phase.EVALUATION.key)
OPTIMIZER = PHASES.index(Phase.OPTIMIZER.key)
OUTSIDE = PHASES.index(Phase.OUTSIDE.key)
OTHER_MODELS = PHASES.index(Phase.OTHER_MODELS.key)
# The time in `train_step` outside any phase. Its work counts as `other`, and its waits as
# `pipeline`.
SCHEDULE = PHASES.index(Phase.PIPELINE.key)

NO_PART_OF_A_STEP = tuple(map(PHASES.index, OCCASIONAL))  # these keep the time of phases inside
COMPUTE = (FORWARD, BACKWARD)
BETWEEN_PASSES = (OTHER, SCHEDULE)

# Noted as a pass ends: its slot, and the step's seconds so far working in that phase, waiting in
# that phase, and waiting for other stages. It is a plain tuple, which is the cheapest to make.
type PassEnd = tuple[int, float, float, float]


class PhaseTimes(NamedTuple):
    us: tuple[int, ...]  # by phase
    wait_us: tuple[int, ...]  # the part of `us` spent waiting


def pass_end(slot: int, spent: Sequence[float]) -> PassEnd:
    return slot, spent[slot] + spent[slot + SAMPLED], spent[slot + WAIT], spent[SCHEDULE + WAIT]


def transitions(*, on_device: bool, pipelined: bool) -> dict[Phase, list[int]]:
    """Return, for each phase and each current slot, the slot that entering the phase leads to."""
    targets = {phase: PHASES.index(phase.key) for phase in MARKED if phase.key in PHASES}
    targets[Phase.TRAIN_STEP] = SCHEDULE if pipelined else OTHER
    targets[Phase.GATE] += WAIT
    if on_device:  # in grad_sync, the stream waits for other streams in ways that no wrapper sees
        targets[Phase.GRAD_SYNC] += WAIT
    # The forward passes inside an evaluation count as evaluation.
    leads_to = {
        phase: [
            slot if slot == IDLE or slot in NO_PART_OF_A_STEP else targets.get(phase, slot)
            for slot in range(COUNT)
        ]
        for phase in MARKED
    }
    # A second optimizer of the same model runs after the first has ended the step.
    for phase in (Phase.CHECKPOINT, Phase.EVALUATION, Phase.OFFLOAD, Phase.OPTIMIZER):
        leads_to[phase][OUTSIDE] = targets[phase]
    return leads_to


def timed_waits(*, in_compute: bool) -> list[bool]:
    """Return, for each slot, whether a collective made there is timed as a wait."""
    return [
        slot < WAIT and slot != EVALUATION and (in_compute or slot not in COMPUTE)
        for slot in range(COUNT)
    ]


def fold(seconds: Sequence[float], phases: int = WAIT) -> PhaseTimes:
    """Convert seconds by slot into the record's microseconds, for that many of the phases."""
    us = [round(value * 1e6) if value > 0 else 0 for value in seconds]
    us[OTHER] += us[SCHEDULE]
    us[SCHEDULE] = 0
    for slot in COMPUTE:
        us[slot] += us[slot + SAMPLED]
    waits = us[WAIT : WAIT + phases]
    return PhaseTimes(tuple(map(int.__add__, us, waits)), tuple(waits))

"""Turns what the training thread noted of a step into the step's line in the record."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from megatron.hotpath.formats.phases import LEAST_SAVE_MS
from megatron.hotpath.formats.record import Counts, Note, Passes, Save, Start, Step
from megatron.hotpath.formats.schedule import Schedule
from megatron.hotpath.job.monitors.record import slots


@dataclass(slots=True)
class Times:
    """A step's times by one clock: the host's or the GPU's."""

    seconds: list[float]  # by slot
    passes: list[slots.PassEnd]


@dataclass(slots=True)
class FinishedStep:
    number: int
    time: float
    host: Times
    counts: dict[str, int]
    watched: str
    awaits_device: bool = False  # the training thread clears it, after setting `device`
    device: Times | None = None
    starved_seconds: float = 0.0
    notes: Sequence[Note] = ()
    save_seconds: dict[str, float] | None = None  # the timed parts of a save, if the step made one
    model: int = 1
    chunks: int = 1
    thread: int = 0  # the native id of the thread that ran it, if that may change
    # Seconds by slot since the model's last step that are already in other models' lines.
    carried: Sequence[float] = ()
    # The counts that the writer's thread adds.
    counted: dict[str, int] = field(default_factory=dict)


class _BothDirections(NamedTuple):
    forward: Passes | None
    backward: Passes | None


def as_entry(step: FinishedStep, start: Start) -> Step:
    times = step.device or step.host
    counts = Counts(
        **step.counts,
        **step.counted,
        starved_us=round(1e6 * step.starved_seconds),
        sampled_wait_us=round(1e6 * sum(times.seconds[slots.SAMPLED : slots.IDLE])),
    )

    def folded(seconds: list[float]) -> slots.PhaseTimes:
        whole = list(map(operator.add, seconds, step.carried)) if step.carried else seconds
        return slots.fold(whole, len(start.phases))

    entry = Step(step.number, round(step.time, 3), *folded(step.host.seconds), counts)
    entry.watched, entry.mark, entry.model = step.watched, start.mark, step.model
    if step.device:
        entry.device_us, entry.device_wait_us = folded(step.device.seconds)
    schedule = Schedule(start.stages, counts.microbatches, step.chunks, start.chunk_group)
    # The passes do not match the schedule in a replayed graph, in a step that is run again, or
    # where forward and backward overlap. Such a step has no times by pass.
    if 0 < len(times.passes) == 2 * schedule.passes:
        entry.forward, entry.backward = _passes(times.passes, schedule)
    return entry


def notes_on(step: FinishedStep, entry: Step, start: Start) -> list[Note]:
    """Return the notes that follow a step's line."""
    notes = list(step.notes)
    # A GPU's waits for other ranks show only in its own times.
    wait_us = (entry.device_wait_us or entry.host_wait_us)[slots.CHECKPOINT]
    own_us = (entry.device_us or entry.host_us)[slots.CHECKPOINT] - wait_us
    if step.save_seconds is not None:
        parts = {name: round(1e6 * seconds) for name, seconds in step.save_seconds.items()}
        parts["other"] = max(0, own_us - sum(parts.values()))
        notes.append(Save(parts, wait_us, step=step.number))
    elif own_us + wait_us >= 1000 * LEAST_SAVE_MS and not start.loop:
        notes.append(Save({"finish": own_us}, wait_us, step=step.number))
    for note in notes:
        note.mark = entry.mark
    return notes


def _passes(ends: list[slots.PassEnd], schedule: Schedule) -> _BothDirections:
    """Return each pass's own times, from the running totals that were noted as each pass ended."""
    rows: dict[int, list[tuple[int, ...]]] = {slot: [] for slot in slots.COMPUTE}
    last, last_between = dict.fromkeys(slots.COMPUTE, (0.0, 0.0)), 0.0
    for slot, work, wait, between in ends:
        waited = wait - last[slot][1]
        seconds = work - last[slot][0] + waited, waited, between - last_between
        rows[slot].append(tuple([round(1e6 * s) if s > 0 else 0 for s in seconds]))
        last[slot], last_between = (work, wait), between
    if len(rows[slots.FORWARD]) != schedule.passes:
        return _BothDirections(None, None)

    def by_chunk(slot: int) -> Passes:
        ordered = rows[slot]
        if schedule.chunks > 1:
            places = schedule.places(backward=slot == slots.BACKWARD)
            ordered = [row for _, row in sorted(zip(places, ordered, strict=True))]
        us, wait_us, before_us = zip(*ordered, strict=True)
        return Passes(us, wait_us if any(wait_us) else (), before_us if any(before_us) else ())

    return _BothDirections(by_chunk(slots.FORWARD), by_chunk(slots.BACKWARD))

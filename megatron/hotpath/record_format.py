"""The step record on disk: one JSON Lines file per rank. docs/report.md describes each field.

A `Start` line opens every attempt of a job, and a `Step` line follows for each step.
"""

import re
from typing import Annotated, NamedTuple

import msgspec

FORMAT = 1
FILE_NAME = re.compile(r"rank-(\d+)\.jsonl")

Amount = Annotated[int, msgspec.Meta(ge=0, le=2**53)]
Index = Annotated[int, msgspec.Meta(ge=0, le=2**20)]


def file_name(rank: int) -> str:
    return f"rank-{rank:05d}.jsonl"


class Spent(NamedTuple):
    """Microseconds by phase. Phases do not overlap, so they add up to the step."""

    data: Amount = 0
    forward: Amount = 0
    backward: Amount = 0
    pipeline: Amount = 0
    grad_sync: Amount = 0
    gate: Amount = 0
    optimizer: Amount = 0
    logging: Amount = 0
    checkpoint: Amount = 0
    evaluation: Amount = 0
    gc: Amount = 0
    other: Amount = 0


class Counts(NamedTuple):
    """What happened during one step."""

    microbatches: Amount = 0
    gc_pauses: Amount = 0
    read_bytes: Amount = 0
    read_calls: Amount = 0
    storage_bytes: Amount = 0
    major_faults: Amount = 0
    minor_faults: Amount = 0
    allocator_retries: Amount = 0
    kernel_us: Amount = 0
    cpu_wait_us: Amount = 0


PHASES: tuple[str, ...] = Spent._fields
COUNTS: tuple[str, ...] = Counts._fields


class Start(msgspec.Struct, tag="start", tag_field="kind", kw_only=True):
    format: int = FORMAT
    time: float
    first_step: Amount
    rank: Index
    world_size: Index
    stage: Index = 0
    stages: Index = 1
    tensor_rank: Index = 0
    tensor_group: Index | None = None  # the first rank of its tensor-parallel group
    hostname: str = ""
    # The order of a step's arrays, for other programs. Keys in every line would double the size.
    phases: tuple[str, ...] = PHASES
    counts: tuple[str, ...] = COUNTS


class Step(msgspec.Struct, tag="step", tag_field="kind", omit_defaults=True, gc=False):
    step: Amount  # as in Megatron's log: the first is 1
    time: float  # Unix time at its end
    host_us: Spent
    host_wait_us: Spent  # the part of each phase spent waiting for other ranks
    counts: Counts
    device_us: Spent | None = None
    device_wait_us: Spent | None = None

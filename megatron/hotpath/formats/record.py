"""The step record on disk: one JSON Lines file per rank. docs/report.md describes each field.

A `Start` line opens every attempt of a job, and a `Step` line follows for each step.
"""

import re
from collections import namedtuple
from typing import TYPE_CHECKING, Annotated, NamedTuple

import msgspec

from megatron.hotpath.formats.phases import PHASES

FORMAT = 1
FILE_NAME = re.compile(r"rank-(\d+)\.jsonl")

Amount = Annotated[int, msgspec.Meta(ge=0, le=2**53)]
Index = Annotated[int, msgspec.Meta(ge=0, le=2**20)]


def file_name(rank: int) -> str:
    return f"rank-{rank:05d}.jsonl"


if TYPE_CHECKING:  # mypy cannot follow fields that come from a list
    Spent = tuple[int, ...]
else:
    # Microseconds by phase.
    Spent = namedtuple("Spent", PHASES, defaults=[0] * len(PHASES))
    Spent.__annotations__ = dict.fromkeys(PHASES, Amount)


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
    gpu_node: Index | None = None  # its GPU's NUMA node
    cpu_nodes: tuple[Index, ...] = ()  # the NUMA nodes that it may run on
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

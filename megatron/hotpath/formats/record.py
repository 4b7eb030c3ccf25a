"""The step record on disk: one JSON Lines file per rank. docs/record.md describes each field.

A `Start` line opens every attempt of a job, and a `Step` line follows for each step. A rare event
gets a note: a line of its own, after its step's. Each format only adds to the one before, so these
classes read them all.
"""

import re
from collections.abc import Sequence
from typing import Annotated, NamedTuple

import msgspec

from megatron.hotpath.formats.phases import PHASES

FORMAT = 3
FILE_NAME = re.compile(r"rank-(\d+)\.jsonl")

Amount = Annotated[int, msgspec.Meta(ge=0, le=2**53)]
Index = Annotated[int, msgspec.Meta(ge=0, le=2**20)]
Count = Annotated[int, msgspec.Meta(ge=1, le=2**20)]
Amounts = tuple[Amount, ...]
Setting = bool | int | float | str | None

# The parts of start-up and of a save, in order. Each also has the part `other`.
START_UP_PARTS = ("imports", "rendezvous", "kernels", "model", "checkpoint", "dataset_index")
SAVE_PARTS = ("state", "write", "finish")


def file_name(rank: int) -> str:
    return f"rank-{rank:05d}.jsonl"


class Counts(NamedTuple):
    """A rank's counters for one step."""

    microbatches: int = 0
    gc_pauses: int = 0
    read_bytes: int = 0
    read_calls: int = 0
    storage_bytes: int = 0
    major_faults: int = 0
    minor_faults: int = 0
    allocator_retries: int = 0
    kernel_us: int = 0
    cpu_wait_us: int = 0
    # Format 1 ends here.
    cpu_us: int = 0
    write_bytes: int = 0
    write_calls: int = 0
    dirtied_bytes: int = 0  # written to files, not to pipes or sockets
    tokens: int = 0  # in the whole job's step
    mega_operations: int = 0  # in the whole job's step
    allocated_bytes: int = 0  # the peak so far
    reserved_bytes: int = 0  # the peak so far
    other_gpu_bytes: int = 0  # in use, but not by torch's allocator
    starved_us: int = 0  # the time in passes at whose end the GPU had nothing queued
    # Passes whose waits inside a tensor or expert group were timed on a GPU.
    sampled_passes: int = 0
    sampled_wait_us: int = 0
    # Earlier records of format 2 lack the rest. A start line lists the counts that it has.
    held_bytes: int = 0  # allocated on the GPU between the last backward pass and the update
    # The latest sample of host memory, without the page cache.
    host_bytes: int = 0  # the rank's own process
    workers_bytes: int = 0  # its children
    host_used_bytes: int = 0  # all the processes under the limit that has least room
    host_limit_bytes: int = 0  # that limit: a cgroup's, or the node's RAM
    # Format 2 ends here.
    skipped_updates: int = 0  # 1 if the step's update was skipped
    compiles: int = 0  # by torch.compile
    compile_us: int = 0
    expert_tokens: int = 0  # given to this rank's experts, over all its layers and microbatches


COUNTS: tuple[str, ...] = Counts._fields
COUNTS_OF_FORMAT_1 = COUNTS[: COUNTS.index("cpu_us")]
COUNTS_OF_FORMAT_2 = COUNTS[: COUNTS.index("skipped_updates")]


class Start(msgspec.Struct, tag="start", tag_field="kind", kw_only=True):
    """The line that opens an attempt (one start of a job): the rank and the job's setup."""

    format: int = FORMAT
    time: float
    launched: float | None = None  # when the rank's process began
    job: str = ""  # the same on all ranks of an attempt; from the launcher's variables
    mark: int | None = None  # repeated in each `Step`, in case two jobs write to one file
    first_step: Amount
    rank: Index
    world_size: Index
    stage: Index = 0
    stages: Index = 1
    chunks: Count = 1  # virtual stages
    chunk_group: Count | None = None  # microbatches that pass through one chunk before the next
    layers: Index | None = None  # on this rank
    tensor_rank: Index = 0
    # Each group is named by its first rank.
    tensor_group: Index | None = None
    context_group: Index | None = None
    expert_group: Index | None = None
    pipeline_group: Index | None = None
    hostname: str = ""
    gpu: str = ""
    gpu_bytes: Amount | None = None
    gpu_node: Index | None = None  # its GPU's NUMA node
    cpu_nodes: tuple[Index, ...] = ()  # the NUMA nodes that the rank may run on
    cpus: str = ""  # the cores that the rank may run on, as in 0-7,64-71
    versions: dict[str, str] = {}
    environment: dict[str, str] = {}
    settings: dict[str, Setting] = {}  # Megatron's, on rank 0 only
    # Empty in Megatron-LM's and Bridge's loops. Else "swift", "verl", "slime", "nemo_rl" or "core".
    loop: str = ""
    counts_from_1: bool = False  # the loop gave no step numbers, so a resume begins at 1 again
    ready_us: Amount = 0  # how long before `time` such a loop made its last optimizer
    # From `launched` to `time`, by part, and how much of each part was waiting for other ranks.
    start_up_us: dict[str, Amount] = {}
    start_up_wait_us: dict[str, Amount] = {}
    # The order of a step's arrays. Keys in every line would double the size.
    phases: tuple[str, ...] = PHASES
    counts: tuple[str, ...] = ()


class Passes(msgspec.Struct, omit_defaults=True, gc=False):
    """The times of a step's forward passes, or of its backward passes.

    Each array has the first chunk's microbatches, then the next chunk's, and so on.
    """

    us: Amounts
    wait_us: Amounts = ()  # the part of `us` spent waiting for other ranks; absent if none
    before_us: Amounts = ()  # the wait for another stage since the pass before


class Step(msgspec.Struct, tag="step", tag_field="kind", omit_defaults=True, gc=False):
    step: Amount  # as in Megatron's log: the first is 1
    time: float  # Unix time at its end
    host_us: Amounts
    host_wait_us: Amounts  # the part of each phase spent waiting for other ranks
    counts: Amounts
    device_us: Amounts | None = None
    device_wait_us: Amounts | None = None
    forward: Passes | None = None  # in device time, where there is any
    backward: Passes | None = None
    watched: str = ""  # the monitor that slowed this step, such as an audit or a profiler
    mark: int | None = None
    model: Index = 1  # the `number` of the `Model` that it trained


class _Note(msgspec.Struct, tag_field="kind", kw_only=True, omit_defaults=True):
    step: Amount
    mark: int | None = None


class Compile(_Note, tag="compile"):
    """A function that torch compiled after the warm-up, for the 1st, 2nd, 4th, 8th... time."""

    function: str
    where: str  # its file and line
    phase: str
    reason: str  # torch's, or empty if this is no recompilation
    count: Amount  # so far, in this phase
    us: Amount  # likewise


class Save(_Note, tag="save"):
    """A rank's time in a save, or in finishing an asynchronous one."""

    own_us: dict[str, Amount]  # by part
    wait_us: Amount


class BadTokens(_Note, tag="bad_tokens"):
    """The first microbatch in which this rank saw token ids beyond the vocabulary."""

    count: Amount
    highest: Amount
    vocabulary: Amount  # the embedding's rows, with their padding

    @property
    def warning(self) -> str:
        return (
            f"A microbatch of step {self.step} has token ids beyond the vocabulary: {self.count:,} "
            f"of them, up to {self.highest:,}, where the embedding has {self.vocabulary:,} rows. "
            "Tensor parallelism raises no error for such an id, and trains on zeros in its place. "
            "Use the tokenizer and the vocabulary size that the data was made with."
        )


class Model(_Note, tag="model"):
    """A model that a loop on Core trains. This note follows the model's first step."""

    number: Count  # in the order in which the process first ran them
    kind_name: str  # its class
    has_value_head: bool = False  # on this rank
    # These take the place of the start line's.
    chunks: Count = 1
    layers: Index | None = None
    settings: dict[str, Setting] = {}  # empty if they are the same


class End(_Note, tag="end"):
    """The time after a model's last update in a loop on Core, written if the process exits."""

    model: Count
    us: dict[str, Amount]  # by phase


Note = Compile | Save | BadTokens | Model | End


def model_names(has_value_head: Sequence[bool]) -> list[str]:
    """Name the models of one job, which come in the order of their numbers."""
    if sorted(has_value_head) == [False, True]:
        return ["critic" if each else "actor" for each in has_value_head]
    return [f"model-{number}" for number in range(1, len(has_value_head) + 1)]

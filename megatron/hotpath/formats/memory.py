"""What a rank stores about its memory, apart from the counts in the step record.

`OutOfMemory` and `HostMemory` are parts of the heartbeat. `Peaks` is a line of the `.memory` file
in `watch/`. The field names are the stored format, and a new field needs a default.
"""

import msgspec

from megatron.hotpath.formats.record import Amount

FORMAT = 1
# The periods of an attempt whose peaks are kept apart. The first is also the heartbeat's phase.
PERIODS = START_UP, LOADING, STEPS, EVALUATION, SAVING = (
    "start-up",
    "loading",
    "steps",
    "evaluation",
    "saving",
)


class Launch(msgspec.Struct, omit_defaults=True):
    """How a job of Megatron-LM was started, for `hotpath plan`."""

    flags: list[str]  # Megatron's own, redacted, and without those for data and loggers
    script: str = ""  # empty for ours
    own_flags: list[str] = []  # the names of the script's own flags, whose values are not stored


class OutOfMemory(msgspec.Struct, omit_defaults=True):
    """The state of a GPU when a request for its memory failed. Sizes are in bytes."""

    total: Amount
    held: Amount  # by tensors
    reserved: Amount  # by torch's allocator, which includes `held`
    free: Amount | None = None  # None if CUDA would no longer say
    asked: Amount | None = None  # None if the request was not torch's allocator's
    allowed: Amount | None = None  # the allocator's cap, if the job set a memory fraction
    # Reserved and unused, but kept for a CUDA graph or another private pool.
    in_private_pools: Amount = 0
    at_rest: Amount = 0  # held between the first steps: the model, gradients and optimizer's state
    expandable: bool = False  # the allocator uses expandable segments
    gpu: str = ""
    module: str = ""
    operation: str = ""  # autograd's node, in a backward pass
    module_is_before: bool = (
        False  # the operation has no weights, and `module` is the last that has
    )
    launch: Launch | None = None


class HostMemory(msgspec.Struct):
    """A rank's latest sample of host memory, in bytes and without the page cache."""

    own: Amount
    workers: Amount
    used: Amount  # by all the processes under `limit`
    limit: Amount
    is_cgroup: bool  # otherwise the limit is the node's RAM
    recent_kills: Amount = (
        0  # processes of the cgroup that were killed for memory in the last minute
    )


class Peak(msgspec.Struct):
    """The most memory that a rank used in one period, in bytes.

    torch keeps one peak for the whole process, which we must not reset. So a period's peak is exact
    if it set a new record, or never rose above its ends. Otherwise the figures are upper bounds.
    """

    allocated: Amount = 0
    reserved: Amount = 0
    reached: Amount = 0  # the most that was seen allocated: equal to `allocated` if that is exact
    host: Amount = 0  # the highest sample of the rank and its children


class Peaks(msgspec.Struct, kw_only=True):
    """A rank's peaks so far. A later line with the same `started` replaces an earlier one."""

    format: int = FORMAT
    attempt: str
    started: float  # as in the heartbeat
    periods: dict[str, Peak]

"""The summary that is kept of one rank's trace. Times are in microseconds."""

from dataclasses import dataclass
from pathlib import Path

from megatron.hotpath.analysis.sources.traces import names
from megatron.hotpath.analysis.sources.traces.intervals import Rows, Times
from megatron.hotpath.formats.known_sites import KnownSite

# For each step number: the number of calls, their time on the host, and the time for which they
# left the GPU with nothing to do. With no GPU, that last figure is all of their time.
type ByStep = dict[int, Times]
COUNT, HOST, COST = range(3)


@dataclass(frozen=True)
class DeviceTime:
    span_us: float
    busy_us: float
    idle_us: float
    exposed_comm_us: float


@dataclass(frozen=True)
class Collectives:
    """One rank's communication in one step, by channel and then in order of starting."""

    # Each one's process group (if known), name and count.
    channels: tuple[tuple[str, str, int], ...]
    rows: Rows  # with `start`, `end`, `exposed` and `transfer`


@dataclass(frozen=True)
class Transfers:
    """Sends and receives outside the passes, as between pipeline stages."""

    sure: bool  # False if they might be part of an all-to-all
    leads: bool  # the rank works before it receives, as a first stage does
    # The next two are inferred from the work between transfers, for a last stage with no labels.
    passes: int  # the number of passes in each direction
    ahead: int  # the number of forward passes before the first backward pass, or one fewer
    least_us: float  # the shortest transfer


@dataclass(frozen=True)
class StepWork:
    # By the phases that the trace shows; adds up to the step with the waits.
    own_us: dict[str, float]
    wait_us: dict[str, float]
    pass_us: tuple[Times, Times]  # the own time of each forward and each backward pass, in order
    ahead: int  # the number of forward passes before the first backward pass
    transfers: Transfers | None
    starved_us: float  # GPU idle time in short gaps, with nothing queued
    unknown_us: float  # time in which kernels that are missing from the trace may have run


@dataclass(frozen=True)
class TraceStep:
    number: int
    total_us: float  # on the host
    elapsed_us: float  # until both the host and the GPU are done with it
    phase_us: dict[str, float]
    plain_phase_us: dict[str, float]  # as a trace with no labels of ours and no stacks shows them
    device: DeviceTime | None
    collectives: Collectives | None
    work: StepWork


@dataclass(frozen=True)
class CallSite:
    call: str
    stack: tuple[str, ...]  # outermost first, ending with the call
    phase: str
    background: bool  # on a thread that the step does not wait for
    known: KnownSite | None
    count: int
    total_us: float
    by_step: ByStep

    @property
    def cost_us(self) -> float:
        return float(sum(figures[COST] for figures in self.by_step.values()))

    @property
    def starts_in_python(self) -> bool:
        return names.frame(self.stack[0]) is not None


@dataclass(frozen=True)
class HostStall:
    """Time that the host gave to the loader, the garbage collector or the allocator."""

    count: int
    total_us: float
    longest_us: float
    cost_us: float  # the part in which the GPU was idle; all of it with no device events
    by_step: ByStep


@dataclass(frozen=True)
class TracedCompile:
    """One compile by torch.compile. A text that the trace does not show is empty."""

    step: int
    phase: str
    total_us: float
    cost_us: float  # the part in which the GPU had nothing to do; all of it with no device events
    id: str  # torch's number for the function and for this compile of it, as in 3/6
    function: str
    caller: str


@dataclass(frozen=True)
class Gap:
    at_us: float  # from the start of the trace
    duration_us: float
    starved_us: float  # the part in which nothing was queued
    step: int | None
    phase: str
    stack: tuple[str, ...]  # what the host was in for at least half of the gap

    @property
    def starts_in_python(self) -> bool:
        return names.frame(self.stack[0]) is not None


@dataclass(frozen=True)
class RankSummary:
    file: Path
    rank: int
    rank_known: bool
    world_size: int | None
    groups: dict[str, tuple[int, ...]]  # the ranks in each of Megatron's groups that it is in
    has_steps: bool  # if not, `steps` is one step that covers the trace
    has_stacks: bool
    has_labels: bool
    has_operators: bool
    shows_files: bool
    cut: bool  # the file ends early
    steps: list[TraceStep]
    device: DeviceTime | None
    file_calls: list[CallSite]
    host_waits: list[CallSite]
    gaps: list[Gap]
    loader: HostStall
    gc: HostStall
    allocator: HostStall
    compiles: list[TracedCompile]
    lost_kernels: int
    kernel_sample: Rows  # see unknown_comm.py
    warnings: list[str]

    @property
    def steps_us(self) -> float:
        """The length of all steps, on the GPU if that ran on past the host's markers."""
        device_us = sum(step.device.span_us for step in self.steps if step.device)
        device_us = min(device_us, self.device.span_us) if self.device else 0
        return max(sum(step.total_us for step in self.steps), device_us, 1e-3)

"""What is kept of one trace file. Times are microseconds."""

from dataclasses import dataclass
from pathlib import Path

from megatron.hotpath.analysis.sources.traces.intervals import Times
from megatron.hotpath.formats.known_sites import KnownSite


@dataclass(frozen=True)
class DeviceTime:
    span_us: float
    busy_us: float
    idle_us: float
    exposed_comm_us: float


@dataclass(frozen=True)
class Collectives:
    """One rank's communication in one step, by name and then in order of starting."""

    counts: tuple[tuple[str, int], ...]  # equal on ranks that play the same part
    start: Times
    end: Times
    exposed_us: float


@dataclass(frozen=True)
class TraceStep:
    number: int
    total_us: float  # on the host
    elapsed_us: float  # until both the host and the GPU are done with it
    phase_us: dict[str, float]
    device: DeviceTime | None
    collectives: Collectives | None

    def in_ms(self) -> tuple[float, dict[str, float]]:
        """The elapsed time and the phases, as `StepTimes` takes them."""
        return self.elapsed_us / 1e3, {phase: us / 1e3 for phase, us in self.phase_us.items()}


@dataclass(frozen=True)
class CallSite:
    call: str
    stack: tuple[str, ...]  # outermost first, ending with the call
    phase: str
    background: bool  # on a thread that the step does not wait for
    known: KnownSite | None
    count: int
    total_us: float
    count_in_steps: int
    cost_us: float  # in the steps: a file call's time, or the GPU's idle time after a wait


@dataclass(frozen=True)
class Stall:
    """Time that the host gave to the loader, the garbage collector or the allocator."""

    count: int
    total_us: float
    longest_us: float
    cost_us: float  # the part in which the GPU was idle; all of it with no device events
    in_gaps_us: float  # the part of the cost that lies between two device events


@dataclass(frozen=True)
class Gap:
    at_us: float  # from the start of the trace
    duration_us: float
    step: int | None
    phase: str
    stack: tuple[str, ...]  # what the host was in for at least half of the gap


@dataclass(frozen=True)
class RankSummary:
    file: Path
    rank: int
    rank_known: bool
    world_size: int | None
    has_steps: bool  # if not, `steps` is one step that covers the trace
    has_stacks: bool
    pipelined: bool
    steps: list[TraceStep]
    device: DeviceTime | None
    file_calls: list[CallSite]
    host_waits: list[CallSite]
    gaps: list[Gap]
    loader: Stall
    gc: Stall
    allocator: Stall
    warnings: list[str]

    @property
    def steps_us(self) -> float:
        """The time that costs are a share of. The GPU can run on past the host's markers."""
        device_us = sum(step.device.span_us for step in self.steps if step.device)
        device_us = min(device_us, self.device.span_us) if self.device else 0
        return max(sum(step.total_us for step in self.steps), device_us, 1e-3)

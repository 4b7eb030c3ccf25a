"""What is kept of one trace file. Times are microseconds."""

from dataclasses import dataclass
from pathlib import Path

from megatron.hotpath.analysis.sources.traces.intervals import Rows, Times
from megatron.hotpath.formats.known_sites import KnownSite

# By step number: how many calls, their time on the host, and the time for which they left the GPU
# with nothing to do. With no GPU, that is all of their time.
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

    channels: tuple[tuple[str, str, int], ...]  # its group if that is told, its name, how many
    rows: Rows  # with `start`, `end`, `exposed` and `transfer`


@dataclass(frozen=True)
class Transfers:
    """Sends and receives outside the passes, as between pipeline stages."""

    sure: bool  # if not, they may be an all-to-all's
    leads: bool  # the rank works before it receives, as a first stage does
    # For a last stage whose passes have no labels, from the work between its transfers:
    passes: int  # in each direction
    ahead: int  # forward ones before the first backward one, or one fewer
    least_us: float


@dataclass(frozen=True)
class StepWork:
    own_us: dict[str, float]  # by the phases that the trace shows. With the waits, the step
    wait_us: dict[str, float]
    pass_us: tuple[Times, Times]  # own time of each forward and backward pass, as they ran
    ahead: int  # forward passes before the first backward one
    transfers: Transfers | None
    starved_us: float  # in short gaps, with nothing queued
    unknown_us: float  # in which kernels that are missing from the trace may have run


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

    def in_ms(self, *, plain: bool = False) -> tuple[float, dict[str, float]]:
        """The elapsed time and the phases, as `StepTimes` takes them."""
        phases = self.plain_phase_us if plain else self.phase_us
        return self.elapsed_us / 1e3, {phase: us / 1e3 for phase, us in phases.items()}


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


@dataclass(frozen=True)
class Stall:
    """Time that the host gave to the loader, the garbage collector or the allocator."""

    count: int
    total_us: float
    longest_us: float
    cost_us: float  # the part in which the GPU was idle; all of it with no device events
    by_step: ByStep


@dataclass(frozen=True)
class Gap:
    at_us: float  # from the start of the trace
    duration_us: float
    starved_us: float  # the part in which nothing was queued
    step: int | None
    phase: str
    stack: tuple[str, ...]  # what the host was in for at least half of the gap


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
    cut: bool
    steps: list[TraceStep]
    device: DeviceTime | None
    file_calls: list[CallSite]
    host_waits: list[CallSite]
    gaps: list[Gap]
    loader: Stall
    gc: Stall
    allocator: Stall
    lost_kernels: int
    kernel_sample: Rows  # for unnamed.py
    warnings: list[str]

    @property
    def steps_us(self) -> float:
        """The time that costs are a share of. The GPU can run on past the host's markers."""
        device_us = sum(step.device.span_us for step in self.steps if step.device)
        device_us = min(device_us, self.device.span_us) if self.device else 0
        return max(sum(step.total_us for step in self.steps), device_us, 1e-3)

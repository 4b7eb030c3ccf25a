"""A job's status, and the description of each culprit: a rank that holds it up or failed first."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from megatron.hotpath.base.text import name_numbers
from megatron.hotpath.formats import frames
from megatron.hotpath.formats.phases import Phase
from megatron.hotpath.formats.pulse import ChildProcess, Heartbeat
from megatron.hotpath.liveness.blame import Blame, RankState, blame
from megatron.hotpath.liveness.pulses import Job, StackDump

# A stack that ends in one of these is waiting for a queue, a lock or a process.
_IDLE = ("/selectors.py:", "/threading.py:", "/multiprocessing/", "/queue.py:", "/futures/")
_BEFORE_THE_GATE = (Phase.DATA.key, Phase.FORWARD.key, Phase.BACKWARD.key, Phase.GRAD_SYNC.key)

type State = Literal["starting", "running", "stalled", "hung", "finished", "stopped"]


def in_phase(phase: str | None) -> str:
    """Return words such as `in forward`, or "" if the phase is not known."""
    return "outside the step" if phase == Phase.OUTSIDE.key else f"in {phase}" if phase else ""


@dataclass
class Culprit:
    """A rank at fault, and where it is. The field names are keys in `hotpath status --json`."""

    rank: int
    host: str | None = None  # the node's hostname
    step: int | None = None
    phase: str | None = None
    collective: str | None = None
    line: str | None = None
    stack: list[str] = field(default_factory=list)
    note: str = ""


@dataclass
class JobStatus:
    """A job's state, with the evidence for it and the ranks at fault."""

    state: State
    step: int | None
    evidence: str
    culprits: list[Culprit] = field(default_factory=list)
    idle_seconds: float | None = None
    # These two say what came before a job stopped. `had_hung` implies `had_stalled`.
    had_hung: bool = False
    had_stalled: bool = False
    ended_by_ray: bool = False  # it stopped as Ray's workers do whether or not all went well

    @property
    def is_stuck(self) -> bool:
        return self.state in ("stalled", "hung")

    @property
    def shows_a_stall(self) -> bool:
        """Whether the culprits hold or held the job up, as opposed to having failed first."""
        return self.is_stuck or self.had_stalled

    @property
    def headline(self) -> str:
        """The state, the first culprit and its note, as the job's log has them."""
        return f"{self.short_headline} {self.culprits[0].note if self.culprits else ''}".strip()

    @property
    def short_headline(self) -> str:
        """The state and the first culprit, as `status` and `report` begin."""
        where = f" in step {self.step}" if self.step else ""
        after = ", after a hang" if self.had_hung else ", after a stall" if self.had_stalled else ""
        finished = f" after step {self.step}" if self.step else ""
        text = {
            "starting": "The job is starting",
            "running": f"The job is running{where}",
            "stalled": f"The job is stalled{where}",
            "hung": f"The job is hung{where}",
            "finished": f"The job finished{finished}",
            "stopped": f"The job stopped{where}{after}",
        }[self.state]
        if not self.culprits:
            return f"{text}."
        first = self.culprits[0]
        text += f": {name_numbers('rank', (each.rank for each in self.culprits))}"
        line = first.line and frames.short(first.line)
        facts = first.host and f"on {first.host}", in_phase(first.phase), line and f"at {line}"
        if place := ", ".join(filter(None, facts)):
            text += f". Rank {first.rank}: {place}" if self.culprits[1:] else f", {place}"
        return f"{text}."


class Location(NamedTuple):
    phase: str
    stack: tuple[str, ...]


@dataclass(frozen=True)
class StackGroup:
    """Ranks that are in the same phase, with the same stack. The field names are JSON keys."""

    ranks: list[int]
    phase: str
    stack: list[str]


def group_by_stack(locations: Mapping[int, Location]) -> list[StackGroup]:
    """Group the ranks by location. The smallest groups come first, since culprits are few."""
    ranks_at: dict[Location, list[int]] = {}
    for rank, location in sorted(locations.items()):
        ranks_at.setdefault(location, []).append(rank)
    groups = [StackGroup(ranks, at.phase, list(at.stack)) for at, ranks in ranks_at.items()]
    return sorted(groups, key=lambda group: len(group.ranks))


def blame_for_a_stall(job: Job, stalled: dict[int, Heartbeat], silent: set[int]) -> Blame:
    """Return the ranks that hold up a stalled job. `stalled` has its live ranks' heartbeats."""
    if failed := {r for r, p in stalled.items() if p.failure and not p.failure.secondary}:
        return Blame(failed, "Its clean-up has not ended.", certain=True)
    if job.missing and not silent and not any(each.joined for each in stalled.values()):
        return Blame(job.missing, "The others are waiting for it to start.")
    states = {
        rank: RankState(p.stall.calls, p.waiting, p.stall.stream, p.stage, p.stall.moving)
        if p.stall
        else RankState(None, p.waiting)
        for rank, p in stalled.items()
    }
    # A rank whose GPU is waiting for another rank can go silent in a kernel launch, and is no
    # culprit.
    launching = {rank for rank in silent if frames.is_launching(last_stack(job, rank))}
    states |= dict.fromkeys(launching, RankState(None, waiting=True))
    found = blame(states, silent - launching, job.missing | launching)
    if launching and not found.ranks:
        return Blame(launching, "Its GPU takes no more kernels. Cannot tell what that waits for.")
    return found


def last_stack(job: Job, rank: int) -> list[str]:
    """Return a rank's latest known stack: from its stack dump, or else from its heartbeat."""
    dump = job.stack_dumps.get(rank)
    if not (dump and dump.stacks):
        return job.heartbeats[rank].stack
    *others, stack = dump.stacks
    busy = [other for other in others if not _is_idle(other)]
    if busy and _is_idle(stack) and job.heartbeats[rank].loop:  # it trains on another thread
        return busy[0]
    # On a GPU, the backward pass runs in autograd's thread, so append that thread's stack.
    return [*stack, *busy[0]] if busy and stack[-1].endswith("backward") else stack


def describe_culprits(job: Job, found: Blame) -> list[Culprit]:
    culprits = [_describe(job, rank) for rank in sorted(found.ranks)]
    for each in culprits:
        each.collective = found.collectives.get(each.rank)
        if stack := found.stacks.get(each.rank):
            each.stack, each.phase = stack, frames.phase_of(stack) or each.phase
        each.line = frames.own_line(each.stack) or None
    return culprits


def _describe(job: Job, rank: int) -> Culprit:
    if (heartbeat := job.heartbeats.get(rank)) is None:
        return Culprit(rank)
    culprit = Culprit(
        rank, heartbeat.hostname, heartbeat.step or None, heartbeat.phase, stack=heartbeat.stack
    )
    stall, dump = heartbeat.stall, job.stack_dumps.get(rank)
    if heartbeat.failure:
        culprit.step, culprit.phase = heartbeat.failure.step or None, heartbeat.failure.phase
        culprit.stack, culprit.note = (
            heartbeat.failure.stack,
            f"It failed with {heartbeat.failure.text}",
        )
    elif rank in job.died and rank in job.vanished:
        culprit.step, culprit.phase, culprit.stack = job.step, job.lasting_phase(rank), []
        culprit.note = "It has gone silent: its process has ended, and left no error."
    elif dump and (dump.cause == "frozen" or not stall):
        culprit.stack = last_stack(job, rank)
        _fill_in_from_dump(culprit, dump)
    elif not stall and heartbeat.ending:
        culprit.note = "It has exited."
    elif rank not in job.alive and (job.alive or not stall):
        culprit.note = "It has gone silent: stopped, killed, or cut off from this folder."
        if not stall:  # then it has run on since its last heartbeat, and that line would mislead
            culprit.step, culprit.phase, culprit.stack = job.step, job.lasting_phase(rank), []
    elif stall and stall.stream and not stall.stream.waiting:
        culprit.phase = stall.stream.phase
    elif stall and _is_idle(heartbeat.stack) and (child := _stuck_child(stall.children)):
        culprit.stack = [*heartbeat.stack, *child.stack]
        culprit.note = f"Its child process {child.pid} ({child.name}) is {child.state}."
    if not (stall or heartbeat.failure) and culprit.phase in _BEFORE_THE_GATE:
        # The rank's last heartbeat may be steps old. No other rank can pass the all-reduce before
        # the optimizer (the gate) without it, so it must be in the job's latest step.
        culprit.step = job.step
    return culprit


def _fill_in_from_dump(culprit: Culprit, dump: StackDump) -> None:
    busy = [s for s in dump.stacks[:-1] if not _is_idle(s) and s[-1] != culprit.stack[-1]]
    culprit.phase = frames.phase_of(culprit.stack) or culprit.phase
    culprit.note = f"It was ended by: {dump.text}."
    if dump.report and dump.report.state == "stopped":
        culprit.note = "It has gone silent: a signal or a debugger has stopped its process."
    elif dump.cause == "frozen":
        culprit.note = "One of its threads holds the GIL."
        if busy:
            culprit.note += f" It may be the one at {frames.short(frames.own_line(busy[0]))}."


def _is_idle(stack: list[str]) -> bool:
    return not stack or any(part in stack[-1] for part in _IDLE)


def _stuck_child(children: list[ChildProcess]) -> ChildProcess | None:
    return next((c for c in children if c.state == "stopped" or not _is_idle(c.stack)), None)

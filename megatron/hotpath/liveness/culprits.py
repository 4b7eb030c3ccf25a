"""What is said of a rank that is at fault, and of the job."""

from dataclasses import dataclass, field
from typing import Literal

from megatron.hotpath.base.text import name_numbers
from megatron.hotpath.formats import frames
from megatron.hotpath.formats.pulse import Child, Pulse
from megatron.hotpath.liveness.blame import Blame, Standing, blame
from megatron.hotpath.liveness.last_words import LastWords
from megatron.hotpath.liveness.pulses import Job

# A stack that ends in one of these is waiting for a queue, a lock or a process.
_IDLE = ("/selectors.py:", "/threading.py:", "/multiprocessing/", "/queue.py:", "/futures/")
_BEFORE_THE_GATE = ("data", "forward", "backward", "grad_sync")

type State = Literal["starting", "running", "hung", "finished", "stopped"]


@dataclass
class Culprit:
    rank: int
    host: str | None = None
    step: int | None = None
    phase: str | None = None
    collective: str | None = None
    line: str | None = None
    stack: list[str] = field(default_factory=list)
    note: str = ""


@dataclass
class Verdict:
    state: State
    step: int | None
    evidence: str
    culprits: list[Culprit] = field(default_factory=list)
    idle_seconds: float | None = None
    had_hung: bool = False  # a job that has since stopped

    @property
    def headline(self) -> str:
        where = f" in step {self.step}" if self.step else ""
        text = {
            "starting": "The job is starting",
            "running": f"The job is running{where}",
            "hung": f"The job is hung{where}",
            "finished": f"The job finished{where.replace(' in ', ' after ')}",
            "stopped": f"The job stopped{where}{', after a hang' * self.had_hung}",
        }[self.state]
        if not self.culprits:
            return f"{text}."
        first = self.culprits[0]
        text += f": {name_numbers('rank', (each.rank for each in self.culprits))}"
        facts = {"on": first.host, "in": first.phase, "at": frames.short(first.line or "")}
        if place := ", ".join(f"{word} {fact}" for word, fact in facts.items() if fact):
            text += f". Rank {first.rank}: {place}" if self.culprits[1:] else f", {place}"
        return f"{text}. {first.note}".strip()


def blame_for_a_stall(job: Job, stalled: dict[int, Pulse], absent: set[int]) -> Blame:
    if failed := {r for r, p in stalled.items() if p.failure and not p.failure.secondary}:
        return Blame(failed, "Its clean-up has not ended.", certain=True)
    if job.missing and not absent and not any(each.joined for each in stalled.values()):
        return Blame(job.missing, "The others are waiting for it to start.")
    standings = {
        rank: Standing(p.stall.calls, p.waiting, p.stall.stream, p.stage)
        if p.stall
        else Standing(None, p.waiting)
        for rank, p in stalled.items()
    }
    return blame(standings, absent, job.missing)


def described(job: Job, found: Blame) -> list[Culprit]:
    culprits = [_describe(job, rank) for rank in sorted(found.ranks)]
    for each in culprits:
        each.collective = found.collectives.get(each.rank)
        if stack := found.stacks.get(each.rank):
            each.stack, each.phase = stack, frames.phase_of(stack) or each.phase
        each.line = frames.own_line(each.stack) or None
    return culprits


def _describe(job: Job, rank: int) -> Culprit:
    if (own := job.pulses.get(rank)) is None:
        return Culprit(rank)
    culprit = Culprit(rank, own.hostname, own.step or None, own.phase, stack=own.stack)
    stall, words = own.stall, job.last_words.get(rank)
    if own.failure:
        culprit.step, culprit.phase = own.failure.step or None, own.failure.phase
        culprit.stack, culprit.note = own.failure.stack, f"It failed with {own.failure.text}"
    elif words and (words.cause == "frozen" or not stall):
        _from_last_words(culprit, words)
    elif not stall and own.ending:
        culprit.note = "It has exited."
    elif rank not in job.heard and (job.heard or not stall):
        culprit.note = (
            "It has gone silent: stopped, killed, or cut off from this folder. "
            "Its phase and line are the last that were heard."
        )
    elif stall and stall.stream and not stall.stream.waiting:
        culprit.phase = stall.stream.phase
    elif stall and _is_idle(own.stack) and (child := _stuck(stall.children)):
        culprit.stack = [*own.stack, *child.stack]
        culprit.note = f"Its child process {child.pid} ({child.name}) is {child.state}."
    if not (stall or own.failure) and culprit.phase in _BEFORE_THE_GATE:
        # Its last pulse may be steps old, and no other rank can pass a gate without it.
        culprit.step = job.step
    return culprit


def _from_last_words(culprit: Culprit, words: LastWords) -> None:
    *others, culprit.stack = words.stacks or [culprit.stack]
    busy = [stack for stack in others if not _is_idle(stack)]
    if busy and culprit.stack[-1].endswith("backward"):  # it goes on in autograd's thread
        culprit.stack = [*culprit.stack, *busy.pop(0)]
    culprit.phase = frames.phase_of(culprit.stack) or culprit.phase
    culprit.note = f"It was ended by: {words.text}."
    if words.cause == "frozen":
        culprit.note = "One of its threads holds the GIL."
        if busy:
            culprit.note += f" It may be the one at {frames.short(frames.own_line(busy[0]))}."


def _is_idle(stack: list[str]) -> bool:
    return not stack or any(part in stack[-1] for part in _IDLE)


def _stuck(children: list[Child]) -> Child | None:
    return next((c for c in children if c.state == "stopped" or not _is_idle(c.stack)), None)

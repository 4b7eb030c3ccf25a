"""Reads a job's heartbeats and stack dumps from `watch/`, and finds which ranks are alive."""

import contextlib
import functools
import math
import os
import re
import time
from collections.abc import Set
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from megatron.hotpath.base.errors import UsageError
from megatron.hotpath.base.redaction import without_credentials
from megatron.hotpath.base.text import name_numbers
from megatron.hotpath.formats import frames, pulse
from megatron.hotpath.formats.nan import Origin
from megatron.hotpath.formats.phases import OCCASIONAL
from megatron.hotpath.formats.pulse import HEARTBEAT_SECONDS, Heartbeat

_FRESH_SECONDS = 2 * HEARTBEAT_SECONDS
_PATIENCE_SECONDS = HEARTBEAT_SECONDS + 1
_BEYOND_ANY_SKEW_SECONDS = 27 * 3600  # a node may have the wrong time zone
_MOST_BYTES = 16 << 20

# The lines of a `.stacks` file. The sentinel writes every thread's stack, and its reports. On a
# signal or a crash, faulthandler writes one thread's stack.
_HEADING = re.compile(r"^(?:(?:Current t|T)hread (\w+).*|Stack) \(most recent call first\):$", re.M)
_CRASH = re.compile(r"^Fatal Python error: (.*)$", re.M)
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.M)
_REPORT = re.compile(r"^Silent for (\d+\.\d) s, quiet for (\d+\.\d) s: (\w+)$", re.M)
_ENDED = re.compile(r"^Process (\d{1,10}) has ended\. Recent kills for memory: (\d{1,10})$", re.M)
_TAIL_BYTES = 1 << 18

_decode = msgspec.json.Decoder(Heartbeat).decode


class _Version(msgspec.Struct):
    format: int


class SentinelReport(NamedTuple):
    """The latest report from the sentinel, the process that watches a rank that runs no Python."""

    silent_seconds: float
    quiet_seconds: float
    state: str  # "held" (the GIL), "stopped" (the process) or "file" (the rank waits for one)


class StackDump(NamedTuple):
    """What faulthandler or the sentinel wrote for a rank that could run no Python."""

    cause: Literal["frozen", "signal", "crash"]
    text: str
    stacks: list[list[str]]  # one for each thread; the training thread's is last
    report: SentinelReport | None = None


@dataclass
class Job:
    """What the watchdog's files say of the newest attempt (one start of a job) in a folder."""

    directory: Path
    world_size: int
    heartbeats: dict[int, Heartbeat]
    alive: set[int]  # the ranks that still write heartbeats
    stack_dumps: dict[int, StackDump]  # only for ranks that are not `alive`
    warnings: list[str] = field(default_factory=list)
    # The ranks that run no Python, but whose sentinels still write.
    frozen: set[int] = field(default_factory=set)
    # The ranks whose sentinels saw them die, each with the number of processes of its cgroup that
    # the kernel had just killed for memory.
    died: dict[int, int] = field(default_factory=dict)

    @functools.cached_property
    def vanished(self) -> set[int]:
        """The ranks that no longer write, and left no ending, error or signal's stack behind."""
        spoke = {rank for rank, dump in self.stack_dumps.items() if dump.cause != "frozen"}
        spoke |= {rank for rank, each in self.heartbeats.items() if each.ending or each.failure}
        return self.heartbeats.keys() - self.alive - self.frozen - spoke

    @functools.cached_property
    def signalled(self) -> dict[int, float]:
        """The ranks that a signal ended, each with the time at which it last wrote."""
        dumped = (rank for rank, dump in self.stack_dumps.items() if dump.cause == "signal")
        times = {rank: _modified_at(_stacks_file(self.directory, rank)) for rank in dumped}
        return times | {rank: p.time for rank, p in self.heartbeats.items() if p.ending == "signal"}

    @functools.cached_property
    def nan(self) -> Origin | None:
        """The origin of the NaN that the job has met, if it has.

        A rank that the launcher killed may have stored only what was known before the rerun. And
        without the `nan-origin` patch, each rank stores only that its own check failed.
        """
        found = [each.nan for each in self.heartbeats.values() if each.nan]
        if not found:
            return None
        best = max(found, key=lambda each: (each.came_back is not None, len(each.history)))
        if best.shown_by != "check":
            return best
        return msgspec.structs.replace(best, ranks=sorted({r for o in found for r in o.ranks}))

    def lasting_phase(self, rank: int) -> str | None:
        """Return a silent rank's phase, if it is a long one that the job has not gone beyond.

        The phases of an ordinary step are shorter than the time between two heartbeats.
        """
        heartbeat = self.heartbeats[rank]
        is_long = heartbeat.phase in (pulse.START_UP, pulse.SHUTDOWN, *OCCASIONAL)
        return heartbeat.phase if is_long and heartbeat.step == (self.step or 0) else None

    @functools.cached_property
    def step(self) -> int | None:
        return max(each.step for each in self.heartbeats.values()) or None

    @functools.cached_property
    def step_seconds(self) -> float:
        """The usual step time of the slowest rank, or 0 until two steps have ended."""
        return max(each.step_seconds or 0 for each in self.heartbeats.values())

    @functools.cached_property
    def missing(self) -> set[int]:
        """The ranks that have no readable heartbeat."""
        return set(range(self.world_size)) - self.heartbeats.keys()


def find(path: Path) -> Path | None:
    """Return the --hotpath-dir: `path` itself, `path/hotpath` or `path/*/hotpath`."""
    for places in ([path], [path / "hotpath"], sorted(path.glob("*/hotpath"))):
        if found := [place for place in places if _heartbeat_files(place)]:
            if found[1:]:
                raise UsageError(f"{path} holds {len(found)} runs; name one, such as {found[0]}")
            return found[0]
    return None


def read_all(directory: Path) -> list[Job]:
    """Read the job in `directory`, and each that has had a folder in it since that one began."""
    first, *more = pulse.job_folders(directory)
    jobs = [read(first)]
    began = min(each.started for each in jobs[0].heartbeats.values())
    for folder in more:
        with contextlib.suppress(UsageError):  # it has yet to write
            job = read(folder)
            if max(each.time for each in job.heartbeats.values()) >= began:
                jobs.append(job)
    return jobs


def read(directory: Path) -> Job:
    """Read a job's files. This takes a few seconds if a rank's heartbeat looks old."""
    files = _heartbeat_files(directory)
    found, read_at = {}, {}
    # Read the oldest first, so that reading the rest counts towards the wait for it to change.
    for rank in sorted(files, key=lambda rank: _modified_at(files[rank])):
        found[rank], read_at[rank] = _read_heartbeat(files[rank]), time.monotonic()
    found = dict(sorted(found.items()))
    dumps_before = {
        rank: read_stack_dump(_stacks_file(directory, rank))
        for rank, each in found.items()
        if each and not each.ending and abs(time.time() - each.time) >= _FRESH_SECONDS
    }
    read_at |= {rank: time.monotonic() for rank, dump in dumps_before.items() if dump}
    died = _ranks_that_died(directory, found)
    alive = _ranks_still_writing(files, found, read_at, died.keys())
    heartbeats = {rank: each for rank, each in found.items() if each and each.rank == rank}
    for failure in filter(None, (each.failure for each in heartbeats.values())):
        failure.text = without_credentials(failure.text)  # hotpath 0.1 did not redact it
    if not heartbeats:
        raise UsageError(f"no file in {directory / pulse.FOLDER} can be read")

    alive &= heartbeats.keys()
    newest = max((heartbeats[rank] for rank in alive or heartbeats), key=lambda each: each.started)
    heartbeats = {
        rank: each
        for rank, each in heartbeats.items()
        if (each.attempt, each.world_size) == (newest.attempt, newest.world_size)
    }
    others, alive = alive - heartbeats.keys(), alive & heartbeats.keys()
    if alive and not any(heartbeats[rank].joined for rank in alive):
        # No live rank has initialised torch.distributed yet. So a heartbeat that says it has is
        # from an earlier attempt with the same name.
        heartbeats = {rank: each for rank, each in heartbeats.items() if not each.joined}

    job = Job(directory, newest.world_size, heartbeats, alive, {})
    for rank in heartbeats.keys() - alive:
        if rank in died:
            job.died[rank] = died[rank]
        if dump := read_stack_dump(_stacks_file(directory, rank)):
            job.stack_dumps[rank] = dump
            age = abs(time.time() - _modified_at(_stacks_file(directory, rank)))
            is_new = dump != dumps_before.get(rank, dump) or age < _FRESH_SECONDS
            has_ended = heartbeats[rank].ending or rank in died
            if dump.cause == "frozen" and is_new and not has_ended:
                job.frozen.add(rank)
    if others:
        job.warnings.append(f"Another job is writing here too, as {name_numbers('rank', others)}.")
    if job.missing and any(each.joined for each in heartbeats.values()):
        job.warnings.append(
            f"No readable file from {name_numbers('rank', job.missing)}, of {job.world_size}. "
            "All nodes must share this folder."
        )
    return job


def _stacks_file(directory: Path, rank: int) -> Path:
    return pulse.file_of(directory / pulse.FOLDER, rank, "stacks")


def _heartbeat_files(directory: Path) -> dict[int, Path]:
    names = (
        (pulse.HEARTBEAT_FILE.fullmatch(p.name), p) for p in (directory / pulse.FOLDER).glob("*")
    )
    return {int(match[1]): path for match, path in names if match}


def _modified_at(path: Path) -> float:
    with contextlib.suppress(OSError):
        return path.stat().st_mtime
    return 0


def _read_heartbeat(path: Path) -> Heartbeat | None:
    line = b""
    for _ in range(2):  # the rank may be overwriting it just now
        try:
            with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
                line = file.readline(_MOST_BYTES)
            if (found := _decode(line)).format == pulse.FORMAT:
                return found
        except (OSError, ValueError, RecursionError):
            pass
    with contextlib.suppress(ValueError, RecursionError):
        if msgspec.json.decode(line, type=_Version).format > pulse.FORMAT:
            raise UsageError(f"{path} is from a newer hotpath; read it with that one")
    return None


def _ranks_that_died(directory: Path, found: dict[int, Heartbeat | None]) -> dict[int, int]:
    """Return `Job.died`. A heartbeat looks fresh for some seconds after its rank has died."""
    return {
        rank: int(kills)
        for rank, each in found.items()
        if each and not each.ending
        for pid, kills in _ENDED.findall(_tail(_stacks_file(directory, rank)))
        if int(pid) == each.pid
    }


def _ranks_still_writing(
    files: dict[int, Path],
    found: dict[int, Heartbeat | None],
    read_at: dict[int, float],
    died: Set[int],
) -> set[int]:
    """Return the ranks whose heartbeats are fresh or change, and update `found` with the changes.

    Clocks differ between nodes, so a heartbeat that looks old is read again until a live rank would
    have overwritten it.
    """
    now = time.time()
    ages = {rank: abs(now - p.time) for rank, p in found.items() if p and not p.ending}
    ages = {rank: age for rank, age in ages.items() if rank not in died}
    # Once a rank has failed, even a fresh heartbeat may be from a rank that died just before.
    failed = any(each and each.ending == "exception" for each in found.values())
    alive = {rank for rank, age in ages.items() if age < _FRESH_SECONDS and not failed}
    doubtful = {rank for rank, age in ages.items() if age < _BEYOND_ANY_SKEW_SECONDS} - alive
    deadline = max((read_at[rank] for rank in doubtful), default=0) + _PATIENCE_SECONDS
    left = math.inf
    while doubtful and left > 0:
        time.sleep(max(0, min(deadline - time.monotonic(), 0.5)))
        left = deadline - time.monotonic()  # so the last read begins after the deadline
        for rank in list(doubtful):
            if (again := _read_heartbeat(files[rank])) and again != found[rank]:
                found[rank] = again
                doubtful.remove(rank)
                alive.update([] if again.ending else [rank])
    return alive


def _tail(path: Path) -> str:
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - _TAIL_BYTES))
            return file.read().decode(errors="replace")
    except OSError:
        return ""


def read_stack_dump(path: Path) -> StackDump | None:
    """Parse the end of a rank's `.stacks` file. Return None if it holds no dump."""
    text = _tail(path)
    _, *parts = _HEADING.split(text)
    by_thread = {
        thread: [frames.frame(file, int(line), name) for file, line, name in _FRAME.findall(body)]
        for thread, body in zip(parts[::2], parts[1::2], strict=True)
    }
    last = parts[-2] if parts else None
    threads = [each for each in by_thread if each and last and each != last] + [last]
    # Keep no stack if the training thread's is missing: another would be mistaken for it.
    stacks = [by_thread[each][::-1] for each in threads if by_thread.get(each) and by_thread[last]]
    stacks = [stack for stack in stacks if not frames.is_our_thread(stack)]
    if crash := _CRASH.search(text):
        return StackDump("crash", crash[1], stacks)
    if not parts:
        return None
    reports = [
        SentinelReport(float(a), float(b), state) for a, b, state in _REPORT.findall(text)[-1:]
    ]
    return StackDump("frozen" if last else "signal", "SIGTERM", stacks, *reports)

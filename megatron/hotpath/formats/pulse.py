"""What each rank's watchdog keeps on disk, in `watch/` beside the record. See docs/hangs.md."""

import re
from pathlib import Path
from typing import Literal

import msgspec

from megatron.hotpath.formats.collectives import Calls
from megatron.hotpath.formats.record import Index

FORMAT = 1
FOLDER = "watch"
PULSE_NAME = re.compile(r"rank-(\d+)\.pulse")
BEAT_SECONDS = 2.5
START_UP, SHUTDOWN = "start-up", "shutdown"  # phases, beside those of a step


def file_of(folder: Path, rank: int, kind: Literal["pulse", "stacks", "slow"]) -> Path:
    return folder / f"rank-{rank:05d}.{kind}"


class Child(msgspec.Struct, omit_defaults=True):
    pid: int
    name: str
    state: str
    stack: list[str] = []  # only of one that multiprocessing forked, and that answered


class Stream(msgspec.Struct):
    """How far the GPU has come, when it is behind the host."""

    phase: str
    passes: int  # phases that it has begun in this step
    waiting: bool  # for other ranks


class Stall(msgspec.Struct, omit_defaults=True):
    threads: dict[str, list[str]] = {}
    children: list[Child] = []
    calls: Calls | None = None  # None where the flight recorder is off
    stream: Stream | None = None


class Failure(msgspec.Struct):
    text: str
    step: int
    phase: str
    time: float
    stack: list[str]
    secondary: bool  # an error of communication, which another rank's end would explain


class Pulse(msgspec.Struct, kw_only=True):
    """One line, written over the last every few seconds. Durations are by the rank's own clock."""

    format: int = FORMAT
    attempt: str
    rank: Index
    world_size: Index
    stage: Index = 0
    hostname: str
    pid: int
    started: float  # Unix time
    time: float
    beat: int = 0
    joined: bool = False  # it has met the other ranks
    step: int = 0  # under way, or last begun
    steps_done: int = 0  # in this attempt
    step_seconds: float | None = None  # usually
    phase: str = START_UP
    ordinary: bool = False  # in a part of a step whose length is known
    idle_seconds: float = 0  # since its last progress
    quiet_seconds: float = 0  # since it last made progress, computed or waited for a disk
    limit_seconds: float
    limit_given: bool = False  # by --hotpath-hang-seconds
    waiting: bool = False  # its host is in a call that waits for other ranks or for the GPU
    stack: list[str] = []
    stall: Stall | None = None
    failure: Failure | None = None
    ending: Literal["finished", "exception", "signal", "exit"] | None = None
    exit_code: int | None = None  # if Megatron's loop chose one


class SlowStep(msgspec.Struct, kw_only=True):
    """A line of a rank's `.slow` file: where it was while a step ran over."""

    format: int = FORMAT
    step: int
    time: float
    extra_ms: float  # over its usual step
    phase: str
    samples: int
    matching: int  # of those, how many were in this stack's function
    stack: list[str]

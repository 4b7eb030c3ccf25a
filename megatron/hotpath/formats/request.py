"""The request that `hotpath capture` writes, and each rank's answer.

A request holds only a kind and numbers, so it cannot make a job run code or write to a given path.
"""

import os
import stat
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from megatron.hotpath.formats.pulse import HEARTBEAT_SECONDS, StallSnapshot
from megatron.hotpath.formats.record import Amount, Index

FORMAT = 1
FILE_NAME = "request"  # in `watch/`
POLL_SECONDS = 2 * HEARTBEAT_SECONDS
# How far ahead a capture begins. The heartbeat that gives the current step may be old, and a rank
# polls for requests only every few seconds.
LEAD_SECONDS = 1.5 * (POLL_SECONDS + 2 * HEARTBEAT_SECONDS)
MOST_STEPS = 100
_MOST_BYTES = 8 << 20

Kind = Literal["stacks", "audit", "profile", "modules", "memory"]


class Request(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    format: Literal[1] = 1
    number: Amount
    kind: Kind
    first_step: Amount
    steps: Annotated[int, msgspec.Meta(ge=1, le=MOST_STEPS)]
    ranks: list[Index] = []  # empty for all ranks


class Module(msgspec.Struct):
    """The time and memory of one part of one layer, such as its attention."""

    layer: int  # from 1; 0 is what lies outside the layers
    part: str
    forward_ms: float  # per step
    backward_ms: float
    activation_bytes: int  # what the forward pass left allocated, for one microbatch


class Holder(msgspec.Struct):
    """The GPU memory that one line allocated and still held."""

    line: str  # empty where no Python ran, as in most of a backward pass
    peak_bytes: int  # at the peak of the captured steps
    held_bytes: int  # after the last of them


class MemoryUse(msgspec.Struct):
    """A summary of torch's memory snapshot."""

    peak_bytes: int
    held_bytes: int
    reserved_bytes: int
    # The parts of the first two that were allocated before the capture, and so have no line.
    older_peak_bytes: int
    older_held_bytes: int
    holders: list[Holder]


class Answer(msgspec.Struct, kw_only=True, omit_defaults=True):
    format: int
    rank: Index
    step: int
    phase: str = ""
    refusal: str = ""  # why the rank did not take the capture
    stack: list[str] = []
    stall: StallSnapshot | None = None
    audit: list[str] = []
    audit_digest: str = ""  # equal on ranks whose audits found the same call sites
    modules: list[Module] = []
    memory: MemoryUse | None = None


def results_of(directory: Path, request: Request) -> Path:
    """Return the folder that holds the answers to a request."""
    return directory / "captures" / f"{request.number}-{request.kind}"


def answer_file(results: Path, rank: int) -> Path:
    return results / f"rank-{rank:05d}.answer"


def snapshot_file(results: Path, rank: int) -> Path:
    return results / f"rank-{rank:05d}.pickle"


def read(path: Path, known: bytes) -> bytes:
    """Return the request file's bytes.

    Raises PermissionError if another user could have written the file. That check is skipped while
    the bytes equal `known`, which saves a metadata call in each poll.
    """
    fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        data = os.pread(fd, len(known) + 1, 0)
        if data == known:
            return data
        info = os.fstat(fd)
        others_may_write = info.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
        if info.st_uid != os.geteuid() or others_may_write or info.st_nlink > 1:
            raise PermissionError("another user may have written it")
        return os.pread(fd, min(info.st_size, _MOST_BYTES), 0)
    finally:
        os.close(fd)

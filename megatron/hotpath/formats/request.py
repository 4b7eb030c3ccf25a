"""A request for a capture, and each rank's answer. A request names no code and no path."""

import os
import stat
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from megatron.hotpath.formats.pulse import BEAT_SECONDS, Stall
from megatron.hotpath.formats.record import Amount, Index

FORMAT = 1
FILE_NAME = "request"  # in `watch/`
POLL_SECONDS = 2 * BEAT_SECONDS
MOST_STEPS = 100
_MOST_BYTES = 8 << 20

Kind = Literal["stacks", "audit", "profile", "modules"]


class Request(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    format: Literal[1] = 1
    number: Amount
    kind: Kind
    first_step: Amount
    steps: Annotated[int, msgspec.Meta(ge=1, le=MOST_STEPS)]
    ranks: list[Index] = []  # none means all


class Module(msgspec.Struct):
    layer: int  # from 1; 0 is what lies outside the layers
    part: str
    forward_ms: float  # in a step
    backward_ms: float
    activation_bytes: int  # that its forward pass left in use, for one microbatch


class Answer(msgspec.Struct, kw_only=True, omit_defaults=True):
    format: int
    rank: Index
    step: int
    phase: str = ""
    refusal: str = ""
    stack: list[str] = []
    stall: Stall | None = None
    audit: list[str] = []
    modules: list[Module] = []


def results_of(directory: Path, request: Request) -> Path:
    return directory / "captures" / f"{request.number}-{request.kind}"


def answer_file(results: Path, rank: int) -> Path:
    return results / f"rank-{rank:05d}.answer"


def read(path: Path, known: bytes) -> bytes:
    """The file's bytes. If they are not `known`, raises PermissionError unless only we write it."""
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

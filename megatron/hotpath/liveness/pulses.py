"""Reads a job's pulses, and finds out which ranks are still writing them."""

import contextlib
import functools
import math
import os
import time
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from megatron.hotpath.base.errors import UsageError
from megatron.hotpath.base.text import name_numbers
from megatron.hotpath.formats import pulse
from megatron.hotpath.formats.pulse import BEAT_SECONDS, Pulse
from megatron.hotpath.liveness import last_words
from megatron.hotpath.liveness.last_words import LastWords

_FRESH_SECONDS = 2 * BEAT_SECONDS
_PATIENCE_SECONDS = BEAT_SECONDS + 1
_BEYOND_ANY_SKEW_SECONDS = 27 * 3600  # a host may have the wrong time zone
_MOST_BYTES = 16 << 20

_decode = msgspec.json.Decoder(Pulse).decode


class _Version(msgspec.Struct):
    format: int


@dataclass
class Job:
    """The newest attempt in a folder."""

    directory: Path
    world_size: int
    pulses: dict[int, Pulse]
    heard: set[int]  # those that are writing still
    last_words: dict[int, LastWords]  # of those that are not
    warnings: list[str] = field(default_factory=list)

    @functools.cached_property
    def step(self) -> int | None:
        return max(each.step for each in self.pulses.values()) or None

    @functools.cached_property
    def missing(self) -> set[int]:
        return set(range(self.world_size)) - self.pulses.keys()


def find(path: Path) -> Path | None:
    """The --hotpath-dir that is, or is in, this folder or one below it."""
    for places in ([path], [path / "hotpath"], sorted(path.glob("*/hotpath"))):
        if found := [place for place in places if _files(place)]:
            if found[1:]:
                raise UsageError(f"{path} holds {len(found)} runs; name one, such as {found[0]}")
            return found[0]
    return None


def read(directory: Path) -> Job:
    files = _files(directory)
    found, read_at = {}, {}
    # Oldest first, so that the others are read while a silent one is being watched.
    for rank in sorted(files, key=lambda rank: _changed(files[rank])):
        found[rank], read_at[rank] = _read(files[rank]), time.monotonic()
    found = dict(sorted(found.items()))
    heard = _still_writing(files, found, read_at)
    pulses = {rank: each for rank, each in found.items() if each and each.rank == rank}
    if not pulses:
        raise UsageError(f"no file in {directory / pulse.FOLDER} can be read")

    heard &= pulses.keys()
    newest = max((pulses[rank] for rank in heard or pulses), key=lambda each: each.started)
    pulses = {
        rank: each
        for rank, each in pulses.items()
        if (each.attempt, each.world_size) == (newest.attempt, newest.world_size)
    }
    others, heard = heard - pulses.keys(), heard & pulses.keys()
    if heard and not any(pulses[rank].joined for rank in heard):
        # Until the ranks have met, one that has is from an earlier attempt of the same name.
        pulses = {rank: each for rank, each in pulses.items() if not each.joined}

    job = Job(directory, newest.world_size, pulses, heard, {})
    for rank in pulses.keys() - heard:
        if words := last_words.read(pulse.file_of(directory / pulse.FOLDER, rank, "stacks")):
            job.last_words[rank] = words
    if others:
        job.warnings.append(f"Another job is writing here too, as {name_numbers('rank', others)}.")
    if job.missing and any(each.joined for each in pulses.values()):
        job.warnings.append(
            f"No readable file from {name_numbers('rank', job.missing)}, of {job.world_size}. "
            "All nodes must share this folder."
        )
    return job


def _files(directory: Path) -> dict[int, Path]:
    names = ((pulse.PULSE_NAME.fullmatch(p.name), p) for p in (directory / pulse.FOLDER).glob("*"))
    return {int(match[1]): path for match, path in names if match}


def _changed(path: Path) -> float:
    with contextlib.suppress(OSError):
        return path.stat().st_mtime
    return 0


def _read(path: Path) -> Pulse | None:
    line = b""
    for _ in range(2):  # it may be being written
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


def _still_writing(
    files: dict[int, Path], found: dict[int, Pulse | None], read_at: dict[int, float]
) -> set[int]:
    """Clocks differ between hosts. So a pulse that looks old is watched until it must change."""
    now = time.time()
    ages = {rank: abs(now - p.time) for rank, p in found.items() if p and not p.ending}
    # Once a rank has failed, even a fresh pulse may be from one that died before it.
    failed = any(each and each.ending == "exception" for each in found.values())
    heard = {rank for rank, age in ages.items() if age < _FRESH_SECONDS and not failed}
    doubtful = {rank for rank, age in ages.items() if age < _BEYOND_ANY_SKEW_SECONDS} - heard
    deadline = max((read_at[rank] for rank in doubtful), default=0) + _PATIENCE_SECONDS
    left = math.inf
    while doubtful and left > 0:
        time.sleep(max(0, min(deadline - time.monotonic(), 0.5)))
        left = deadline - time.monotonic()  # so the last look begins after the deadline
        for rank in list(doubtful):
            if (again := _read(files[rank])) and again != found[rank]:
                found[rank] = again
                doubtful.remove(rank)
                heard.update([] if again.ending else [rank])
    return heard

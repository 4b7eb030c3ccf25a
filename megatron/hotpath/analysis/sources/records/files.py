"""Reads the files of all ranks, or a sample of their steps if they are too long."""

import contextlib
import functools
from collections.abc import Sequence
from pathlib import Path

from megatron.hotpath.analysis.sources.records import attempts, course, sampling
from megatron.hotpath.analysis.sources.records.attempts import Attempt
from megatron.hotpath.analysis.sources.records.rank_file import (
    RankAttempt,
    RankFile,
    Wanted,
    attempt_key,
    read_rank_file,
)
from megatron.hotpath.base.errors import UsageError
from megatron.hotpath.base.workers import map_in_order, worker_count

# A record is sampled if it is larger than this. The sample is about as large, within these bounds.
MOST_BYTES_READ = 256 << 20
FEWEST_STEPS_READ, _MOST_STEPS_READ = 300, 20_000
_SCOUTED = 0.98  # the least share of the steps that a sample must cover
_PARALLEL_BYTES = 16 << 20
_MAX_WORKERS = 4  # login nodes are shared


def read_or_sample(
    paths: Sequence[Path], window: range, attempt: int | None, model: int | None = None
) -> tuple[list[RankFile], sampling.Sample | None]:
    """Read the files, and if they are too long, the figures of only a sample of their steps."""
    if (size := _size(paths)) <= MOST_BYTES_READ:
        return _read_all(paths, Wanted(window, model=model)), None
    # Guess the attempts from one file, so that the others need be read only once.
    brief = Wanted(window, brief=True, model=model)
    files = [read_file(max(paths, key=lambda path: _size([path])), brief)]
    step_bytes = size / max(1, sum(part.recorded for part in files[0].parts))
    most = max(FEWEST_STEPS_READ, min(int(MOST_BYTES_READ / step_bytes), _MOST_STEPS_READ))
    scouts = [each.parts[0] for each in _shown(files, attempt, window)]
    sample, wanted = _plan(scouts, window, most)
    files = _read_all(paths, wanted._replace(model=model))
    longest = [
        max(each.parts, key=lambda part: part.recorded) for each in _shown(files, attempt, window)
    ]
    if not _covers(scouts, longest, window):  # that file lacks an attempt, or many of its steps
        in_brief = {part.path: read_file(part.path, brief) for part in longest}
        scouts = [p for part in longest for p in in_brief[part.path].parts if p.start == part.start]
        sample, wanted = _plan(scouts, window, most)
        files = _read_all(paths, wanted._replace(model=model))
    return files, sample


def _shown(files: Sequence[RankFile], attempt: int | None, window: range) -> list[Attempt]:
    with contextlib.suppress(UsageError):  # `load_run` reports it, from all the files
        if found := attempts.group(files):
            return attempts.choose(found, attempt, window, [])
    return []


def _plan(
    scouts: Sequence[RankAttempt], window: range, most: int
) -> tuple[sampling.Sample | None, Wanted]:
    """Return the sample, or None if all steps are few enough, and the steps to read."""
    if not scouts:
        return None, Wanted(window, {})
    if len((whole := course.joined(scouts)).steps) <= most:
        return None, Wanted(window, {attempt_key(part.start): window for part in scouts})
    sample = sampling.choose(whole, most)
    read = set(sample.stand_ins.tolist())
    return sample, Wanted(window, {attempt_key(part.start): read for part in scouts})


def _covers(scouts: Sequence[RankAttempt], parts: Sequence[RankAttempt], window: range) -> bool:
    """Return whether the scouts are of the same attempts as `parts`, with nearly all the steps."""
    keys = [[attempt_key(part.start) for part in each] for each in (scouts, parts)]
    scouted, recorded = (
        sum(len(part.recorded_in(window)) for part in each) for each in (scouts, parts)
    )
    return keys[0] == keys[1] and _SCOUTED * recorded <= scouted <= recorded


def _read_all(paths: Sequence[Path], wanted: Wanted) -> list[RankFile]:
    read = functools.partial(read_file, wanted=wanted)
    workers = worker_count(min(len(paths), _MAX_WORKERS))
    if workers > 1 and _size(paths) > _PARALLEL_BYTES:
        return list(map_in_order(read, paths, workers))
    return list(map(read, paths))


def _size(paths: Sequence[Path]) -> int:
    with contextlib.suppress(OSError):  # the reader will name the file that failed
        return sum(path.stat().st_size for path in paths)
    return 0


def read_file(path: Path, wanted: Wanted) -> RankFile:
    with contextlib.suppress(OSError):
        if path.is_file():  # a device or a pipe might never end
            return read_rank_file(path, wanted)
    return RankFile(path)

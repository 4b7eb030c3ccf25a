"""Find a run's record and line its ranks up, across resumes and whatever is missing."""

import contextlib
import functools
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from megatron.hotpath.analysis.sources.records.rank_file import (
    WIDTH,
    Attempt,
    RankFile,
    read_rank_file,
)
from megatron.hotpath.analysis.sources.records.run import Run
from megatron.hotpath.base.errors import UsageError
from megatron.hotpath.base.text import counted, name_numbers
from megatron.hotpath.base.workers import map_in_order, worker_count
from megatron.hotpath.formats.phases import PHASES
from megatron.hotpath.formats.record import COUNTS, FILE_NAME, Start

ALL_STEPS = range(2**62)
# A process's first step compiles and starts the loader; its second turns on the overlaps.
WARM_UP_STEPS = 2
_IN_FLIGHT = 2  # steps by which the files of a running job may differ
_PARALLEL_BYTES = 16 << 20
_MAX_WORKERS = 4  # login nodes are shared

Rows = tuple[NDArray[np.int64], NDArray[np.float32]]


def record_files(path: Path) -> list[Path]:
    """The record in a --hotpath-dir, a TensorBoard directory or the folder above that; or none."""
    if path.is_file():
        return [path] if FILE_NAME.fullmatch(path.name) else []
    if files := _files_in(path) or _files_in(path / "hotpath"):
        return files
    below = [files for folder in sorted(path.glob("*/hotpath")) if (files := _files_in(folder))]
    if len(below) > 1:
        example = below[0][0].parent
        raise UsageError(f"{path} holds {len(below)} runs; name one of them, such as {example}")
    return below[0] if below else []


def load_run(path: str | Path, window: range | None = None) -> Run:
    """Read the steps in `window`, or all of them. Warm-up steps are left out if others remain."""
    path = Path(path)
    files = _read_all(_require_files(path), window or ALL_STEPS)
    directory = files[0].path.parent
    starts = [file.attempts[-1].start for file in files if file.attempts]
    if not starts:
        raise UsageError(f"{directory} has no readable step record: no file has its start line")
    newest = max(starts, key=lambda start: start.time)
    warnings = _damage(files)
    attempts = _current_attempts(files, newest, warnings)
    on_device = any(attempt.on_device for group in attempts for attempt in group)
    first_steps = {attempt.start.first_step for group in attempts for attempt in group}

    rows = [(group[-1].start, _surviving_rows(group, newest)) for group in attempts]
    rows = [(start, found) for start, found in rows if len(found[0])]
    if not rows:
        wanted = f"step from {window.start} to {window.stop - 1}" if window else "finished step"
        raise UsageError(" ".join([f"{directory} has no {wanted} yet.", *warnings]))
    recorded = np.unique(np.concatenate([numbers for _, (numbers, _) in rows]))
    warnings += _gaps([(start.rank, numbers) for start, (numbers, _) in rows], recorded, newest)
    steps = _after_warm_up(recorded, first_steps, warnings)
    rows = [(start, found) for start, found in rows if np.isin(found[0], steps).any()]

    grids = np.full((WIDTH, len(rows), len(steps)), np.nan, dtype=np.float32)
    for row, (_, (numbers, values)) in enumerate(rows):
        kept = np.isin(numbers, steps)
        grids[:, row, np.searchsorted(steps, numbers[kept])] = values[kept].T
    phases, waits, host, counts = np.split(grids, [len(PHASES) * i for i in (1, 2, 3)])
    grids[: 3 * len(PHASES)] /= 1000
    return Run(
        directory=directory,
        starts=[start for start, _ in rows],
        steps=steps.tolist(),
        warm_up=np.setdiff1d(recorded, steps).tolist(),
        on_device=on_device,
        phase_ms=dict(zip(PHASES, phases, strict=True)),
        wait_ms=dict(zip(PHASES, waits, strict=True)),
        host_ms=dict(zip(PHASES, host, strict=True)),
        counts=dict(zip(COUNTS, counts, strict=True)),
        warnings=warnings,
    )


def _files_in(folder: Path) -> list[Path]:
    return sorted(file for file in folder.glob("rank-*") if FILE_NAME.fullmatch(file.name))


def _require_files(path: Path) -> list[Path]:
    if not path.exists():
        raise UsageError(f"{path} does not exist")
    if not os.access(path, os.R_OK):
        raise UsageError(f"no permission to read {path}")
    if files := record_files(path):
        return files
    if ".json" in path.suffixes or any(path.glob("*.json")) or any(path.glob("*.json.gz")):
        hint = "for profiler traces, use `hotpath trace`"
    else:
        hint = "train with --hotpath-dir DIR or --tensorboard-dir DIR, and name that folder"
    raise UsageError(f"no step record (rank-N.jsonl) in {path}; {hint}")


def _read_all(paths: Sequence[Path], window: range) -> list[RankFile]:
    read = functools.partial(_read, window=window)
    workers = worker_count(min(len(paths), _MAX_WORKERS))
    with contextlib.suppress(OSError):  # `read` will say which file it was
        if workers > 1 and sum(path.stat().st_size for path in paths) > _PARALLEL_BYTES:
            return list(map_in_order(read, paths, workers))
    return list(map(read, paths))


def _read(path: Path, window: range) -> RankFile:
    with contextlib.suppress(OSError):
        if path.is_file():  # a device or a pipe might never end
            return read_rank_file(path, window)
    return RankFile(path)


def _damage(files: Sequence[RankFile]) -> list[str]:
    problems = {
        "Skipped {}: unreadable, or no start line.": [f for f in files if not f.attempts],
        "The last line of {} is cut short and was skipped: the job is running, or was killed.": [
            f for f in files if f.attempts and f.cut
        ],
    }
    if damaged := [f for f in files if f.attempts and f.damaged_lines]:
        count = sum(f.damaged_lines for f in damaged)
        problems[f"Skipped {counted(count, 'cut or damaged line')} in {{}}."] = damaged
    return [
        sentence.format(hit[0].path.name + (f" and {len(hit) - 1} more" if hit[1:] else ""))
        for sentence, hit in problems.items()
        if hit
    ]


def _current_attempts(
    files: Sequence[RankFile], newest: Start, warnings: list[str]
) -> list[list[Attempt]]:
    """Each rank's attempts. Under another layout a rank did other work, so those are left out."""
    by_rank: dict[int, list[Attempt]] = {}
    changed = False
    for attempt in (attempt for file in files for attempt in file.attempts):
        if (attempt.start.world_size, attempt.start.stages) == (newest.world_size, newest.stages):
            by_rank.setdefault(attempt.start.rank, []).append(attempt)
        else:
            changed = True
    if changed:
        warnings.append("Earlier attempts with another number of ranks or stages are left out.")
    return [by_rank[rank] for rank in sorted(by_rank)]


def _surviving_rows(attempts: Sequence[Attempt], newest: Start) -> Rows:
    """A job that resumes from a checkpoint does steps again: the later attempt replaces them."""
    # A rank that could not write in the newest attempt must not stand in with old figures.
    current = attempts[-1].start.first_step == newest.first_step
    end = ALL_STEPS.stop if current else newest.first_step
    numbers, values = [], []
    for attempt in reversed(attempts):
        steps = np.array(attempt.steps, dtype=np.int64)
        numbers.append(steps[steps < end])
        values.append(np.frombuffer(attempt.rows, np.float32).reshape(-1, WIDTH)[steps < end])
        attempt.rows = bytearray()  # or the whole record would be in memory once more
        end = min(end, attempt.start.first_step)
    return np.concatenate(numbers), np.concatenate(values)


def _gaps(
    found: Sequence[tuple[int, NDArray[np.int64]]], recorded: NDArray[np.int64], newest: Start
) -> list[str]:
    warnings = []
    if missing := set(range(newest.world_size)) - {rank for rank, _ in found}:
        warnings.append(
            f"The record of {name_numbers('rank', missing)} is missing, of {newest.world_size} "
            "ranks, and a missing rank cannot be blamed. If each node has its own disk, copy "
            "their files into one folder."
        )
    settled = recorded[:-_IN_FLIGHT]
    if short := [rank for rank, numbers in found if not np.isin(settled, numbers).all()]:
        warnings.append(f"Some steps are missing from the record of {name_numbers('rank', short)}.")
    return warnings


def _after_warm_up(
    recorded: NDArray[np.int64], first_steps: set[int], warnings: list[str]
) -> NDArray[np.int64]:
    for count, enough in ((WARM_UP_STEPS, 3), (1, 1)):
        steps = np.setdiff1d(recorded, [first + i for first in first_steps for i in range(count)])
        if len(steps) >= enough:
            return steps
    warnings.append("Only a first step is recorded, and it includes start-up work.")
    return recorded

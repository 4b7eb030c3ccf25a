"""Finds a run's record and reads it into a `Run`, despite resumes and missing ranks or steps."""

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from megatron.hotpath.analysis.grids import Numbers
from megatron.hotpath.analysis.sources.records import attempts, early_starts
from megatron.hotpath.analysis.sources.records.align import KeptPart, align
from megatron.hotpath.analysis.sources.records.attempts import Attempt
from megatron.hotpath.analysis.sources.records.files import read_file, read_or_sample
from megatron.hotpath.analysis.sources.records.rank_file import (
    ALL_STEPS,
    RankAttempt,
    RankFile,
    Wanted,
)
from megatron.hotpath.analysis.sources.run import Run
from megatron.hotpath.base.errors import HotpathError, UsageError
from megatron.hotpath.base.text import counted, name_numbers
from megatron.hotpath.base.workers import WorkerDied
from megatron.hotpath.formats.phases import PHASES, WARM_UP_STEPS
from megatron.hotpath.formats.pulse import job_folders
from megatron.hotpath.formats.record import COUNTS, FILE_NAME, Start

_ENOUGH_STEPS = 3  # the fewest steps that are worth judging
_IN_FLIGHT = 2  # the files of a running job may differ by this many steps


def record_files(path: Path) -> list[Path]:
    """Return the record's files, or an empty list if there are none.

    `path` is one file, a --hotpath-dir, a TensorBoard directory or the folder above that.
    """
    if path.is_file():
        return [path] if FILE_NAME.fullmatch(path.name) else []
    if files := _files_in(path) or _files_in(path / "hotpath"):
        return files
    below = [files for folder in sorted(path.glob("*/hotpath")) if (files := _files_in(folder))]
    if len(below) > 1:
        example = below[0][0].parent
        raise UsageError(f"{path} holds {len(below)} runs; name one of them, such as {example}")
    return below[0] if below else []


def load_run(
    path: str | Path,
    window: range | None = None,
    attempt: int | None = None,
    model: int | None = None,
) -> Run:
    """Read the steps in `window`, or all steps, of the model with that number or else the first.

    Warm-up steps, and steps that an audit or a profiler slowed, are left out if enough others
    remain.
    """
    paths = _require_files(Path(path))
    files, sample = read_or_sample(paths, window or ALL_STEPS, attempt, model)
    directory = files[0].path.parent
    if not (found := attempts.group(files)):
        raise UsageError(f"{directory} has no readable step record: no file has its start line")
    warnings = _damage_warnings(files)
    shown = attempts.choose(found, attempt, window or ALL_STEPS, warnings)
    if not (ranks := _steps_not_redone(shown, window or ALL_STEPS)):
        wanted = f"step from {window.start} to {window.stop - 1}" if window else "finished step"
        raise UsageError(" ".join([f"{directory} has no {wanted} yet.", *warnings]))

    recorded = functools.reduce(np.union1d, map(_recorded, ranks.values()))
    warnings += _gap_warnings(ranks, recorded, shown[-1].start)
    watched = _watched_steps(shown, recorded, warnings)
    unwatched = np.setdiff1d(recorded, watched)
    steps = _after_warm_up(unwatched, shown, warnings)
    sample = sample and sample.among(steps)
    read = np.unique(sample.stand_ins) if sample else steps
    rows = [parts for parts in ranks.values() if np.isin(read, _recorded(parts)).any()]
    figures, batches = align(rows, read)
    phases, waits, host, counts, (_, gaps) = np.split(
        figures, np.cumsum([len(PHASES)] * 3 + [len(COUNTS)])
    )
    figures[: 3 * len(PHASES)] /= 1000
    run = Run(
        directory=directory,
        starts=[parts[-1].part.start for parts in rows],
        steps=read.tolist(),
        sample=sample,
        warm_up=np.setdiff1d(unwatched, steps).tolist(),
        watched=watched.tolist(),
        on_device=any(part.on_device for each in shown for part in each.parts),
        phase_ms=dict(zip(PHASES, phases, strict=True)),
        wait_ms=dict(zip(PHASES, waits, strict=True)),
        host_ms=dict(zip(PHASES, host, strict=True)),
        counts=dict(zip(COUNTS, counts, strict=True)),
        least_gap_ms=gaps / 1000,
        batches=batches,
        attempts=found,
        shown=shown,
        warnings=warnings,
    )
    if not run.starts[0].loop:
        return run
    moved = early_starts.move_waits(run.phase_ms, run.wait_ms, run.host_ms, run.on_device)
    return replace(run, early_ms=moved)


def all_parts_of_first_rank(run: Run) -> list[RankAttempt]:
    """Read every step of every attempt again, in brief, from the file of the run's lowest rank."""
    part = run.shown[-1].parts[0]
    return read_file(part.path, Wanted(brief=True, model=part.model)).parts


@contextlib.contextmanager
def within_memory() -> Iterator[None]:
    """Turn running out of memory into an error that suggests --steps."""
    try:
        yield
    except (MemoryError, WorkerDied):
        raise HotpathError("out of memory; read a part of the record with --steps A-B") from None


def _files_in(folder: Path) -> list[Path]:
    """Return the record in a --hotpath-dir: that of the first job in it that has trained."""
    for each in job_folders(folder):
        if files := sorted(f for f in each.glob("rank-*") if FILE_NAME.fullmatch(f.name)):
            return files
    return []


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


def _damage_warnings(files: Sequence[RankFile]) -> list[str]:
    problems = {
        "Skipped {}: unreadable, or no start line.": [f for f in files if not f.parts],
        "The last line of {} is cut short and was skipped: the job is running, or was killed.": [
            f for f in files if f.parts and f.cut
        ],
    }
    if damaged := [f for f in files if f.parts and f.damaged_lines]:
        count = sum(f.damaged_lines for f in damaged)
        problems[f"Skipped {counted(count, 'cut or damaged line')} in {{}}."] = damaged
    return [
        sentence.format(hit[0].path.name + (f" and {len(hit) - 1} more" if hit[1:] else ""))
        for sentence, hit in problems.items()
        if hit
    ]


def _steps_not_redone(shown: Sequence[Attempt], window: range) -> dict[int, list[KeptPart]]:
    """Return each rank's attempts, with the steps of `window` that no later attempt ran again.

    A job that resumes from a checkpoint repeats some steps, and the repeats replace the originals.
    """
    ranks: dict[int, list[KeptPart]] = {}
    for attempt in reversed(shown):
        for part in attempt.parts:
            if len(part.recorded_in(window)):
                ranks.setdefault(part.start.rank, []).insert(0, KeptPart(part, window))
        window = range(window.start, min(window.stop, attempt.start.first_step))
    return dict(sorted(ranks.items()))


def _recorded(parts: Sequence[KeptPart]) -> Numbers:
    return np.concatenate([part.recorded_in(kept) for part, kept in parts])


def _watched_steps(shown: Sequence[Attempt], recorded: Numbers, warnings: list[str]) -> Numbers:
    """Return the steps to leave out because an audit or a profiler slowed them.

    The step after each is left out too: in it, the other ranks wait while one rank writes its
    output.
    """
    marked: set[int] = set()
    on_all_ranks: set[int] = set()  # these slow every rank alike, so no rank looks late
    for attempt in shown:
        marked, on_all_ranks = (
            {s for s in each if s < attempt.start.first_step} for each in (marked, on_all_ranks)
        )
        marked |= {step + n for part in attempt.parts for step in part.watched for n in (0, 1)}
        everywhere = set.intersection(*(part.watched for part in attempt.parts))
        on_all_ranks |= {step for step in everywhere if step + 1 in everywhere}
    watched = recorded[np.isin(recorded, list(marked))]
    too_few = len(recorded) - len(watched) < WARM_UP_STEPS + _ENOUGH_STEPS
    if too_few and len(judged := np.intersect1d(recorded, list(on_all_ranks))) >= _ENOUGH_STEPS:
        warnings.append(
            "Too few other steps were recorded, so the report includes "
            f"{name_numbers('step', judged.tolist())}. "
            "They were audited or profiled, which slows them."
        )
        return np.setdiff1d(watched, judged)
    if len(watched) < len(recorded):
        return watched
    warnings.append("All of these steps were audited or profiled, which slows them.")
    return watched[:0]


def _gap_warnings(
    found: Mapping[int, Sequence[KeptPart]], recorded: Numbers, newest: Start
) -> list[str]:
    warnings = []
    if missing := set(range(newest.world_size)) - found.keys():
        warnings.append(
            f"The record of {name_numbers('rank', missing)} is missing, of {newest.world_size} "
            "ranks, and a missing rank cannot be blamed. If each node has its own disk, copy "
            "their files into one folder."
        )
    settled = recorded[:-_IN_FLIGHT]
    if short := [
        rank for rank, parts in found.items() if not np.isin(settled, _recorded(parts)).all()
    ]:
        warnings.append(f"Some steps are missing from the record of {name_numbers('rank', short)}.")
    return warnings


def _after_warm_up(recorded: Numbers, shown: Sequence[Attempt], warnings: list[str]) -> Numbers:
    """Return the steps without each attempt's warm-up, or with part of it if too few remain."""
    for count, enough in ((WARM_UP_STEPS, _ENOUGH_STEPS), (1, 1)):
        steps = np.setdiff1d(recorded, [s for each in shown for s in each.parts[0].warm_up[:count]])
        if len(steps) >= enough:
            return steps
    warnings.append("Only a first step is recorded, and it includes start-up work.")
    return recorded

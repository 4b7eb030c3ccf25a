"""Finds the models that a job trains, such as an actor and a critic. Each is a `Run` of its own.

They may take turns in one process, or be jobs of their own that share a --hotpath-dir.
"""

import contextlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from megatron.hotpath.analysis.sources.records.reader import load_run
from megatron.hotpath.analysis.sources.run import Run
from megatron.hotpath.base.errors import UsageError
from megatron.hotpath.formats import pulse
from megatron.hotpath.formats.record import model_names

type Loader = Callable[[], Run]


class Models(NamedTuple):
    name: str  # of the chosen model; empty if it is the only one
    run: Run
    others: dict[str, Loader]


class _Found(NamedTuple):
    has_value_head: bool
    load: Loader


def choose(path: Path, window: range | None, attempt: int | None, name: str | None) -> Models:
    """Read the model with that name, or else the actor, or else the first."""
    first = load_run(path, window, attempt)
    runs = [first]
    if first.starts[0].loop and attempt is None and path.is_dir():
        runs += _other_jobs(path, first, window)
    found = [each for run in runs for each in _models_of(run, window, attempt)]
    names = model_names([each.has_value_head for each in found])
    loaders = dict(zip(names, (each.load for each in found), strict=True))
    if name is not None and name not in loaders:
        raise UsageError(f"{path} has no model called {name!r}; it has {', '.join(loaders)}")
    name = name or ("actor" if "actor" in loaders else names[0])
    run = loaders.pop(name)()
    return Models(name if loaders else "", run, loaders)


def _other_jobs(path: Path, first: Run, window: range | None) -> list[Run]:
    """Read the jobs that ran beside the first. Those of an earlier launch are left out."""
    folder, start = first.directory, first.shown[-1].start
    is_nested = folder != path and folder in pulse.job_folders(folder.parent)
    folders, runs = pulse.job_folders(folder.parent if is_nested else folder), []
    for other in folders[folders.index(folder) + 1 :]:
        with contextlib.suppress(UsageError):  # it trains nothing
            run = load_run(other, window)
            if run.shown[-1].parts[0].last_time >= (start.launched or start.time):
                runs.append(run)
    return runs


def _models_of(run: Run, window: range | None, attempt: int | None) -> list[_Found]:
    parts = run.shown[-1].parts
    notes = [note for part in parts for note in part.notes.models.values()]
    return [
        _Found(
            any(note.has_value_head for note in notes if note.number == number),
            (lambda: run)
            if number == parts[0].model
            else partial(load_run, run.directory, window, attempt, number),
        )
        for number in sorted({note.number for note in notes} | {parts[0].model or 1})
    ]

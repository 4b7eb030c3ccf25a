"""Turns the paths that a user gave into a list of trace files."""

import re
from collections.abc import Iterable
from pathlib import Path

from megatron.hotpath.base.errors import UsageError
from megatron.hotpath.formats.record import FILE_NAME

_JSON = re.compile(r"[^.].*\.json(\.gz)?")
_TRACE = re.compile(r"(rank[-_]?\d+|[^.].*\.trace)\.json(\.gz)?")
_NSIGHT = re.compile(r"[^.].*\.(sqlite|nsys-rep)")
_USE_REPORT = ". For the step record that is there, use `hotpath report`"


def find_traces(paths: Iterable[str | Path]) -> dict[Path, bool]:
    """Return each trace file once, with True if the user named it and False if only its folder."""
    found: dict[Path, tuple[Path, bool]] = {}
    for path in map(Path, paths):
        try:
            if not path.exists():
                raise UsageError(f"{path} does not exist")
            named = not path.is_dir()
            files = [path] if named else _in_folder(path)
        except OSError as error:
            raise UsageError(f"cannot read {path}: {error.strerror}") from error
        if named and FILE_NAME.fullmatch(path.name):
            raise UsageError(f"{path} is a step record, not a trace: use `hotpath report`")
        if not files:
            recorded = any(path.glob("rank-*.jsonl")) or any(path.glob("hotpath/rank-*.jsonl"))
            raise UsageError(
                f"no traces (rank-N.json.gz, *.pt.trace.json, *.sqlite) in {path}, or in a "
                "torch_profile folder beside it. Megatron writes them with --profile "
                f"--use-pytorch-profiler{_USE_REPORT if recorded else ''}"
            )
        for file in files:
            found.setdefault(file.resolve(), (file, named))
    return dict(found.values())


def _in_folder(folder: Path) -> list[Path]:
    here = _matching(folder, _JSON)
    if any(_TRACE.fullmatch(file.name) for file in here):
        return here
    if inside := _matching(folder / "torch_profile", _JSON):
        return inside
    if exports := _matching(folder, _NSIGHT):
        return exports
    # Megatron writes to <tensorboard-dir>/../torch_profile.
    is_tensorboard_dir = not here or any(folder.glob("*tfevents*"))
    if is_tensorboard_dir and (
        beside := _matching(folder.resolve().parent / "torch_profile", _JSON)
    ):
        return beside
    return here or [file for sub in sorted(folder.iterdir()) for file in _matching(sub, _TRACE)]


def _matching(folder: Path, pattern: re.Pattern[str]) -> list[Path]:
    if not folder.is_dir():
        return []
    files = {file for file in folder.iterdir() if pattern.fullmatch(file.name) and file.is_file()}
    # `gunzip -k` and `nsys export` leave the same trace twice.
    files -= {file.with_suffix("") for file in files if file.suffix == ".gz"}
    files -= {file.with_suffix(".nsys-rep") for file in files if file.suffix == ".sqlite"}
    # Files that name no rank get one in this order, so 10 must come after 9.
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda n: n[0].zfill(20), file.name))

"""Write a set of files so that either all of them appear, complete, or nothing changes."""

import contextlib
import os
import shutil
import signal
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from megatron.hotpath.base.errors import UsageError


@contextlib.contextmanager
def staged(targets: Sequence[Path]) -> Iterator[Path]:
    """Yield a directory to write the targets in, by name. They share one parent.

    List an index after its data: even a kill -9 then never leaves one beside the wrong data.
    """
    parent = targets[0].parent
    for target in targets:
        if target.is_dir():
            raise UsageError(f"{target} is a directory")
    try:
        parent.mkdir(parents=True, exist_ok=True)
        stage = Path(tempfile.mkdtemp(prefix="unfinished-", dir=parent))
    except OSError as error:
        raise UsageError(f"cannot write in {parent}: {error.strerror}") from None
    with removed_afterwards(stage):
        yield stage
        for target in targets:
            with open(stage / target.name, "rb") as file:
                os.fsync(file.fileno())
        replace_all({target: stage / target.name for target in targets}, parent)


@contextlib.contextmanager
def removed_afterwards(directory: Path) -> Iterator[None]:
    # Slurm and torchrun end a job with SIGTERM, which by default skips all cleaning up.
    handler = signal.signal(signal.SIGTERM, _exit)
    try:
        yield
    finally:
        shutil.rmtree(directory, ignore_errors=True)
        signal.signal(signal.SIGTERM, handler)


def _exit(number: int, _frame: object) -> None:
    raise SystemExit(128 + number)


def replace_all(sources: Mapping[Path, Path], aside: Path) -> None:
    """Move each source onto its target, the key; all or none. An absent source removes it.

    The old ones leave in reverse order before the new ones come, so the last target never stands
    beside the wrong others. They wait in a new folder in `aside`, on the same filesystem.
    """
    # Not among the sources: if putting them back fails too, they must not be deleted with those.
    earlier = Path(tempfile.mkdtemp(prefix="replaced-", dir=aside))
    moves = [(old, earlier / f"{i}-{old.name}") for i, old in enumerate(reversed(list(sources)))]
    moves += [(source, target) for target, source in sources.items()]
    moves = [move for move in moves if os.path.lexists(move[0])]
    try:
        for source, destination in moves:
            source.rename(destination)
    except BaseException:
        for source, destination in reversed(moves):
            if not os.path.lexists(source):
                destination.rename(source)
        earlier.rmdir()
        raise
    shutil.rmtree(earlier, ignore_errors=True)

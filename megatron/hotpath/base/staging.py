"""Write a set of files so that either all of them appear, complete, or nothing changes."""

import contextlib
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from megatron.hotpath.base.errors import UsageError
from megatron.hotpath.base.signals import exit_on_sigterm, signals_deferred


@contextlib.contextmanager
def staged(targets: Sequence[Path]) -> Iterator[Path]:
    """Yield a folder to write the targets in, by name, and move them into place after the block.

    The targets must share one parent. List an index after its data: then even a kill -9 never
    leaves an index beside the wrong data.
    """
    parent = targets[0].parent
    for target in targets:
        if target.is_dir():
            raise UsageError(f"{target} is a directory")
    with staging_folder(parent) as stage:
        yield stage
        for target in targets:
            with open(stage / target.name, "rb") as file:
                os.fsync(file.fileno())
        replace_all(stage, parent, [target.name for target in targets])


@contextlib.contextmanager
def staging_folder(parent: Path) -> Iterator[Path]:
    """Yield a new temporary folder inside `parent`, so that a move from it is a rename.

    Missing parents are created, and are removed afterwards if they are still empty.
    """
    stage = parent / f"unfinished-{secrets.token_hex(8)}"
    with removed_afterwards(stage, [folder for folder in stage.parents if not folder.exists()]):
        try:
            stage.mkdir(mode=0o700, parents=True)
        except OSError as error:
            raise UsageError(f"cannot write in {parent}: {error.strerror}") from None
        yield stage


@contextlib.contextmanager
def removed_afterwards(folder: Path, if_empty: Sequence[Path] = ()) -> Iterator[None]:
    """Remove `folder` after the block, even if Ctrl-C or SIGTERM ends it.

    Create the folder inside the block. The folders in `if_empty` are removed next, if empty.
    """

    def remove() -> None:
        with signals_deferred():
            shutil.rmtree(folder, ignore_errors=True)
            for other in if_empty:
                with contextlib.suppress(OSError):
                    other.rmdir()

    with exit_on_sigterm():
        try:
            yield
            remove()
        except BaseException:  # not `finally`: a signal may come just as `remove` is called
            remove()
            raise


def replace_all(stage: Path, root: Path, names: Sequence[str]) -> None:
    """Move each named file or folder from `stage` to `root`: all of them, or none.

    A name that `stage` lacks is removed from `root`. The old files are moved out in reverse order
    before the new ones are moved in, so the last name exists only beside the files that match it.
    """
    with signals_deferred():
        # Not in `stage`: if the old files cannot be put back, they must not be deleted with it.
        backup = Path(tempfile.mkdtemp(prefix="replaced-", dir=root))
        old = [root / name for name in reversed(names)]
        moves = [(path, backup / f"{index}-{path.name}") for index, path in enumerate(old)]
        moves += [(stage / name, root / name) for name in names]
        moves = [move for move in moves if os.path.lexists(move[0])]
        try:
            for source, destination in moves:
                source.rename(destination)
        except BaseException:
            for source, destination in reversed(moves):
                if not os.path.lexists(source):
                    destination.rename(source)
            backup.rmdir()
            raise
        shutil.rmtree(backup, ignore_errors=True)

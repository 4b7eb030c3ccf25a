"""Replace and remove files and folders in a tree, all of them or none."""

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from megatron.hotpath.base.errors import UsageError
from megatron.hotpath.base.staging import removed_afterwards, replace_all


@contextlib.contextmanager
def stage_in(root: Path) -> Iterator[Path]:
    """A scratch folder on the tree's own filesystem, so that a move is a rename."""
    made = [folder for folder in (root, *root.parents) if not folder.exists()]
    with contextlib.ExitStack() as cleanup:
        try:
            for folder in reversed(made):
                folder.mkdir(exist_ok=True)
                cleanup.callback(_remove_if_empty, folder)
            stage = Path(tempfile.mkdtemp(prefix=".hotpath-new-", dir=root))
        except OSError as error:
            raise UsageError(f"cannot write in {root}: {error.strerror}") from None
        cleanup.enter_context(removed_afterwards(stage))
        yield stage


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


def commit(stage: Path, root: Path, names: Sequence[str]) -> None:
    """Make each name in `root` what it is in `stage`: absent, if it is absent there."""
    replace_all({root / name: stage / name for name in names}, root)

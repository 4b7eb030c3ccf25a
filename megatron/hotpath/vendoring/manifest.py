"""Record the hash of each file written into a tree, to tell our files from the user's edits."""

import hashlib
import json
import re
import sysconfig
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from megatron.hotpath.base.errors import UsageError

NAME = "hotpath-manifest.json"
FORMAT = 1

type Hashes = dict[str, str]  # path from the tree's root -> SHA-256


# Files that tools and file managers create. An editor's backup is not listed: it can hold work.
_IGNORED = re.compile(
    r"__pycache__|.*\.pyc|\.(mypy|ruff|pytest)_cache"
    r"|\.DS_Store|\._.*|Thumbs\.db|[Dd]esktop\.ini|\.directory|\.nfs[0-9a-f]+"
)


class Manifest(NamedTuple):
    versions: dict[str, str]
    files: Hashes


def files_under(folder: Path) -> Iterator[Path]:
    """Yield every file under `folder`, except caches and the like."""
    for parent, folders, names in folder.walk():
        folders[:] = [name for name in folders if not _IGNORED.fullmatch(name)]
        yield from (parent / name for name in names if not _IGNORED.fullmatch(name))


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def hashes(root: Path, folder: str) -> Hashes:
    return {
        path.relative_to(root).as_posix(): digest(path.read_bytes()) if path.is_file() else ""
        for path in files_under(root / folder)
    }


def render(versions: Mapping[str, str], files: Hashes) -> bytes:
    """Return a manifest's bytes. They hold no date or absolute path, so a tree is reproducible."""
    body = {
        "format": FORMAT,
        "built_for": sysconfig.get_config_var("SOABI"),
        "versions": versions,
        "files": dict(sorted(files.items())),
    }
    return json.dumps(body, indent=1).encode() + b"\n"


def read(root: Path) -> Manifest | None:
    """Return the manifest of the tree at `root`, or None if it has none."""
    path = root / NAME
    if not path.exists():
        return None
    try:
        body = json.loads(path.read_bytes())
        if body["format"] > FORMAT:
            raise UsageError(f"{path} has format {body['format']}; upgrade megatron-hotpath")
        return Manifest(dict(body["versions"]), dict(body["files"]))
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{path} is damaged ({error!r}); restore it") from None


def _only_line_ends_differ(path: Path, written: str | None) -> bool:
    """Return whether the file has the hash `written` once its line ends are converted.

    A clone with git's core.autocrlf converts them, in either direction.
    """
    if not path.is_file():
        return False
    unix = path.read_bytes().replace(b"\r\n", b"\n")
    return written in (digest(unix), digest(unix.replace(b"\n", b"\r\n")))


def refuse_to_lose_edits(root: Path, folder: str, written: Hashes) -> None:
    """Raise if the user has edited or added a file under `folder`. A deleted file is no loss."""
    edited = sorted(
        name
        for name, now in hashes(root, folder).items()
        if written.get(name) != now and not _only_line_ends_differ(root / name, written.get(name))
    )
    if edited:
        more = f" and {len(edited) - 1} more" if edited[1:] else ""
        raise UsageError(
            f"this would lose your changes to {root / edited[0]}{more}; "
            f"move {'them' if more else 'it'} out of the tree first"
        )

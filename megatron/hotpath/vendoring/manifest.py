"""What was written into a tree, with hashes: it tells our files from the user's work."""

import hashlib
import json
import re
import sysconfig
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from megatron.hotpath.base.errors import UsageError

NAME = "hotpath-manifest.json"
FORMAT = 1

type Hashes = dict[str, str]  # path from the tree's root -> SHA-256


# What tools and file managers leave behind, and nobody's work. An editor's backup is not here.
_LITTER = re.compile(
    r"__pycache__|.*\.pyc|\.(mypy|ruff|pytest)_cache"
    r"|\.DS_Store|\._.*|Thumbs\.db|[Dd]esktop\.ini|\.directory|\.nfs[0-9a-f]+"
)


def files_under(folder: Path) -> Iterator[Path]:
    for parent, folders, names in folder.walk():
        folders[:] = [name for name in folders if not _LITTER.fullmatch(name)]
        yield from (parent / name for name in names if not _LITTER.fullmatch(name))


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def hashes(root: Path, folder: str) -> Hashes:
    return {
        path.relative_to(root).as_posix(): digest(path.read_bytes()) if path.is_file() else ""
        for path in files_under(root / folder)
    }


def render(versions: Mapping[str, str], files: Hashes) -> bytes:
    """No date and no path of this machine, so the same inputs give the same tree."""
    body = {
        "format": FORMAT,
        "built_for": sysconfig.get_config_var("SOABI"),
        "versions": versions,
        "files": dict(sorted(files.items())),
    }
    return json.dumps(body, indent=1).encode() + b"\n"


def read(root: Path) -> dict[str, Any] | None:
    path = root / NAME
    if not path.exists():
        return None
    try:
        body = json.loads(path.read_bytes())
        if body["format"] > FORMAT:
            raise UsageError(f"{path} has format {body['format']}; upgrade megatron-hotpath")
        return {"versions": dict(body["versions"]), "files": dict(body["files"])}
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{path} is damaged ({error!r}); restore it") from None


def _only_line_ends_differ(path: Path, written: str | None) -> bool:
    """As after a clone with core.autocrlf, which may convert either way."""
    if not path.is_file():
        return False
    unix = path.read_bytes().replace(b"\r\n", b"\n")
    return written in (digest(unix), digest(unix.replace(b"\n", b"\r\n")))


def refuse_to_lose_edits(root: Path, folder: str, written: Hashes) -> None:
    """A file that is merely gone is no loss."""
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

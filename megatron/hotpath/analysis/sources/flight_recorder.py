"""Reads the dumps of torch's flight recorder: one file per rank, as a pickle or as JSON."""

import functools
import io
import pickle
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import msgspec

from megatron.hotpath.base.errors import UsageError
from megatron.hotpath.base.text import name_numbers
from megatron.hotpath.formats import collectives
from megatron.hotpath.formats.collectives import Dump, RankCollectives

_RANK = re.compile(r"(.*?)(\d+)(\.(?:pkl|pickle|json))?")
_PICKLE = b"\x80"


class _PlainData(pickle.Unpickler):
    """Refuses classes and functions: only they let a pickle run code, and a dump needs neither."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError("it names a class")


@dataclass
class Dumps:
    calls: dict[int, RankCollectives]
    missing: set[int]  # ranks with no dump, or a damaged one
    warnings: list[str]


def load(path: Path) -> Dumps | None:
    """Read the dumps in a folder, or a single dump. Return None if there is no dump."""
    families: dict[tuple[str, str], dict[int, Path]] = {}
    for file in [path] if path.is_file() else sorted(path.iterdir()):
        if (match := _RANK.fullmatch(file.name)) and file.is_file():
            families.setdefault((match[1], match[3]), {})[int(match[2])] = file
    found = {
        key: files
        for key, files in families.items()
        if any(map(_looks_like_a_dump, files.values()))
    }
    if len(found) > 1:
        names = " and ".join(f"{prefix}N" for prefix, _ in list(found)[:2])
        raise UsageError(f"{path} holds dumps of several jobs, {names}; give each a folder")
    return _read_all(*found.values()) if found else None


def _looks_like_a_dump(file: Path) -> bool:
    """Return whether a file begins like a dump.

    Only its start is read, since it may be a large trace or checkpoint with a number in its name.
    """
    with open(file, "rb") as stream:
        start = stream.read(4096)
    keys = (b"pg_config", b"entries", b"pg_status", b"nccl_version")
    return start[:1] in (_PICKLE, b"{") and any(key in start for key in keys)


@functools.cache
def _members(text: str) -> tuple[int, ...]:
    return tuple(int(rank) for rank in re.findall(r"\b\d{1,7}\b", text))


def _read_all(files: dict[int, Path]) -> Dumps:
    calls, unreadable = {}, set()
    member_lists: set[str] = set()  # each group's ranks, as the text in the dump
    for rank, file in files.items():
        try:
            data = file.read_bytes()
            plain: Any = (
                _PlainData(io.BytesIO(data)).load()
                if data[:1] == _PICKLE
                else msgspec.json.decode(data)
            )
            dump = msgspec.convert(plain, Dump, strict=False)
        except Exception:  # a damaged pickle can raise nearly anything
            unreadable.add(rank)
            continue
        groups = {name: config for name, config in dump.pg_config.items() if name}
        members = {name: _members(config.ranks) for name, config in groups.items()}
        calls[rank] = collectives.summarise(dump, members, {n: c.desc for n, c in groups.items()})
        member_lists.update(config.ranks for config in dump.pg_config.values())
    if not calls:
        first = next(iter(files.values()))
        raise UsageError(f"no dump can be read: {first} is cut short, or is not a dump")

    # gloo's dumps do not list their groups, but every rank is in the default one.
    for name, group in [item for own in calls.values() for item in own.groups.items()]:
        if group.description == "default_pg":
            for own in calls.values():
                own.groups.setdefault(name, collectives.Group(group.description))
            break
    missing = {rank for text in member_lists for rank in _members(text)} - files.keys()
    problems = {"The dump of {} is cut or damaged.": unreadable, "There is no dump of {}.": missing}
    warnings = [text.format(name_numbers("rank", who)) for text, who in problems.items() if who]
    return Dumps(calls, missing | unreadable, warnings)

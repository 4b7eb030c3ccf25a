"""Tells which of Python's compiled functions touch a file, and which file they touch."""

import io
import mmap
import os
from typing import Any, NamedTuple

import numpy

_OS = """
    stat lstat fstat statvfs access readlink listdir scandir getxattr open close
    read pread readv preadv write pwrite writev pwritev sendfile lseek fsync fdatasync
    posix_fadvise truncate ftruncate mkdir rmdir remove unlink rename replace link symlink
    chmod chown utime
""".split()
_METHODS = {
    *("read", "read1", "readall", "readinto", "readline", "readlines"),
    *("write", "writelines", "flush", "truncate", "close"),
}
_FILES = (io.FileIO, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.TextIOWrapper)

# Keyed by identity: what a program calls may be unhashable, and this finds aliases too.
_FUNCTIONS = {
    **{id(getattr(os, name)): name for name in _OS if hasattr(os, name)},
    id(open): "open",
    id(io.open_code): "open",
    id(io.FileIO): "open",
    id(mmap.mmap): "mmap",
    id(numpy.fromfile): "numpy.fromfile",
}
_METHOD, _BOUND_METHOD = type(io.FileIO.read), type(len)


class FileCall(NamedTuple):
    name: str
    target: Any  # a path, a descriptor or a file object


def call_on(function: Any, first_argument: Any) -> FileCall | None:
    """Return the call if it may touch a file, or else None. This runs for every call."""
    if name := _FUNCTIONS.get(id(function)):
        return FileCall(name, first_argument)
    kind = type(function)
    if (kind is _METHOD or kind is _BOUND_METHOD) and function.__name__ in _METHODS:
        target = first_argument if kind is _METHOD else function.__self__
        if issubclass(type(target), _FILES):
            return FileCall(function.__name__, target)
    return None


def path_of(target: Any) -> str | None:
    """Return the path of a call's target, or None if the target is not storage.

    Pipes, sockets, devices, shared memory and the job's standard streams are not storage.
    """
    try:
        if isinstance(target, _FILES):
            target = target.fileno()
        if not isinstance(target, int):
            named = isinstance(target, str | bytes | os.PathLike)
            path = os.fsdecode(target) if named else ""
        elif target <= 2 or not (path := os.readlink(f"/proc/self/fd/{target}")).startswith("/"):
            return None
    except (OSError, ValueError, TypeError):  # the file is closed, or lives in memory
        return None
    return None if path.startswith(("/dev/", "/memfd:")) else path

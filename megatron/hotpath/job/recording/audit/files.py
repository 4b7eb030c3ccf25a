"""Which of Python's compiled functions touch a file, and which file."""

import io
import mmap
import os
from typing import Any

import numpy

_OS = """
    stat lstat fstat statvfs access readlink listdir scandir getxattr open close
    read pread readv preadv write pwrite writev pwritev sendfile lseek fsync fdatasync
    posix_fadvise truncate ftruncate mkdir rmdir remove unlink rename replace link symlink
    chmod chown utime
""".split()  # noqa: SIM905
_METHODS = {
    *("read", "read1", "readall", "readinto", "readline", "readlines"),
    *("write", "writelines", "flush", "truncate", "close"),
}
_FILES = (io.FileIO, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.TextIOWrapper)

# By identity: whatever a program calls may be unhashable, and aliases are found this way too.
_FUNCTIONS = {
    **{id(getattr(os, name)): name for name in _OS if hasattr(os, name)},
    id(open): "open",
    id(io.open_code): "open",
    id(io.FileIO): "open",
    id(mmap.mmap): "mmap",
    id(numpy.fromfile): "numpy.fromfile",
}
_METHOD, _BOUND_METHOD = type(io.FileIO.read), type(len)


def call_on(function: Any, first_argument: Any) -> tuple[str, Any] | None:
    """The name of a possible file call, and what it is made on. Runs for every call."""
    if name := _FUNCTIONS.get(id(function)):
        return name, first_argument
    kind = type(function)
    if (kind is _METHOD or kind is _BOUND_METHOD) and function.__name__ in _METHODS:
        target = first_argument if kind is _METHOD else function.__self__
        if issubclass(type(target), _FILES):
            return function.__name__, target
    return None


def path_of(target: Any) -> str | None:
    """None for what is not storage: pipes, sockets, devices, shared memory and the job's output."""
    try:
        if isinstance(target, _FILES):
            target = target.fileno()
        if not isinstance(target, int):
            named = isinstance(target, str | bytes | os.PathLike)
            path = os.fsdecode(target) if named else ""
        elif target <= 2 or not (path := os.readlink(f"/proc/self/fd/{target}")).startswith("/"):
            return None
    except (OSError, ValueError, TypeError):  # closed, or in memory
        return None
    return None if path.startswith(("/dev/", "/memfd:")) else path

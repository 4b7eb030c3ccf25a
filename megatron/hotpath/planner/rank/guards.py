"""Keeps a dry run from the network, and from writing to the paths in the job's flags.

Megatron's own outputs are turned off elsewhere. These guards are for a script's, and see only
what goes through Python.
"""

import errno
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from megatron.hotpath.simgpu import cache

_LOOPBACK = (None, "", "localhost", "127.0.0.1", "::1")
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# For each audit event that changes a path, the positions of those paths among its arguments.
_CHANGES = {
    "open": (0,),
    "os.mkdir": (0,),
    "os.remove": (0,),
    "os.rmdir": (0,),
    "os.rename": (0, 1),
    "os.link": (1,),
    "os.symlink": (1,),
    "shutil.rmtree": (0,),
}


def install(flags: Sequence[str], scratch: Path) -> None:
    values = (word.partition("=")[2] if word.startswith("--") else word for word in flags)
    named = {Path(os.path.abspath(value)) for value in values if value}
    own = (scratch, cache.folder(), Path("/dev"))
    sys.dont_write_bytecode = True
    os.environ["TMPDIR"] = tempfile.tempdir = str(scratch)

    def check_path(event: str, given: Any) -> None:
        if isinstance(given, int):
            return
        path = Path(os.path.abspath(os.fsdecode(given)))
        if named.isdisjoint((path, *path.parents)) or any(map(path.is_relative_to, own)):
            return
        if not (event == "os.mkdir" and path.exists()):
            raise PermissionError(
                errno.EACCES, "plan writes to no path in the flags; leave this flag out", str(path)
            )

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _CHANGES and (event != "open" or arguments[2] & _WRITING):
            for position in _CHANGES[event]:
                check_path(event, arguments[position])
        elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
            _check_host(arguments[0])
        elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
            _check_host(arguments[1][0])

    sys.addaudithook(audit)


def _check_host(host: Any) -> None:
    if host not in _LOOPBACK and host != os.uname().nodename:
        raise ConnectionRefusedError(errno.ECONNREFUSED, f"plan opens no connection to {host}")

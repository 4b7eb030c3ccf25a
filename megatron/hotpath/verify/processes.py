"""Runs a command so that none of its processes outlives it, even one that left its session."""

import contextlib
import ctypes
import signal
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import psutil

from megatron.hotpath.base.errors import UsageError
from megatron.hotpath.base.signals import signals_deferred

_PR_SET_CHILD_SUBREAPER = 36
_GRACE_SECONDS = 10
_COLLECTIVE_THREADS = (b"pt_nccl", b"pt_gloo")  # how torch's names for them begin


def _adopt_orphans(adopt: bool) -> None:
    """Have Linux make this process the parent of any descendant whose own parent has died."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (adopt, 0, 0, 0)))


def _descendants(others: set[psutil.Process]) -> list[psutil.Process]:
    found = []
    for child in set(psutil.Process().children()) - others:
        with contextlib.suppress(psutil.Error):
            found += [child, *child.children(recursive=True)]
    return found


def _is_python(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return Path(process.exe()).name.startswith("python")
    return False


def _end(others: set[psutil.Process]) -> None:
    """End every descendant but `others` and theirs.

    Python gets SIGKILL, because Megatron may answer SIGTERM with a checkpoint. The rest get SIGTERM
    first, because srun, mpirun and docker need it to end their ranks elsewhere.
    """
    for gently in (True, False, False):  # a process may fork while we look
        processes = _descendants(others)
        for process in sorted(processes, key=_is_python):  # a shell must not run its next line
            with contextlib.suppress(psutil.Error):
                spared = gently and not _is_python(process)
                process.send_signal(signal.SIGTERM if spared else signal.SIGKILL)
        psutil.wait_procs(processes, _GRACE_SECONDS)


def has_a_process_group(command: subprocess.Popen[bytes]) -> bool:
    """Return whether a process of the command, on this machine, has started torch.distributed."""
    with contextlib.suppress(psutil.Error, OSError):  # a process has just ended: ask again later
        top = psutil.Process(command.pid)
        for process in (top, *top.children(recursive=True)):
            names = Path(f"/proc/{process.pid}/task").glob("*/comm")
            if any(name.read_bytes().startswith(_COLLECTIVE_THREADS) for name in names):
                return True
    return False


@contextlib.contextmanager
def running(
    command: Sequence[str], environ: Mapping[str, str], log: Path
) -> Iterator[subprocess.Popen[bytes]]:
    """Start the command with its output in `log`, and end what is left of it after the block."""
    others = set(psutil.Process().children())
    _adopt_orphans(True)
    try:
        with open(log, "wb") as file:
            try:
                # In a session of its own, Ctrl-C reaches only us.
                process = subprocess.Popen(
                    command,
                    env=environ,
                    stdin=subprocess.DEVNULL,
                    stdout=file,
                    stderr=file,
                    start_new_session=True,
                )
            except OSError as error:
                raise UsageError(f"cannot run {command[0]!r}: {error.strerror}") from None
        yield process
    finally:
        with signals_deferred():
            _end(others)
            _adopt_orphans(False)

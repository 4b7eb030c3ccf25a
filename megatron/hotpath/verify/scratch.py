"""The scratch folder, of which nothing is left but the log of a launch that failed."""

import contextlib
import os
import secrets
import signal
from collections.abc import Iterator, Sequence
from pathlib import Path

from megatron.hotpath.base.errors import HotpathError, UsageError
from megatron.hotpath.base.redaction import without_own_secrets
from megatron.hotpath.base.staging import removed_afterwards
from megatron.hotpath.verify.launch import LaunchFailed

_TAIL_LINES = 15
_LINE_LENGTH = 300
_SEARCHED_BYTES = 1 << 20


@contextlib.contextmanager
def _hangup_as_sigterm() -> Iterator[None]:
    """Clean up when the terminal closes too, unless nohup has asked us to go on."""
    previous = signal.getsignal(signal.SIGHUP)
    if previous is signal.SIG_DFL:
        signal.signal(signal.SIGHUP, lambda *_: signal.raise_signal(signal.SIGTERM))
    try:
        yield
    finally:
        signal.signal(signal.SIGHUP, previous)


def _working_directory() -> Path:
    """Return the current folder by the shell's name for it, which is the one a container mounts."""
    named = Path(os.environ.get("PWD", ""))
    with contextlib.suppress(OSError):
        if named.is_absolute() and named.samefile("."):
            return named
    return Path.cwd()


def _excerpt(log: Path, command: Sequence[str]) -> list[str]:
    """Return the end of the first traceback, since a launcher's own follows it, or of the log."""
    with open(log, "rb") as file:
        file.seek(max(0, log.stat().st_size - _SEARCHED_BYTES))
        text = without_own_secrets(file.read().decode(errors="replace"), command)
    lines = [line for line in text.splitlines() if line.strip()]
    end = len(lines)
    if starts := [n for n, line in enumerate(lines) if "Traceback (most recent call" in line]:
        prefix = lines[starts[0]].partition("Traceback")[0]  # such as "[rank1]: "
        after = (n for n in range(starts[0] + 1, end) if lines[n].startswith(prefix))
        end = next((n + 1 for n in after if lines[n][len(prefix) :][:1] != " "), end)
        if "ChildFailedError" in lines[end - 1]:  # torchrun's: the rank stopped with one line
            end = starts[0] or end
    return [line[:_LINE_LENGTH] for line in lines[:end][-_TAIL_LINES:]]


@contextlib.contextmanager
def folder_in(parent: Path, command: Sequence[str]) -> Iterator[Path]:
    """Yield a new folder. If a launch of `command` fails, keep its log and quote from it."""
    folder = _working_directory() / parent / f"hotpath-verify-{secrets.token_hex(4)}"
    if os.pathsep in str(folder):
        raise UsageError(f"{folder.parent} cannot go on PYTHONPATH: give another --scratch")
    with removed_afterwards(folder), _hangup_as_sigterm():
        try:
            folder.mkdir(mode=0o700)
        except OSError as error:
            why = f"cannot write in {parent}: {error.strerror}. Give another --scratch"
            raise UsageError(why) from None
        try:
            yield folder
        except LaunchFailed as failure:
            if not (failure.log and (lines := _excerpt(failure.log, command))):
                raise
            failure.log.chmod(0o600)  # the job may have printed a secret
            kept = failure.log.rename(folder.with_suffix(".log"))
            quoted = "".join(f"\n    {line}" for line in lines)
            raise HotpathError(f"{failure}.{quoted}\nThe whole log is in {kept}") from None

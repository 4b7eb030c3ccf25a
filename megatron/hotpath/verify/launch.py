"""Launches the user's command once, watches over it, and returns what its ranks reported."""

import os
import re
import shutil
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec

from megatron.hotpath.base.errors import HotpathError
from megatron.hotpath.base.settings import VERIFY_VARIABLE
from megatron.hotpath.base.text import counted, name_numbers
from megatron.hotpath.formats import verification
from megatron.hotpath.formats.verification import Report, Request
from megatron.hotpath.verify import processes

_POLL_SECONDS = 0.1
_GUARD = Path(__file__).with_name("guard.py")
# Lines that Megatron-LM or Bridge prints with its settings, or at the latest in its first steps.
_MEGATRON_AT_WORK = re.compile(
    rb"using world size: \d|-{20} arguments -{20}|Task Configuration|iteration +\d+/ *\d+ \|"
)
_GREETING = verification.GREETING.encode()
_OVERLAP_BYTES = 100  # of the log are searched twice, since a read may end inside a line

_HOW_TO_REACH = (
    "The job needs hotpath installed, as by `-m megatron.hotpath.run SCRIPT`, and the variable "
    f"{VERIFY_VARIABLE}, which ssh, `docker run` and `srun --export` pass on only if told to"
)


class LaunchFailed(HotpathError):
    """The launch gave no complete set of reports."""

    def __init__(self, why: str, log: Path | None = None, crashed: bool = False) -> None:
        super().__init__(why)
        self.log = log  # if it may say more
        self.crashed = crashed  # the job failed by itself, after Megatron had accepted its settings


class Launcher:
    def __init__(
        self, command: Sequence[str], scratch: Path, timeout: float, say: Callable[[str], None]
    ) -> None:
        """`timeout` is how many seconds a job may take to start, and then for each step."""
        self._command, self._scratch, self._timeout, self._say = command, scratch, timeout, say
        self.launches = 0

    def __call__(self, label: str, request: Request) -> list[Report]:
        """Run the command, and return each rank's report in order."""
        self.launches += 1
        self._say(f"run {self.launches}: {label}")
        folder = self._scratch / f"run-{self.launches}"
        log = folder.with_suffix(".log")
        try:
            environ = _prepare(folder, request)
            with processes.running(self._command, environ, log) as process:
                code = self._wait(process, folder, log)
            return _reports(folder, log, code)
        finally:
            shutil.rmtree(folder, ignore_errors=True)  # it may hold a checkpoint

    def _wait(self, process: subprocess.Popen[bytes], folder: Path, log: Path) -> int:
        """Return the command's exit code, or raise as soon as the job should not go on."""
        progress, since = "", time.monotonic()
        reached, text = False, b""
        with open(log, "rb") as output:
            while True:
                code = process.poll()
                if problem := _text(folder / verification.PROBLEM):
                    raise LaunchFailed(problem)
                if not reached:
                    text = text[-_OVERLAP_BYTES:] + output.read()
                    reached = _GREETING in text or (folder / verification.STARTED).exists()
                    if not reached and _runs_unverified(process, folder, text):
                        why = "Megatron started beyond verify's reach, and was stopped at once."
                        raise LaunchFailed(f"{why} {_HOW_TO_REACH}")
                if code is not None:
                    return code
                now = _text(folder / verification.PROGRESS) or ("started" if reached else "")
                if now != progress:
                    progress, since = now, time.monotonic()
                if time.monotonic() - since > self._timeout:
                    raise LaunchFailed(self._why_it_timed_out(progress), log)
                time.sleep(_POLL_SECONDS)

    def _why_it_timed_out(self, progress: str) -> str:
        limit = f"{self._timeout:g} seconds (--timeout)"
        if not progress:
            return f"no rank was heard from in {limit}. {_HOW_TO_REACH}"
        where = f"after about {counted(int(progress), 'step')}" if progress.isdecimal() else ""
        return f"the job made no progress for {limit}, {where or 'in start-up'}"


def _runs_unverified(process: subprocess.Popen[bytes], folder: Path, output: bytes) -> bool:
    """Return whether a job is under way, although no rank has greeted us.

    The guard cannot stop a job whose script has replaced PYTHONPATH or the whole environment.
    """
    if _MEGATRON_AT_WORK.search(output):
        return True
    return processes.has_a_process_group(process) and not (folder / verification.INSTALLED).exists()


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:  # it is not there yet, or was just replaced on another node
        return ""


def _prepare(folder: Path, request: Request) -> dict[str, str]:
    """Make the launch's folder, and return the command's environment."""
    site = folder / "site"
    site.mkdir(parents=True)
    shutil.copyfile(_GUARD, site / "sitecustomize.py")
    (folder / verification.OUTPUTS).mkdir()
    (folder / verification.REQUEST).write_bytes(msgspec.json.encode(request))
    return {
        **({"PYTHONHASHSEED": "0"} if request.deterministic else {}),
        **os.environ,
        **verification.offline_variables(folder, os.environ),
        VERIFY_VARIABLE: str(folder),
        "PYTHONPATH": os.pathsep.join(filter(None, (str(site), os.environ.get("PYTHONPATH")))),
    }


def _reports(folder: Path, log: Path, code: int) -> list[Report]:
    try:
        files = folder.glob(verification.REPORTS)
        reports = [msgspec.json.decode(file.read_bytes(), type=Report) for file in files]
    except msgspec.DecodeError as error:
        raise LaunchFailed(f"a rank's report cannot be read: {error}", log) from None
    world_size = max((report.world_size for report in reports), default=0)
    missing = set(range(world_size)) - {report.rank for report in reports}
    started = (folder / verification.STARTED).exists()
    ending = f"exited with code {code}" if code >= 0 else f"was killed by signal {-code}"
    if code and reports and not missing:
        raise LaunchFailed(
            f"the job trained, and then the command {ending}. If a script goes on to read the "
            "job's checkpoint or logs, which verify keeps elsewhere, give only its training line",
            log,
        )
    if code:
        raise LaunchFailed(f"the command {ending}", log, crashed=started)
    if not reports and started:
        raise LaunchFailed(
            "the job ended without finishing a step in Megatron-LM's or Bridge's `train`, "
            "or failed in a script that hides its exit code",
            log,
        )
    if not reports:
        raise LaunchFailed(
            "the command ended, and no rank was heard from. If it only queues a job, as sbatch "
            f"does, cancel that job and run verify inside it. {_HOW_TO_REACH}",
            log,
        )
    if missing:
        raise LaunchFailed(
            f"{name_numbers('rank', missing)} of {world_size} did not report. One command must "
            "start all ranks and wait for them, and every node must share the --scratch folder",
            log,
        )
    return sorted(reports, key=lambda report: report.rank)

"""Runs one rank of a job on the simulated GPU, in a process of its own."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import psutil

from megatron.hotpath.base import console
from megatron.hotpath.base.errors import HotpathError, UsageError
from megatron.hotpath.base.signals import signals_deferred
from megatron.hotpath.planner import messages
from megatron.hotpath.planner.messages import Outcome, Request, Shape
from megatron.hotpath.simgpu.device import Device

_POLL_SECONDS = 0.1
_SHARE_OF_HOST_MEMORY = 0.8  # of what is free, for all dry runs together
_NOT_SIMULATED = re.compile(r"^simulated GPU: (.*) is not simulated$", re.MULTILINE)
# These describe the login node or a launcher, and not the job.
_LOCAL = ("CUDA_VISIBLE_DEVICES", "SIMGPU_", "SLURM_", "TORCHELASTIC_", "LOCAL_WORLD_SIZE")
_SETTINGS = {
    "MASTER_ADDR": "127.0.0.1",
    "HF_HUB_OFFLINE": "1",
    "WANDB_MODE": "disabled",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}


class Runner:
    """Runs up to `jobs` dry runs at once, for any number of threads."""

    def __init__(self, folder: Path, environ: Mapping[str, str], jobs: int, timeout: float) -> None:
        self.jobs, self._folder, self._timeout = jobs, folder, timeout
        self._environ = {k: v for k, v in environ.items() if not k.startswith(_LOCAL)} | _SETTINGS
        self._slots = threading.Semaphore(jobs)
        self._most_bytes = psutil.virtual_memory().available * _SHARE_OF_HOST_MEMORY / jobs
        self.cancelled = threading.Event()
        Device(engine=True).variables(folder)  # build it before any thread needs it

    def run(
        self, request: Request, device: Device, on_shape: Callable[[Shape], None] = lambda _: None
    ) -> Outcome:
        """Return what the rank measured. `on_shape` is called once Megatron has read the flags."""
        with self._slots, tempfile.TemporaryDirectory(dir=self._folder) as name:
            folder = Path(name)
            messages.write(folder / messages.REQUEST, request)
            with self._started(folder, device) as process:
                stopped = self._wait(process, folder, on_shape)
            outcome = messages.read(folder / messages.OUTCOME, Outcome) or Outcome()
            log = (folder / "log").read_text(errors="replace")
            missing = sorted(set(_NOT_SIMULATED.findall(log)))
            if outcome.finished or outcome.out_of_memory:
                outcome.warnings += [f"{name} is not simulated, and failed" for name in missing]
                return outcome
            if outcome.refusal:
                raise UsageError(outcome.refusal)
            if process.returncode == UsageError.exit_code and log.strip():  # argparse's, or ours
                last = log.strip().splitlines()[-1].removeprefix(console.PREFIX)
                raise UsageError(f"the job refuses these flags: {last.split('error:')[-1].strip()}")
            reason = stopped or outcome.error or f"it ended early, with code {process.returncode}"
            reason += f". Not simulated: {', '.join(missing)}" if missing else ""
            raise HotpathError(
                f"the dry run of rank {device.rank} failed: {reason}. Its log is {_keep(folder)}"
            )

    @contextlib.contextmanager
    def _started(self, folder: Path, device: Device) -> Iterator[subprocess.Popen[bytes]]:
        with open(folder / "log", "wb") as log:
            process = subprocess.Popen(
                [sys.executable, "-m", f"{__package__}.rank", folder],
                env=self._environ | device.variables(folder),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        try:
            yield process
        finally:
            with signals_deferred():
                process.kill()
                process.wait()

    def _wait(
        self, process: subprocess.Popen[bytes], folder: Path, on_shape: Callable[[Shape], None]
    ) -> str:
        """Wait for the process. Return why it has to be stopped, or "" if it ended by itself."""
        deadline, shape, ended = time.monotonic() + self._timeout, None, False
        while not ended:
            if self.cancelled.wait(_POLL_SECONDS):
                raise InterruptedError
            ended = process.poll() is not None
            if shape is None and (shape := messages.read(folder / messages.SHAPE, Shape)):
                on_shape(shape)
            if not ended and time.monotonic() > deadline:
                return f"it took more than {self._timeout:g} s (--timeout)"
            if not ended and psutil.Process(process.pid).memory_info().rss > self._most_bytes:
                return (
                    f"it took more than {self._most_bytes / 2**30:.1f} GiB of this machine's "
                    "memory. With long sequences, add --no-create-attention-mask-in-dataloader"
                )
        return ""


def _keep(folder: Path) -> str:
    descriptor, path = tempfile.mkstemp(prefix="hotpath-plan-", suffix=".log")
    os.close(descriptor)
    return shutil.copyfile(folder / "log", path)


@contextlib.contextmanager
def runner(environ: Mapping[str, str], jobs: int, timeout: float) -> Iterator[Runner]:
    with tempfile.TemporaryDirectory(prefix="hotpath-plan-") as folder:
        yield Runner(Path(folder), environ, jobs, timeout)

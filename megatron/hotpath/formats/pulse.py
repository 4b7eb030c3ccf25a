"""The files that each rank's watchdog keeps in `watch/`, beside the step record.

The main one is the heartbeat, `rank-00000.pulse`. The structs' field names are the stored format,
and a new field needs a default. docs/hangs.md lists the files.
"""

import itertools
import re
from pathlib import Path
from typing import Literal

import msgspec

from megatron.hotpath.formats.collectives import RankCollectives
from megatron.hotpath.formats.memory import HostMemory, OutOfMemory
from megatron.hotpath.formats.nan import Origin
from megatron.hotpath.formats.record import Index

FORMAT = 1
FOLDER = "watch"
HEARTBEAT_FILE = re.compile(r"rank-(\d+)\.pulse")
HEARTBEAT_SECONDS = 2.5
# After this many updates, a loop is taken to have shown how long it stays outside a step.
STEPS_THAT_SHOW_THE_GAPS = 100
MOST_LINES = 8  # in each of a heartbeat's counts of lines
MOST_JOBS = 16  # that share one directory
_MEGATRONS_TIMEOUT_SECONDS = 600
# Outside ordinary steps, there is no usual time to compare with. Only this much counts as a stall.
PATIENT_SECONDS = _MEGATRONS_TIMEOUT_SECONDS // 2
START_UP, SHUTDOWN = "start-up", "shutdown"  # the phases before and after the training loop

# "nan" stands for Inf too. hotpath 0.1 stored no kind, so its failures all read as "error".
# "killed" means that a loader worker was killed.
type FailureKind = Literal["error", "gpu_memory", "host_memory", "nan", "killed"]


def job_folder(directory: Path, number: int) -> Path:
    """Return the folder of one of several jobs that were given the same directory. 1 is first."""
    return directory if number == 1 else directory / f"job-{number}"


def job_folders(directory: Path) -> list[Path]:
    """Return `directory`, and the folders of the jobs that have shared it."""
    more = (job_folder(directory, number) for number in range(2, MOST_JOBS + 1))
    return [directory, *itertools.takewhile(lambda folder: (folder / FOLDER).is_dir(), more)]


def file_of(folder: Path, rank: int, kind: Literal["pulse", "stacks", "slow", "memory"]) -> Path:
    return folder / f"rank-{rank:05d}.{kind}"


class ChildProcess(msgspec.Struct, omit_defaults=True):
    """A child of a rank, such as a data loader's worker or a checkpoint writer."""

    pid: int
    name: str
    state: str
    stack: list[str] = []  # empty unless multiprocessing forked the child, and it answered


class GpuPosition(msgspec.Struct):
    """How far the GPU has got in the step, when it is behind the host."""

    phase: str
    passes: int  # how many phases the GPU has begun in this step
    waiting: bool  # the GPU is waiting for other ranks


class StallSnapshot(msgspec.Struct, omit_defaults=True):
    """A rank's threads, children and collectives, taken in a stall or for `capture stacks`."""

    threads: dict[str, list[str]] = {}
    children: list[ChildProcess] = []
    calls: RankCollectives | None = None  # None where the flight recorder is off
    stream: GpuPosition | None = None
    # The rank has begun a call since the previous snapshot, or this is the first.
    moving: bool = False


class Failure(msgspec.Struct):
    """The exception that a rank raised."""

    text: str
    step: int
    phase: str
    time: float
    stack: list[str]
    secondary: bool  # another rank's failure would explain it, as with a communication error
    # A `FailureKind`, stored as any text so that a kind from a later version can be read.
    kind: str = "error"
    gpu: OutOfMemory | None = None  # for the kind "gpu_memory"


class Heartbeat(msgspec.Struct, kw_only=True):
    """A rank's state: one line of JSON, which the rank overwrites every `HEARTBEAT_SECONDS`.

    Durations are measured by the rank's own clock, so the nodes' clocks need not agree.
    """

    format: int = FORMAT
    attempt: str
    rank: Index
    world_size: Index
    stage: Index = 0
    hostname: str
    pid: int
    started: float  # Unix time
    time: float
    beat: int = 0
    joined: bool = False  # torch.distributed is initialised
    step: int = 0  # the step under way, or the last one begun
    steps_done: int = 0  # in this attempt
    step_seconds: float | None = None  # the median of recent ordinary steps
    phase: str = START_UP
    ordinary: bool = False  # the rank is in a part of a step whose usual length is known
    idle_seconds: float = 0  # since the rank's last progress
    quiet_seconds: float = 0  # since the rank last made progress, computed or waited for a disk
    awaits_file: bool = False  # the rank waits for a file, and shows no other sign of work
    between_steps: bool = False  # outside `train_step`, as in a callback
    limit_seconds: float  # this long without progress is a stall
    limit_given: bool = False  # the user passed --hotpath-hang-seconds
    # That flag's value, or else Megatron's distributed timeout.
    timeout_seconds: float | None = None
    waiting: bool = False  # the host is in a call that waits for other ranks or for the GPU
    stack: list[str] = []
    stall: StallSnapshot | None = None
    failure: Failure | None = None
    ending: Literal["finished", "exception", "signal", "exit"] | None = None
    exit_code: int | None = None  # if Megatron's loop chose one
    skips_training: bool = False  # the job only evaluates, so it ends outside the loop
    loading: bool = False  # the rank is loading a checkpoint, or failed while it did
    host_memory: HostMemory | None = None
    nan: Origin | None = None  # set from the failed check on, unless training goes on after all
    expects_index_cache: bool = False  # no rank builds the datasets' indices, as they must exist
    loop: str = ""  # as in the record's start line. In start-up, it is the loop that is expected
    # The rest is only for a loop that is found from Core's calls.
    outside: bool = False  # the rank is in no step, and may rightly stay there for long
    period_seconds: float = 0  # the time for each update, rollouts included, at its quickest
    in_ray: bool = False  # the process is a worker of Ray's
    model: str = ""  # the model of the latest step, if the process trains several
    # How often the training thread was seen at work on each of its commonest lines.
    lines_in_steps: dict[str, int] = {}
    lines_outside: dict[str, int] = {}
    samples: int = 0  # on any line, or waiting

    @property
    def hang_seconds(self) -> float:
        """The timeout after which a stall counts as a hang."""
        usual = self.limit_seconds if self.limit_given else _MEGATRONS_TIMEOUT_SECONDS
        return self.timeout_seconds or usual


class SlowStep(msgspec.Struct, kw_only=True):
    """A line of a rank's `.slow` file: where the rank was while a step took longer than usual."""

    format: int = FORMAT
    step: int
    time: float
    extra_ms: float  # how much longer than the rank's usual step
    phase: str
    samples: int
    matching: int  # how many of the samples were in this stack's function
    stack: list[str]

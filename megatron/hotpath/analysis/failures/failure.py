"""The type of a dead job's `failure`."""

from dataclasses import dataclass
from typing import Literal

type Kind = Literal["nan", "gpu_memory", "host_memory", "killed", "error", "hang"]
type GpuCause = Literal["too_large", "growth", "fragmentation", "outside_torch"]


@dataclass(frozen=True)
class GpuFigures:
    """Why a GPU ran out, and its state then. The field names are JSON keys."""

    cause: GpuCause | None  # None if the files do not show it
    asked_bytes: int | None = None  # None if the request was not torch's allocator's
    held_bytes: int | None = None
    reserved_bytes: int | None = None
    other_bytes: int | None = None  # in use, but not by torch's allocator
    free_bytes: int | None = None
    total_bytes: int | None = None
    bytes_per_step: float | None = None  # the growth, if there was any


@dataclass(frozen=True)
class HostFigures:
    """What says that the host ran out, and the last sample. The field names are JSON keys."""

    # "error": an allocation failed. "kernel": the cgroup counted a kill. "limit": nearly all memory
    # was in use. "growth": the rank grew until it was killed, but no limit that we see was reached.
    shown_by: Literal["error", "kernel", "limit", "growth"]
    rank_bytes: int | None = None
    workers_bytes: int | None = None
    used_bytes: int | None = None
    limit_bytes: int | None = None
    bytes_per_step: float | None = None


@dataclass(frozen=True)
class StepNumbers:
    """What the loop logged for a step. None is unknown, or not finite."""

    step: int
    loss: float | None
    grad_norm: float | None
    loss_scale: float | None


@dataclass(frozen=True)
class NanFacts:
    """What is known of a NaN's origin. The field names are JSON keys: see docs/died.md."""

    shown_by: str
    ranks: list[int]
    value: str | None
    came_back: bool | None
    microbatch: int | None
    samples: list[int]
    parameters: list[str]
    history: list[StepNumbers]


@dataclass(frozen=True)
class Failure:
    """What ended a job, or hangs it. The field names are JSON keys, and None is unknown."""

    kind: Kind
    rank: int | None
    step: int | None
    phase: str | None
    where: str | None
    evidence: str
    advice: str = ""
    module: str | None = None
    memory: GpuFigures | HostFigures | None = None
    command: str | None = None  # a command to paste, which is also the last line of `advice`
    nan: NanFacts | None = None

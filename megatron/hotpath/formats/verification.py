"""The folder through which `hotpath verify` and the ranks of one launch talk to each other.

The variable HOTPATH_VERIFY names the folder. The command writes the request in it before the
launch, and the ranks write everything else.
"""

import os
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal

import msgspec

REQUEST = "request"
INSTALLED = "installed"  # exists once a process of the command has called `install()`
STARTED = "started"  # exists once a rank has turned the job's outputs away from the user's folders
PROGRESS = "progress"  # how many steps rank 0 has done, rewritten every few seconds
PROBLEM = "problem"  # text: why a rank has stopped the job
OUTPUTS = "outputs"  # holds what the job would have written to the user's folders
REPORTS = "*.report"

# Each rank prints this before Megatron prints its settings, since a shared folder may lag.
GREETING = "this job is being verified"


SKIPPED = "skipped update"  # among a step's values


class Request(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    format: Literal[1] = 1
    steps: Annotated[int, msgspec.Meta(ge=1)]
    deterministic: bool = True
    stock: bool = False  # turn off every patch that Megatron can start without
    disable: list[str] = []  # turn these off, as well as those that the user's command does


class Step(msgspec.Struct, frozen=True):
    number: int
    # By name. Each is the exact text of its elements, so that NaN equals NaN.
    values: dict[str, str]
    seconds: float | None = None  # None unless the step is steady and was not slowed by counting


class Waits(msgspec.Struct, frozen=True):
    step: int
    count: int
    prints: bool  # whether Megatron printed its log line in that step


class PatchState(msgspec.Struct, frozen=True):
    name: str
    applied: bool = False  # at the start of training, or at its end
    unused: bool = False  # none of its functions was called
    disabled: bool = False
    enabled: bool = False  # the user's --hotpath-enable names it
    forced: bool = False  # it would have stepped aside otherwise
    stepped_aside: bool = False
    requires: list[str] = []


class Report(msgspec.Struct, kw_only=True):
    """What one rank saw, written when its training loop has ended well."""

    format: Literal[1] = 1
    rank: int
    world_size: int
    megatron: str  # Core's version and folder
    device: str
    steps: list[Step]
    losses: list[str]  # the keys of the loss dictionary. Only a pipeline's last stage has any
    digests: dict[str, str]  # of the final weights, and of the optimizer's tensors
    waits: Waits | None = None
    patches: list[PatchState]  # in the catalog's order, without the essential ones
    user_disables: list[str] = []  # the command's own --hotpath-disable
    record_dir: str | None = None  # where the real job keeps its record
    turned_off: list[str] = []  # the settings that could not be pointed at the folder


def report_file(folder: Path, rank: int) -> Path:
    return folder / f"rank-{rank:05d}.report"


def write(path: Path, data: bytes) -> None:
    """Replace a file in one move, so that a reader on another node never sees half of it."""
    partial = path.with_name(f"{path.name}.{secrets.token_hex(8)}")
    partial.write_bytes(data)
    os.replace(partial, path)


def offline_variables(folder: Path, environ: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that keep the experiment trackers' clients inside the folder, or off."""
    outputs = folder / OUTPUTS
    return {
        "WANDB_MODE": "disabled" if environ.get("WANDB_MODE") == "disabled" else "offline",
        **dict.fromkeys(
            ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR", "WANDB_ARTIFACT_DIR"), str(outputs)
        ),
        "MLFLOW_TRACKING_URI": f"sqlite:///{outputs}/mlflow.db",
        **dict.fromkeys(("MEGATRON_OTEL_ENABLED", "NEMO_LENS_ENABLED"), "0"),
        "COMET_START_ONLINE": "0",
        "COMET_OFFLINE_DIRECTORY": str(outputs),
    }

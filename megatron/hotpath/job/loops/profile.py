"""Reads a job's profiler settings into one form for every loop."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch


@dataclass(frozen=True)
class Profile:
    tool: Literal["torch", "nsys"] | None
    steps: range  # numbered as in the log. Megatron's settings count from 0, and exclude the end
    ranks: Sequence[int] = ()  # empty means all
    nvtx_ranges: bool = False  # switch the ranges on in the profiled steps only
    shapes: bool = False
    stacks: bool = False
    chakra: bool = False
    tensorboard_dir: str | None = None
    inside_tensorboard_dir: bool = False  # Core 0.16 puts its traces there
    folder: Path | None = None  # for `hotpath capture`, in place of Megatron's folders

    @property
    def on_this_rank(self) -> bool:
        return bool(self.tool) and (not self.ranks or torch.distributed.get_rank() in self.ranks)


def from_settings(given: Any, tensorboard_dir: str | None) -> Profile:
    """Read Megatron's `args` or its profiling config."""
    by_torch = given.use_pytorch_profiler
    on = given.profile if hasattr(given, "profile") else by_torch or given.use_nsys_profiler
    # An early Core has no setting for shapes or stacks, and always collects them.
    shapes = "pytorch_profiler_collect_shapes" if by_torch else "record_shapes"
    return Profile(
        tool=None if not on else "torch" if by_torch else "nsys",
        steps=range(given.profile_step_start + 1, given.profile_step_end + 1),
        ranks=given.profile_ranks,
        nvtx_ranges=getattr(given, "nvtx_ranges", False),
        shapes=getattr(given, shapes, True),
        stacks=getattr(given, "pytorch_profiler_collect_callstack", True),
        chakra=getattr(given, "pytorch_profiler_collect_chakra", False),
        tensorboard_dir=tensorboard_dir,
        inside_tensorboard_dir=not hasattr(given, "pytorch_profiler_collect_callstack"),
    )

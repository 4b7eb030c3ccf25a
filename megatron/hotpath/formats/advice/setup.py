"""What is known about a job, for deciding whether a piece of advice fits it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Literal

from megatron.hotpath.base import cores
from megatron.hotpath.formats.advice import names
from megatron.hotpath.formats.record import Setting, Start

# What a change takes: some of each GPU, twice the activations or the layers, or some of each host.
type Memory = Literal["gpu", "activations", "layers", "host"]


@dataclass(frozen=True, kw_only=True)
class Setup:
    """A job's settings. Traces and records of format 1 have none, so they are not `known`."""

    settings: Mapping[str, Setting] = field(default_factory=dict)
    environment: Mapping[str, str] = field(default_factory=dict)
    versions: Mapping[str, str] = field(default_factory=dict)
    # The start line's `loop`. If it is set, the settings are only the model's and DDP's configs.
    other_loop: str = ""
    gpu: str = ""  # its name
    on_gpu: bool = True
    world_size: int = 1
    stages: int = 1
    chunks: int = 1
    # What only the run's steps and its other ranks show.
    nodes: int = 1
    batch_varies: bool = False  # the steps differ in their number of microbatches
    slow_stage: int | None = None  # the pipeline stage that a finding is about
    has_room: Callable[[Memory], bool] = lambda memory: True

    @classmethod
    def of(cls, start: Start, **more: Any) -> "Setup":
        """Return the setup in a start line. Only rank 0's line has the settings."""
        fields = "settings environment versions gpu world_size stages chunks".split()
        found: dict[str, Any] = {name: getattr(start, name) for name in fields}
        return cls(**{**found, "on_gpu": bool(start.gpu), "other_loop": start.loop, **more})

    @classmethod
    def of_flags(cls, words: Sequence[str], **more: Any) -> "Setup":
        """Return the setup of a Megatron-LM job that ended before it recorded a start line."""
        settings: dict[str, Setting] = {}
        for flag, after in pairwise([*words, "--"]):
            if flag.startswith("--"):
                number = after.isdecimal() and len(after) < 16
                value = int(after) if number else after.startswith("--") or after
                settings[flag[2:].replace("-", "_")] = value
        return cls(settings=settings, **more)

    @property
    def known(self) -> bool:
        return bool(self.settings)

    @property
    def loop(self) -> names.LoopName:
        """The loop whose names the advice uses."""
        if self.other_loop == "swift":
            return "swift"
        if self.other_loop:
            return "verl" if self.other_loop == "verl" else "core"
        return "bridge" if "megatron-bridge" in self.versions else "megatron_lm"

    @property
    def core(self) -> tuple[int, ...]:
        """The release of Megatron Core, or the newest if it was not recorded."""
        return cores.release(self.versions.get("megatron-core", "")) or cores.NEWEST

    def get(self, setting: str) -> Setting:
        """Return a setting or a variable. It is None if the job did not set or record it."""
        if setting.isupper():
            return self.environment.get(setting)
        if setting in self.settings:
            return self.settings[setting]
        return self.settings.get(names.in_args(setting))

    def has(self, *settings: str) -> bool:
        """Return whether any of the settings is on."""
        return any(self.get(setting) not in (None, False, "", "none") for setting in settings)

    def number(self, setting: str, default: float = 0) -> float:
        value = self.get(setting)
        return value if isinstance(value, int | float) else default

    def size(self, setting: str) -> int:
        """Return a setting that is at least 1, such as a batch's or a process group's size."""
        return max(1, int(self.number(setting)))

    def name(self, setting: str) -> str:
        return names.name(setting, self.loop)

    @property
    def replicas(self) -> int:
        """The size of the data-parallel group."""
        others = self.size("tensor_model_parallel_size") * self.size("context_parallel_size")
        return max(1, self.world_size // (others * max(1, self.stages)))

    @property
    def microbatches(self) -> int:
        """The number in a step, or 0 if the batch's size was not recorded."""
        samples = self.size("micro_batch_size") * self.replicas
        return int(self.number("global_batch_size")) // samples

"""Any other loop on Megatron Core: a user's own, ms-swift's or verl's.

We know none of its functions, so core_steps.py finds its steps from Core's calls. This file holds
what features may ask of it, which comes from the models that it trains.
"""

import contextlib
import gc
import time
import weakref
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from megatron.hotpath.engine import ANY_LOOP, Call, Swap, current
from megatron.hotpath.job.loops.loop import Functions, Loop, LoopHook
from megatron.hotpath.job.step import frames, phases

_FRAMEWORKS = ("swift", "verl", "slime", "nemo_rl")  # by their packages
_HEADS = ("output_layer", "value_head", "v_head", "score")


@dataclass(eq=False)
class Model:
    """A model that the loop trains. It holds no strong reference to any module."""

    number: int
    shape: tuple[str, int]  # its class, and how many parameters it has on this rank
    has_value_head: bool
    in_torchs_ddp: bool
    module: weakref.ref[Any] | None = None  # its first chunk, without any wrapper
    last_step: int = -1
    optimizer_id: int | None = None  # of its latest optimizer
    has_updated: bool = False  # we have seen an update, so we can tell a skipped one


def unwrapped(module: Any) -> Any:
    """Return the model inside the wrappers for data parallelism, precision and compiling."""
    for name, inner in getattr(module, "_modules", {}).items():
        if name in ("module", "_orig_mod") and inner is not None:
            return unwrapped(inner)
    return module


def _has_value_head(chunks: Sequence[torch.nn.Module]) -> bool:
    """Return whether the model gives one number for each token, as a critic does."""
    return any(
        name.endswith(".weight") and name.split(".")[-2] in _HEADS and weight.shape[:1] == (1,)
        for chunk in chunks
        for name, weight in chunk.named_parameters()
    )


def _timeout_minutes() -> float | None:
    """Return the longest timeout of this rank's process groups, or None if torch does not say."""
    minutes = []
    for group in list(dist.distributed_c10d._world.pg_map):
        with contextlib.suppress(AttributeError, RuntimeError):
            for device in group._device_types:
                minutes.append(group._get_backend(device).options._timeout.total_seconds() / 60)
    return max(minutes, default=None)


def first_step_found() -> None:
    """Do nothing. The features hook this function as they do another loop's `train`."""


class Core(Loop):
    def __init__(self) -> None:
        initialize = "megatron.core.parallel_state:initialize_model_parallel"
        named = Functions(f"{__name__}:first_step_found", "", initialize=initialize)
        super().__init__("a loop on Megatron Core", named, ANY_LOOP)
        self.stop()

    def stop(self) -> None:
        super().stop()
        self.models: list[Model] = []
        self.trained: Model | None = None  # in the latest step
        self.step_number = 0  # of the step under way, or of the latest
        self.is_numbered = False  # `hotpath.step` has given a number
        self.tokens = 0  # in the step under way, if `hotpath.step` has given them
        self.step_is_whole = False  # the latest step reached its end, and was not abandoned
        self.ready_at: float | None = None  # when the last optimizer before training was made
        self._initialized: set[LoopHook] = set()
        phases.thread, phases.model = None, 1

    @property
    def framework(self) -> str:  # type: ignore[override]
        """The framework whose code is running, or "core". What is only imported does not count."""
        packages = (name.partition(":")[0].partition(".")[0] for name in frames.callers())
        return next((name for name in packages if name in _FRAMEWORKS), "core")

    def hook(self, role: str, hook: LoopHook, **options: Any) -> Swap:
        """Return a swap for the first `initialize`, unless a known loop is making the groups."""

        def at_first(loop: Loop, call: Call) -> AbstractContextManager[Any] | None:
            is_ours = current.engine and current.engine.loop == ANY_LOOP
            if not is_ours or self.running or hook in self._initialized:
                return None
            self._initialized.add(hook)
            return hook(loop, call)

        return super().hook(role, at_first, **options)

    def use(self, chunks: Sequence[torch.nn.Module]) -> Model:
        """Make these chunks the model of the next step. No chunks means the same as before."""
        if self.trained and not chunks:
            return self.trained
        module = unwrapped(chunks[0]) if chunks else None
        model = next((m for m in self.models if m.module and m.module() is module), None)
        if model is None:
            model = self._find_or_add(chunks)
            model.module = None if module is None else weakref.ref(module)
        self.trained, self._chunks = model, [weakref.ref(chunk) for chunk in chunks]
        phases.model = model.number
        return model

    def _find_or_add(self, chunks: Sequence[torch.nn.Module]) -> Model:
        """Return a new model, or the one whose place these chunks take since it was built again."""
        kind = type(unwrapped(chunks[0])).__name__ if chunks else ""
        shape = kind, sum(weight.numel() for chunk in chunks for weight in chunk.parameters())
        if alike := [model for model in self.models if model.shape == shape]:
            gc.collect()  # a model that the loop has dropped may be in a reference cycle
        if gone := [model for model in alike if not (model.module and model.module())]:
            return gone[0]
        in_torchs_ddp = "torch.nn.parallel.distributed:forward" in frames.callers() or any(
            isinstance(chunk, torch.nn.parallel.DistributedDataParallel) for chunk in chunks
        )
        number = len(self.models) + 1
        self.models.append(Model(number, shape, _has_value_head(chunks), in_torchs_ddp))
        return self.models[-1]

    @property
    def ready_seconds(self) -> float:
        """The time since set-up ended. Before the first step, that may be a first rollout."""
        return time.monotonic() - self.ready_at if self.ready_at else 0.0

    def training_begins(self, arguments: Mapping[str, Any]) -> None:
        """Keep the model that `use` has set."""

    def steps_done(self) -> int:
        return self.step_number - (not self.step_is_whole)

    def model(self) -> list[Any]:
        return [chunk for chunk in super().model() if chunk is not None]

    def configs(self, section: str) -> list[Any]:
        if section == "dist":
            minutes, ddp = _timeout_minutes(), bool(self.trained and self.trained.in_torchs_ddp)
            return [SimpleNamespace(distributed_timeout_minutes=minutes, use_torch_ddp=ddp)]
        name = {"model": "config", "ddp": "ddp_config"}.get(section, "")
        holders = (each for chunk in self.model()[:1] for each in (chunk, unwrapped(chunk)))
        return [config for each in holders if (config := getattr(each, name, None))][:1]

    def setting_at_start(self, arguments: Mapping[str, Any], section: str, name: str) -> Any:
        return self.setting(section, name)


CORE = Core()

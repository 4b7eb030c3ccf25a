"""The loop of Megatron Bridge, which keeps everything in the state that it hands to `train`."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

import torch

from megatron.hotpath.base.wrapping import Function
from megatron.hotpath.engine import Swap
from megatron.hotpath.job.hosts.common import loop
from megatron.hotpath.job.hosts.host import Functions, Host
from megatron.hotpath.job.patches import graph_checks
from megatron.hotpath.job.recording.profiling import Profile
from megatron.hotpath.job.step import callers, late

_TRAINING = "megatron.bridge.training"
_LOOP = f"{_TRAINING}.train"
_UTILS = f"{_TRAINING}.utils.train_utils"


def _graphs_with_checks(original: Function, module: ModuleType) -> Function:
    @functools.wraps(original)
    def validate(self: Any, *args: Any, **kwargs: Any) -> Any:
        with graph_checks.hidden_from_validation(self.rerun_state_machine, "check_for_nan_in_loss"):
            return original(self, *args, **kwargs)

    return validate


class Bridge(Host):
    name = "Megatron Bridge"
    train_parameters = ("global_state",)
    functions = Functions(
        initialize=f"{_TRAINING}.initialize:initialize_megatron",
        train=f"{_LOOP}:train",
        begin_iteration=f"{_LOOP}:handle_profiling_step",
        train_step=f"{_LOOP}:train_step",
        skipped_step=f"{_LOOP}:_dummy_train_step",
        agree_on_update=f"{_UTILS}:logical_and_across_model_parallel_group",
        reduce_for_log=f"{_UTILS}:reduce_max_stat_across_model_parallel_group",
        log=f"{_UTILS}:training_log",
        evaluate=f"{_TRAINING}.eval:evaluate",
        save_and_time=f"{_LOOP}:save_checkpoint_and_time",
        save=f"{_TRAINING}.checkpointing:save_checkpoint",
        finish_async_save=f"{_TRAINING}.checkpointing:maybe_finalize_async_save",
        decide_exit=f"{_LOOP}:checkpoint_and_decide_exit",
        signals_received=f"{_TRAINING}.utils.sig_utils:DistributedSignalHandler.signals_received",
    )
    _state: Callable[[], Any]  # a weak reference, since the state leads to the whole model

    def swaps(self) -> Mapping[str, Sequence[Swap]]:
        return {
            "graph-checks": [
                Swap(f"{_TRAINING}.config:ConfigContainer.validate", _graphs_with_checks)
            ],
            "late-logging": [Swap(f"{_UTILS}:_coerce_log_scalar", self._leaving_on_device)],
            "profiler": [Swap(f"{_TRAINING}.profiling:should_profile_rank", self._hiding_profiler)],
        }

    def _leaving_on_device(self, original: Function, module: ModuleType) -> Function:
        """Bridge's log begins by reading the gradient norm, whether or not it will print."""

        @functools.wraps(original)
        def coerce_log_scalar(value: Any, **kwargs: Any) -> Any:
            if isinstance(value, late.Late) and not kwargs:
                return value
            if isinstance(value, torch.Tensor) and value.is_cuda and not kwargs:
                return callers.number(value)
            return original(value, **kwargs)

        return coerce_log_scalar

    def _hiding_profiler(self, original: Function, module: ModuleType) -> Function:
        @functools.wraps(original)
        def should_profile_rank(*args: Any, **kwargs: Any) -> bool:
            return not self.profiler_is_ours and original(*args, **kwargs)

        return should_profile_rank

    def entered(self, arguments: Mapping[str, Any]) -> None:
        self._state = weakref.ref(arguments["global_state"])
        super().entered(arguments)

    def tensorboard_dir_at_start(self, arguments: Mapping[str, Any]) -> str | None:
        return arguments["cfg"].logger.tensorboard_dir if "cfg" in arguments else None

    def has_callbacks(self) -> bool:
        return bool(self._callbacks and self._callbacks.has_callbacks("on_train_step_end"))

    @property
    def ready(self) -> bool:
        return loop.running is self

    def steps_done(self) -> int:
        return int(self._state().train_state.step)

    def holders(self, section: str) -> list[Any]:
        holder = getattr(self._state().cfg, section, None)
        return [] if holder is None else [holder]

    def profile(self) -> Profile:
        # Bridge switches NVTX ranges on for the whole run, whatever is profiled.
        return dataclasses.replace(super().profile(), nvtx_ranges=False)

    def start_time(self) -> float:
        return float(self._state().start_time)

    def timers(self) -> Any:
        return self._state().timers

    def tensorboard(self) -> Any:
        return self._state().tensorboard_logger

    def wandb(self) -> Any:
        return self._state().wandb_logger

    def other_logger(self) -> str:
        if self._state().mlflow_logger:
            return "MLflow"
        return "Comet" if self._state().comet_logger else super().other_logger()

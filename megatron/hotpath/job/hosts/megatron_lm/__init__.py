"""The loop of `megatron.training`, which Megatron-LM's scripts and ours run.

It is moving its step number and its settings out of `args`. Core 0.20 reads some settings from a
run config, and Core 0.21 reads nearly all from there and counts its steps in a train state.
"""

import importlib
import sys
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

from megatron.hotpath.base.wrapping import Function, Picker, argument
from megatron.hotpath.engine import Swap
from megatron.hotpath.job.hosts.host import Functions, Host
from megatron.hotpath.job.hosts.megatron_lm import (
    config_cache,
    cpu_flags,
    flags,
    hidden_profiler,
    loader_mask,
    local_layers,
    samples_seen,
)

_LOOP = "megatron.training.training"
_GLOBALS = "megatron.training.global_vars"
_BEFORE_ANY_STEP = {"on_setup_start", "on_data_init_start", "on_train_start"}


def _globals() -> ModuleType:
    return sys.modules.get(_GLOBALS) or importlib.import_module(_GLOBALS)


class MegatronLM(Host):
    name = "Megatron-LM"
    clock_names = ("_TRAIN_START_TIME",)
    functions = Functions(
        initialize="megatron.training.initialize:initialize_megatron",
        train=f"{_LOOP}:train",
        begin_iteration=f"{_LOOP}:maybe_finalize_async_save",
        train_step=f"{_LOOP}:train_step",
        skipped_step=f"{_LOOP}:dummy_train_step",
        agree_on_update=f"{_LOOP}:logical_and_across_model_parallel_group",
        reduce_for_log=f"{_LOOP}:reduce_max_stat_across_model_parallel_group",
        log=f"{_LOOP}:training_log",
        evaluate=f"{_LOOP}:evaluate",
        save_and_time=f"{_LOOP}:save_checkpoint_and_time",
        save="megatron.training.checkpointing:save_checkpoint",
        finish_async_save="megatron.training.async_utils:maybe_finalize_async_save",
        decide_exit=f"{_LOOP}:checkpoint_and_decide_exit",
        signals_received="megatron.training.dist_signal_handler:"
        "DistributedSignalHandler.signals_received",
    )
    ready = True

    def swaps(self) -> Mapping[str, Sequence[Swap]]:
        return {
            "local-layers": local_layers.SWAPS,
            "startup": [flags.IN_HELP],
            "graph-checks": [flags.GRAPHS_WITH_CHECKS],
            "step-tail": [samples_seen.ON_ONE_STAGE],
            "pipeline-waits": [samples_seen.IN_A_PIPELINE],
            "causal-mask": [loader_mask.SWAP],
            "config-cache": config_cache.SWAPS,
            "nvtx-ranges": [flags.RANGES_FOR_THE_WHOLE_RUN],
            "profiler": hidden_profiler.swaps(self),
            "cpu-device": cpu_flags.SWAPS,
        }

    def tensorboard_dir_at_start(self, arguments: Mapping[str, Any]) -> str | None:
        try:
            return self.setting("logger", "tensorboard_dir")
        except AssertionError:  # how Megatron says that it has no `args` yet
            return None

    def has_callbacks(self) -> bool:
        # All events share one context, which keeps the norm of the last step.
        if not hasattr(self._callbacks, "events"):  # none, or a list
            return bool(self._callbacks)
        return any(map(self._callbacks.has_callbacks, self._callbacks.events - _BEFORE_ANY_STEP))

    def _counts_in_args(self) -> bool:
        """Core 0.20 has a train state too, but its count misses resumes and skipped steps."""
        state = getattr(_globals(), "get_train_state", lambda: None)()
        return not hasattr(state, "resume_iteration")

    def steps_done(self) -> int:
        if self._counts_in_args():
            return int(_globals().get_args().iteration)
        return int(_globals().get_train_state().iteration)

    def step_under_way(self) -> int:
        if self._counts_in_args():
            return int(getattr(_globals().get_args(), "curr_iteration", 0)) + 1
        return super().step_under_way()

    def logged_step(self, log: Function) -> Picker:
        return argument(log, "iteration")

    def holders(self, section: str) -> list[Any]:
        state = _globals()
        has_config = getattr(state, "is_run_config_initialized", lambda: False)()
        configs = [getattr(state.get_run_config(), section, None)] if has_config else []
        return [holder for holder in (*configs, state.get_args()) if holder is not None]

    def start_time(self) -> float:
        return float(sys.modules[_LOOP]._TRAIN_START_TIME)

    def timers(self) -> Any:
        return _globals().get_timers()

    def tensorboard(self) -> Any:
        return _globals().get_tensorboard_writer()

    def wandb(self) -> Any:
        return _globals().get_wandb_writer()

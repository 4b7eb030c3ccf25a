"""The loop of `megatron.training`, which Megatron-LM's scripts and ours run.

Megatron is moving its step number and its settings out of `args`. Core 0.20 reads some settings
from a run config. Core 0.21 reads nearly all from there, and counts its steps in a train state.
"""

import argparse
import importlib
import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any, ClassVar

from megatron.hotpath.engine import Call, Swap
from megatron.hotpath.job.loops.loop import Functions, Loop

_LOOP = "megatron.training.training"
_GLOBALS = "megatron.training.global_vars"
_INITIALIZE = "megatron.training.initialize"
_BEFORE_ANY_STEP = {"on_setup_start", "on_data_init_start", "on_train_start"}


def _globals() -> ModuleType:
    return sys.modules.get(_GLOBALS) or importlib.import_module(_GLOBALS)


def flags_in_use(args: Any, table: Mapping[str, tuple[str, Any]]) -> list[str]:
    """Return the flags that are on. `table` maps a flag to its name in `args` and its off value."""
    return [flag for flag, (name, off) in table.items() if getattr(args, name, off) != off]


class MegatronLM(Loop):
    log_parameters = ("iteration",)
    clock_names = ("_TRAIN_START_TIME",)
    has_gate = True
    is_set_up = True  # its state is global, so a script's own loop has it too
    # The names in `args` of Megatron's flags, without a script's. The `startup` patch fills this.
    flag_names: ClassVar[set[str]] = set()
    flags: ClassVar[set[str]] = set()  # the same flags as a user types them

    def around_validation(
        self, hook: Callable[[Any, Call], AbstractContextManager[Any] | None]
    ) -> Swap:
        """Return a swap that calls `hook(args, call)` when Megatron validates its flags."""

        def with_args(call: Call) -> AbstractContextManager[Any] | None:
            return hook(call.args[0] if call.args else call.kwargs["args"], call)

        return Swap("megatron.training.arguments:validate_args", hook=with_args, loop=self.module)

    def setting_at_start(self, arguments: Mapping[str, Any], section: str, name: str) -> Any:
        try:
            return self.setting(section, name)
        except AssertionError:  # Megatron has no `args` yet
            return None

    def has_callbacks(self) -> bool:
        # All events share one context, which keeps the last step's norm, so any later event counts.
        if not hasattr(self._callbacks, "events"):  # it is None, or a list
            return bool(self._callbacks)
        return any(map(self._callbacks.has_callbacks, self._callbacks.events - _BEFORE_ANY_STEP))

    def _counts_in_args(self) -> bool:
        # Core 0.20 has a train state too, but its count misses resumes and skipped steps.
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

    def logged_step(self, call: Call) -> int:
        return call.arguments["iteration"]

    def is_after_last_step(self, call: Call) -> bool:
        return bool(call.kwargs.get("blocking"))

    def configs(self, section: str) -> list[Any]:
        state = _globals()
        has_config = getattr(state, "is_run_config_initialized", lambda: False)()
        configs = [getattr(state.get_run_config(), section, None)] if has_config else []
        return [config for config in (*configs, state.get_args()) if config is not None]

    def megatrons_settings(self, config: Any) -> set[str]:
        if isinstance(config, argparse.Namespace):
            return self.flag_names | {"params_dtype"}  # Megatron derives this one from its flags
        return super().megatrons_settings(config)

    def start_time(self) -> float:
        return float(sys.modules[_LOOP]._TRAIN_START_TIME)

    def timers(self) -> Any:
        return _globals().get_timers()

    def tensorboard(self) -> Any:
        return _globals().get_tensorboard_writer()

    def wandb(self) -> Any:
        return _globals().get_wandb_writer()


MEGATRON_LM = MegatronLM(
    "Megatron-LM",
    Functions(
        step_begins=f"{_LOOP}:maybe_finalize_async_save",  # the body's first, after the profilers
        step_ends=f"{_LOOP}:checkpoint_and_decide_exit",
        pretrain=f"{_LOOP}:pretrain",
        train=f"{_LOOP}:train",
        initialize=f"{_INITIALIZE}:initialize_megatron",
        train_step=f"{_LOOP}:train_step",
        skipped_step=f"{_LOOP}:dummy_train_step",
        agree_on_update=f"{_LOOP}:logical_and_across_model_parallel_group",
        reduce_for_log=f"{_LOOP}:reduce_max_stat_across_model_parallel_group",
        params_norm=f"{_LOOP}:calc_params_l2_norm",
        log=f"{_LOOP}:training_log",
        evaluate=f"{_LOOP}:evaluate",
        load="megatron.training.checkpointing:load_checkpoint",
        save_and_time=f"{_LOOP}:save_checkpoint_and_time",
        save="megatron.training.checkpointing:save_checkpoint",
        finish_async_save=f"{_LOOP}:maybe_finalize_async_save",
        after_step=(f"{_LOOP}:post_training_step_callbacks",),
        decide_exit=f"{_LOOP}:checkpoint_and_decide_exit",
        signals_received="megatron.training.dist_signal_handler:"
        "DistributedSignalHandler.signals_received",
        collect_state="megatron.training.checkpointing:generate_state_dict",
        start_up=(
            ("rendezvous", f"{_INITIALIZE}:_initialize_distributed"),
            ("kernels", f"{_INITIALIZE}:_compile_dependencies"),
            ("kernels", f"{_INITIALIZE}:set_jit_fusion_options"),
            ("model", f"{_LOOP}:setup_model_and_optimizer"),
            ("dataset_index", f"{_LOOP}:build_train_valid_test_data_iterators"),
        ),
    ),
)

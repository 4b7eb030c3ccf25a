"""The loop of Megatron Bridge, which keeps everything in the state that it passes to `train`."""

import dataclasses
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from megatron.hotpath.job.loops.loop import Functions, Loop
from megatron.hotpath.job.loops.profile import Profile

_TRAINING = "megatron.bridge.training"
_LOOP = f"{_TRAINING}.train"
_UTILS = f"{_TRAINING}.utils.train_utils"
_AFTER_A_STEP = (
    "synchronize_training_step",
    "report_stragglers",
    "check_weight_hash_across_dp_replicas",
    "run_manual_gc",
)


class Bridge(Loop):
    train_parameters = ("global_state",)
    has_gate = True
    _state: Callable[[], Any]  # a weak reference, since the state leads to the whole model

    def training_begins(self, arguments: Mapping[str, Any]) -> None:
        self._state = weakref.ref(arguments["global_state"])
        super().training_begins(arguments)

    def setting_at_start(self, arguments: Mapping[str, Any], section: str, name: str) -> Any:
        return getattr(getattr(arguments.get("cfg"), section, None), name, None)

    def has_callbacks(self) -> bool:
        return bool(self._callbacks and self._callbacks.has_callbacks("on_train_step_end"))

    def steps_done(self) -> int:
        return int(self._state().train_state.step)

    def configs(self, section: str) -> list[Any]:
        config = getattr(self._state().cfg, section, None)
        return [] if config is None else [config]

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
        return "Comet" if self._state().comet_logger else ""


BRIDGE = Bridge(
    "Megatron Bridge",
    Functions(
        step_begins=f"{_LOOP}:handle_profiling_step",
        step_ends=f"{_LOOP}:checkpoint_and_decide_exit",
        pretrain=f"{_TRAINING}.pretrain:pretrain",
        train=f"{_LOOP}:train",
        initialize=f"{_TRAINING}.initialize:initialize_megatron",
        train_step=f"{_LOOP}:train_step",
        skipped_step=f"{_LOOP}:_dummy_train_step",
        agree_on_update=f"{_UTILS}:logical_and_across_model_parallel_group",
        reduce_for_log=f"{_UTILS}:reduce_max_stat_across_model_parallel_group",
        params_norm=f"{_UTILS}:calc_params_l2_norm",
        log=f"{_UTILS}:training_log",
        evaluate=f"{_TRAINING}.eval:evaluate",
        load=f"{_TRAINING}.checkpointing:load_checkpoint",
        save_and_time=f"{_LOOP}:save_checkpoint_and_time",
        save=f"{_TRAINING}.checkpointing:save_checkpoint",
        finish_async_save=f"{_TRAINING}.checkpointing:maybe_finalize_async_save",
        after_step=tuple(f"{_LOOP}:maybe_{name}" for name in _AFTER_A_STEP),
        decide_exit=f"{_LOOP}:checkpoint_and_decide_exit",
        signals_received=f"{_TRAINING}.utils.sig_utils:DistributedSignalHandler.signals_received",
        collect_state=f"{_TRAINING}.checkpointing:generate_state_dict",
        start_up=(
            ("rendezvous", f"{_TRAINING}.initialize:_initialize_distributed"),
            ("kernels", f"{_TRAINING}.initialize:set_jit_fusion_options"),
            ("model", f"{_TRAINING}.setup:_build_distributed_model"),
            ("model", f"{_TRAINING}.optim:setup_optimizer"),
            ("dataset_index", "megatron.bridge.data.loaders:setup_data_iterators"),
        ),
    ),
)

"""Points everything that a job writes at a scratch folder, and keeps it from ending early.

A setting is redirected rather than cleared wherever it can be, so that the job runs the code, and
makes the waits, that it really would. The names are those of Megatron-LM's `args` and of the config
classes that Megatron-LM and Bridge share.
"""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

SECTIONS = ("checkpoint", "logger", "profiling", "train", "dist", "rerun_state_machine", "dataset")

_FOLDERS = (
    "save",
    "ckpt_convert_save",
    "tensorboard_dir",
    "wandb_save_dir",
    "config_logger_dir",
    "moe_routing_trace_path",
    "flight_recorder_dump_path",
    "logits_save_dir",
    "logits_save_directory",
    "rl_profile_dir",
    "rl_rollout_bank_dir",
    "monitor_process_logdir",
    "log_dir",
    "dump_param_to_param_group_map",
)
_FOLDERS_READ_AT_RESUME = ("dataloader_save",)
_FILES = ("memory_snapshot_path", "save_config_filepath", "triton_autotune_record_path")
_TRACKER = "result_rejected_tracker_filename"
_DUMP_VARIABLES = ("TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE")

# These run outside the steps, or only with a package of NVIDIA's own, so nothing is lost by them.
_OFF = {
    "exit_interval": None,
    "non_persistent_save_interval": None,  # its folders must stay, since a resume reads them
    "enable_one_logger": False,
    "adlr_autoresume": False,
}
# These are part of a step, and have no offline mode that we can rely on. The user is told.
_OFF_WITH_A_NOTE = {"mlflow_experiment": None, "comet_project": None, "otel_enabled": False}
_FAR_OFF_MINUTES = 10**6


class Redirection:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.tensorboard_dir: str | None = None  # the user's
        self.turned_off: set[str] = set()

    def holds(self, path: str | os.PathLike[str]) -> bool:
        return Path(path).is_relative_to(self.folder)

    def apply(self, configs: Iterable[Any], resumed: bool = False) -> None:
        """Change these objects' settings in place. A second call changes only what is new."""
        for name in _DUMP_VARIABLES:
            if name in os.environ:
                os.environ[name] = str(self.folder / "flight-recorder-")
        for config in configs:
            self._redirect(config, resumed)
            for name, off in (_OFF | _OFF_WITH_A_NOTE).items():
                if getattr(config, name, None):
                    setattr(config, name, off)
                    self.turned_off |= {name} & _OFF_WITH_A_NOTE.keys()
            if getattr(config, "exit_duration_in_mins", None):  # the check stays in each step
                config.exit_duration_in_mins = _FAR_OFF_MINUTES

    def _users_path(self, config: Any, name: str) -> str | None:
        path = getattr(config, name, None)
        is_a_path = isinstance(path, str | os.PathLike) and path != ""
        return str(path) if is_a_path and not self.holds(str(path)) else None

    def _redirect(self, config: Any, resumed: bool) -> None:
        self.tensorboard_dir = self.tensorboard_dir or self._users_path(config, "tensorboard_dir")
        # Without a TensorBoard folder, the profiler's traces would go to the current one.
        if getattr(config, "use_pytorch_profiler", False) and not getattr(
            config, "tensorboard_dir", True
        ):
            config.tensorboard_dir = str(self.folder / "tensorboard_dir")
        folders = [*_FOLDERS, *(_FOLDERS_READ_AT_RESUME if resumed else ())]
        if getattr(config, "ckpt_pg_tensors_cache_create", False):  # otherwise it is only read
            folders.append("ckpt_pg_tensors_cache_path")
        for name in folders:
            if self._users_path(config, name):
                (self.folder / name).mkdir(exist_ok=True)
                setattr(config, name, str(self.folder / name))
        for name in _FILES:
            if path := self._users_path(config, name):
                setattr(config, name, str(self.folder / Path(path).name))
        if path := self._users_path(config, _TRACKER):
            # The tracker says which steps to skip, so each rank reads a copy.
            copy = self.folder / f"tracker-{secrets.token_hex(8)}"
            with contextlib.suppress(FileNotFoundError):
                shutil.copyfile(path, copy)
            setattr(config, _TRACKER, str(copy))

"""Pass our model, datasets and forward step to Megatron's `pretrain`."""

import argparse
import time
from typing import Any

from megatron.core.enums import ModelType
from megatron.training import (
    argument_utils,
    arguments,
    global_vars,
    initialize,
    inprocess_restart,
    training,
)

from megatron.hotpath.base import console
from megatron.hotpath.base.errors import UsageError
from megatron.hotpath.gpt import packing
from megatron.hotpath.gpt.datasets import build_datasets
from megatron.hotpath.gpt.model import build_model
from megatron.hotpath.gpt.stages import embedding_ranks
from megatron.hotpath.gpt.step import forward_step

# From Core 0.19 Megatron builds the model itself, from a config.
_BUILDS_MODEL = hasattr(argument_utils, "gpt_config_from_args")

_NOT_IMPLEMENTED = [
    "--fim-data",
    "--use-varlen-dataset",
    "--sequence-packing-scheduler",
    "--hybrid-context-parallel",
    "--dynamic-context-parallel",
    "--hybrid-layer-pattern",
    "--hybrid-override-pattern",
    "--logits-load-dir",
    "--perform-rl-step",
    "--yaml-cfg",
]
if not _BUILDS_MODEL:
    _NOT_IMPLEMENTED += ["--heterogeneous-layers-config-path", "--experimental-attention-variant"]

_MODELOPT_PREFIXES = ("--export-", "--modelopt-")  # flags that upstream's script adds itself


def _refuse(flags: list[str]) -> None:
    if flags:
        console.stop(
            UsageError(
                f"our pretrain_gpt.py does not implement {flags[0]}; run upstream's script, "
                "patched, with -m megatron.hotpath.run Megatron-LM/pretrain_gpt.py"
            )
        )


_destinations: dict[str, str] = {}  # each unimplemented flag's name in `args`, which varies by Core


def _unimplemented(args: Any) -> list[str]:
    return [flag for flag, name in _destinations.items() if getattr(args, name, None)]


def _refuse_before_validation(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Stop the job if it has a flag that this script does not implement.

    Megatron's validation comes later, and would first ask for the other flags of that feature.
    """
    known = parser._option_string_actions
    _destinations.update({flag: known[flag].dest for flag in _NOT_IMPLEMENTED if flag in known})
    args, unknown = parser.parse_known_args()
    _refuse(_unimplemented(args) + [w for w in unknown if w.startswith(_MODELOPT_PREFIXES)])
    if args.sft:  # its dataset has no mask, and asserts that none is asked for
        parser.set_defaults(create_attention_mask_in_dataloader=False)
    return parser


def run_config(args: Any) -> Any:
    """Build the config for `pretrain`, and do the start-up that this Core leaves to the script."""
    models = [argument_utils.gpt_config_from_args(args)] if _BUILDS_MODEL else []
    data = {}
    if hasattr(argument_utils, "gpt_data_config_from_args"):  # from Core 0.21
        data["data_cfg"] = argument_utils.gpt_data_config_from_args(args)
    config = argument_utils.pretrain_cfg_container_from_args(args, *models, **data)
    if hasattr(global_vars, "set_run_config"):  # from Core 0.20
        global_vars.set_run_config(config)
        if not hasattr(initialize, "initialize_runtime_services"):  # Core 0.21 calls it itself
            global_vars.initialize_runtime_services(args, training=True)
            argument_utils.resolve_tokenizer_vocab_size(config, args.padded_vocab_size)
    return config


def pretrain_gpt(started: float) -> None:
    training.set_startup_timestamps(program_start=started, main_entry=time.time())
    pretrain, store = inprocess_restart.maybe_wrap_for_inprocess_restart(training.pretrain)
    args = arguments.parse_and_validate_args(
        _refuse_before_validation, args_defaults={"tokenizer_type": "GPT2BPETokenizer"}
    )
    _refuse(_unimplemented(args))  # --use-checkpoint-args can turn such a feature on
    packing.check_flags(args)

    pretrain(
        run_config(args),
        build_datasets,
        model_type=ModelType.encoder_or_decoder,
        forward_step_func=forward_step,
        model_provider=None if _BUILDS_MODEL else build_model,
        get_embedding_ranks=embedding_ranks,
        store=store,
    )

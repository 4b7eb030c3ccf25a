"""Our flags in Megatron-LM's `--help`, and two of its own flags that no longer need another."""

import argparse
import functools
import inspect
import re
from collections.abc import Callable
from types import ModuleType
from typing import Any

from megatron.hotpath.base import settings
from megatron.hotpath.engine import Swap
from megatron.hotpath.job.patches import graph_checks
from megatron.hotpath.job.step import ranges

_ARGUMENTS = "megatron.training.arguments"


def _list_flags(original: Callable[..., Any], module: ModuleType) -> Callable[..., Any]:
    @functools.wraps(original)
    def add_megatron_arguments(*args: Any, **kwargs: Any) -> argparse.ArgumentParser:
        parser: argparse.ArgumentParser = original(*args, **kwargs)
        group = parser.add_argument_group("hotpath")
        known = parser._option_string_actions
        for flag, option in settings.OPTIONS.items():
            if flag not in known:
                text = f"{option.help}; also {option.variable}"
                group.add_argument(
                    flag, metavar=option.metavar, help=text, default=argparse.SUPPRESS
                )
        if "--nvtx-ranges" not in known:  # before Core 0.18
            group.add_argument(
                "--nvtx-ranges",
                action="store_true",
                help="emit NVTX ranges",
                default=argparse.SUPPRESS,
            )
        for action in parser._actions:  # a lone % in one of Megatron's texts makes --help raise
            action.help = action.help and re.sub(r"%%|%(?!\()", "%%", action.help)
        return parser

    return add_megatron_arguments


def _whole_run(original: Callable[..., Any], module: ModuleType) -> Callable[..., Any]:
    @functools.wraps(original)
    def validate_args(args: Any, *rest: Any, **kwargs: Any) -> Any:
        if getattr(args, "nvtx_ranges", False) and not args.profile:
            ranges.switch(True)
        return original(args, *rest, **kwargs)

    return validate_args


def _graphs_with_checks(original: Callable[..., Any], module: ModuleType) -> Callable[..., Any]:
    @functools.wraps(original)
    def validate_args(args: Any, *rest: Any, **kwargs: Any) -> Any:
        graphs = args.cuda_graph_impl != "none" or getattr(args, "enable_cuda_graph", False)
        if not graphs or args.use_megatron_fsdp:  # which reads its gradients itself
            return original(args, *rest, **kwargs)
        with graph_checks.hidden_from_validation(args, "check_for_nan_in_loss_and_grad"):
            return original(args, *rest, **kwargs)

    return validate_args if _refuses_them(original) else original


def _refuses_them(validate_args: Callable[..., Any]) -> bool:
    """Core 0.21 does not."""
    return "check_for_nan_in_loss_and_grad" in inspect.unwrap(validate_args).__code__.co_names


GRAPHS_WITH_CHECKS = Swap(f"{_ARGUMENTS}:validate_args", _graphs_with_checks)
IN_HELP = Swap(f"{_ARGUMENTS}:add_megatron_arguments", _list_flags, optional=True)
RANGES_FOR_THE_WHOLE_RUN = Swap(f"{_ARGUMENTS}:validate_args", _whole_run)

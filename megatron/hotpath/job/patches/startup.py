"""Our place in Megatron's start-up: flags in `--help`, the checks that stop a run early, and
the banner."""

import argparse
import functools
import re
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from megatron.hotpath.base import console, settings
from megatron.hotpath.base.errors import UsageError
from megatron.hotpath.engine import Patch, Swap
from megatron.hotpath.job import install as lifecycle


def stop_without_a_device() -> None:
    """A cluster job must never fall to the CPU unasked."""
    if settings.current.device == "cpu" or {"-h", "--help"} & set(sys.argv):
        return
    # Unlike is_available(), this leaves CUDA uninitialised, so a script can still fork.
    if torch.cuda.device_count() == 0:
        console.stop(UsageError("no GPU found; to train on the CPU, add --hotpath-device cpu"))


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


def _announcing(check: Callable[[], None]) -> Callable[..., Any]:
    def replace(original: Callable[..., Any], module: ModuleType) -> Callable[..., Any]:
        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            check()
            result = original(*args, **kwargs)
            lifecycle.announce()
            return result

        return wrapper

    return replace


PATCH = Patch(
    name="startup",
    reason="Lists our flags in --help, stops a run that has no GPU, and prints each patch's state.",
    swaps=(
        Swap("megatron.training.arguments:add_megatron_arguments", _list_flags, optional=True),
        Swap(
            "megatron.training.arguments:validate_args",
            _announcing(stop_without_a_device),
        ),
        # For loops of the user's own, which never import megatron.training.
        Swap(
            "megatron.core.parallel_state:initialize_model_parallel",
            _announcing(lifecycle.stop_if_a_wanted_patch_is_skipped),
        ),
    ),
    essential=True,
)

"""Our flags in Megatron-LM's `--help`, and an `--nvtx-ranges` that needs no `--profile`."""

import argparse
import functools
import re
from collections.abc import Callable
from types import ModuleType
from typing import Any

from megatron.hotpath.base import settings
from megatron.hotpath.engine import Swap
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


IN_HELP = Swap(f"{_ARGUMENTS}:add_megatron_arguments", _list_flags, optional=True)
RANGES_FOR_THE_WHOLE_RUN = Swap(f"{_ARGUMENTS}:validate_args", _whole_run)

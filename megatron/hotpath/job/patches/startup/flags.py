"""Adds our flags to Megatron-LM's `--help`."""

import argparse
import re
from typing import Any

from megatron.hotpath.base import settings
from megatron.hotpath.base.wrapping import Function
from megatron.hotpath.engine import Swap
from megatron.hotpath.job.loops import MEGATRON_LM


def _list_flags(original: Function) -> Function:
    def add_megatron_arguments(*args: Any, **kwargs: Any) -> argparse.ArgumentParser:
        given = (each for each in (*args, *kwargs.values()) if hasattr(each, "_actions"))
        earlier = {action.dest for parser in given for action in parser._actions}
        parser: argparse.ArgumentParser = original(*args, **kwargs)
        added = [action for action in parser._actions if action.dest not in earlier]
        MEGATRON_LM.flag_names.update(action.dest for action in added)
        MEGATRON_LM.flags.update(flag for action in added for flag in action.option_strings)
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


SWAP = Swap(
    "megatron.training.arguments:add_megatron_arguments",
    _list_flags,
    optional=True,
    loop=MEGATRON_LM.module,
)

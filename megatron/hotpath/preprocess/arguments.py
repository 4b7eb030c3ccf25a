"""Parse the flags of upstream's tool. The tokenizer's flags come from the installed Megatron."""

import argparse
import os
from collections.abc import Sequence

from megatron.hotpath.base.errors import UsageError
from megatron.hotpath.base.quiet import quietly

_SENTENCES = "to keep sentences apart, give each document as a JSON list of strings"
_TUNING = "the default of one worker per core is rarely beaten"
_PARTITIONS = "--workers alone runs in parallel, and always keeps the input's order"
# Each flag of upstream's tool that is refused, with the advice to print.
NOT_IMPLEMENTED = {
    "--split-sentences": _SENTENCES,
    "--keep-newlines": _SENTENCES,
    "--lang": _SENTENCES,
    "--find-optimal-num-workers": _TUNING,
    "--workers-to-check": _TUNING,
    "--max-documents": _TUNING,
    "--partitions": _PARTITIONS,
    "--keep-sequential-samples": _PARTITIONS,
    "--log-interval": "progress is shown at fixed times instead",
}


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="preprocess_data.py", description="Tokenise JSON Lines into a Megatron dataset."
    )
    add = parser.add_argument
    add("--input", nargs="+", required=True, metavar="FILE", help="JSON Lines, plain or gzip")
    add("--output-prefix", required=True, help="writes PREFIX_KEY_document.bin and .idx")
    add("--json-keys", nargs="+", default=["text"], metavar="KEY", help="default: text")
    add("--append-eod", action="store_true", help="end each document with the tokenizer's EOD")
    add("--workers", type=int, default=len(os.sched_getaffinity(0)), help="default: one per core")
    add("--json", action="store_true", help="print JSON alone")
    for flag in NOT_IMPLEMENTED:
        add(flag, dest=flag, nargs="*", help=argparse.SUPPRESS)
    _add_tokenizer_flags(parser)

    args = parser.parse_args(argv)
    for flag, advice in NOT_IMPLEMENTED.items():
        given = getattr(args, flag)
        if given is not None and (flag, given) != ("--partitions", ["1"]):
            raise UsageError(f"{flag} is not implemented: {advice}")
    if args.tokenizer_type is None:
        raise UsageError("give --tokenizer-type, such as HuggingFaceTokenizer")
    if args.workers < 1:
        raise UsageError("--workers must be 1 or more")
    if "://" in args.output_prefix:
        raise UsageError("--output-prefix must be a path: write there, then upload")
    args.json_keys = list(dict.fromkeys(args.json_keys))
    for key in args.json_keys:
        if "/" in key:
            raise UsageError(f"--json-keys: {key!r} cannot be part of a file name")
    return args


def _add_tokenizer_flags(parser: argparse.ArgumentParser) -> None:
    try:
        with quietly():
            from megatron.training.argument_utils import ArgumentGroupFactory
            from megatron.training.config import TokenizerConfig
    except ImportError as error:
        raise UsageError(f"this needs Megatron Core 0.18 or later ({error})") from None
    ArgumentGroupFactory(TokenizerConfig).build_group(parser, "tokenizer")

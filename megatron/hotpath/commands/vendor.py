"""`hotpath vendor`: make a Megatron tree in which an unchanged training command runs patched."""

import argparse
import os
from pathlib import Path

from megatron.hotpath.reports.views.vendor import describe
from megatron.hotpath.vendoring import trees


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "directory",
        metavar="DIR",
        type=Path,
        help="the tree to write; with --apply or --revert, your Megatron-LM checkout",
    )
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--apply", action="store_true", help="copy hotpath in and switch it on")
    mode.add_argument("--revert", action="store_true", help="undo --apply")


def main(args: argparse.Namespace) -> int:
    root = Path(os.path.abspath(args.directory))
    action = trees.apply if args.apply else trees.revert if args.revert else trees.write
    print(describe(root, action.__name__, action(root), as_json=args.json))
    return 0

"""`hotpath vendor`: a Megatron tree in which an unchanged command runs patched."""

import argparse
import dataclasses
import json
import os
import shlex
from pathlib import Path

from megatron.hotpath.render.document import printable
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
    outcome = action(root)
    if args.revert:
        next_command = f"hotpath vendor --apply {shlex.quote(str(root))}"
    else:
        next_command = f"cd {shlex.quote(str(root))} && python3 -m megatron.hotpath doctor"

    # Printed without rich: a revert may just have removed the copy that we would import.
    if args.json:
        head = {"format": 1, "action": action.__name__, "path": str(root)}
        print(json.dumps(head | dataclasses.asdict(outcome) | {"next": next_command}, indent=2))
        return 0
    state = "off" if args.revert else "on"
    lines = [f"hotpath is {'now' if outcome.changed else 'already'} {state} in {root}"]
    if outcome.changed:
        lines.append(f"Changed: {', '.join(outcome.changed)}")
    if outcome.versions:
        lines.append("Holds: " + ", ".join(" ".join(pair) for pair in outcome.versions.items()))
    lines += [f"Warning: {warning}" for warning in outcome.warnings]
    print(*map(printable, [*lines, "", f"Next: {next_command}"]), sep="\n")
    return 0

"""`hotpath patches`: what each patch does to the Megatron that a job here would import."""

import argparse
import contextlib
import importlib
import json
import sys
import textwrap
import warnings
from typing import Any

from megatron.hotpath import lifecycle
from megatron.hotpath.errors import HotpathError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "HOTPATH_DEVICE, HOTPATH_DISABLE and HOTPATH_ENABLE apply as they do in a job."


def survey() -> dict[str, Any]:
    """Install for real and import every target, so that each state is seen rather than assumed."""
    with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings(action="ignore"):
        try:
            lifecycle.install()
            version, folder = lifecycle.imported_megatron()
        except Exception as error:
            raise HotpathError(
                f"cannot import Megatron: {error!r}. Try `hotpath doctor`."
            ) from None
        broken = {}
        for name in sorted({swap.module for s in lifecycle.statuses() for swap in s.patch.swaps}):
            try:
                importlib.import_module(name)
            except Exception as error:
                broken[name] = f"cannot import {name}: {error!r}"
    return {
        "format": 1,
        "megatron": {"version": version, "path": str(folder)},
        "patches": [
            {
                "name": status.patch.name,
                "state": status.state.value,
                "detail": status.detail,
                "reason": status.patch.reason,
                "targets": [swap.target for swap in status.patch.swaps],
                "essential": status.patch.essential,
            }
            for status in lifecycle.statuses()
        ],
        "warnings": list(broken.values()),
    }


def main(args: argparse.Namespace) -> int:
    found = survey()
    if args.json:
        print(json.dumps(found, indent=2))
        return 0
    print("Megatron Core {version} from {path}\n".format(**found["megatron"]))
    for patch in found["patches"]:
        text = patch["reason"] + (f" ({patch['detail']})" if patch["detail"] else "")
        head = f"{patch['name']:<18}{patch['state']:<12}"
        print(textwrap.fill(text, 100, initial_indent=head, subsequent_indent=" " * len(head)))
    for warning in found["warnings"]:
        print(f"warning: {warning}")
    print("\nTurn one off with --hotpath-disable NAME. Next: hotpath doctor")
    return 0

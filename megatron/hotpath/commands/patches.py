"""`hotpath patches`: what each patch does to the Megatron that a job here would import."""

import argparse
import contextlib
import importlib
import json
import sys
import warnings
from typing import Any

from megatron.hotpath.base.errors import HotpathError
from megatron.hotpath.job import install as lifecycle
from megatron.hotpath.reports.views.patches import describe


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
    print(json.dumps(found, indent=2) if args.json else describe(found))
    return 0

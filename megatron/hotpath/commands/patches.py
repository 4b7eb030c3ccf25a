"""`hotpath patches`: what each patch does to the Megatron that a job here would import."""

import argparse
import contextlib
import importlib
import importlib.util
import json
import sys
import warnings
from typing import Any

from megatron.hotpath.base import cores
from megatron.hotpath.base.errors import HotpathError
from megatron.hotpath.engine import current
from megatron.hotpath.job.install import install
from megatron.hotpath.reports.views.patches import describe


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "HOTPATH_DEVICE, HOTPATH_DISABLE and HOTPATH_ENABLE apply as they do in a job."


def _importable_hosts() -> tuple[list[Any], list[str]]:
    """And why the others that are installed cannot be imported."""
    from megatron.hotpath.job.catalog import HOSTS

    hosts, broken = [], []
    for host in HOSTS:
        if importlib.util.find_spec(".".join(host.loop.split(".")[:2])):
            try:
                importlib.import_module(host.loop)
                hosts.append(host)
            except Exception as error:
                broken.append(f"cannot import {host.loop}: {error!r}")
    return hosts, broken


def survey() -> dict[str, Any]:
    """Install for real and import every target, so that each state is seen rather than assumed."""
    with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings(action="ignore"):
        try:
            install()
            version, folder = cores.imported()
        except Exception as error:
            raise HotpathError(
                f"cannot import Megatron: {error!r}. Try `hotpath doctor`."
            ) from None
        hosts, problems = _importable_hosts()
        assert current.engine is not None
        for other in hosts[1:]:
            for name, why in current.engine.failures_under(other.loop).items():
                problems.append(f"under {other.name}, {name} cannot apply: {why}")
        current.engine.choose(hosts[0].loop if hosts else None)
        statuses, loops = current.statuses(), [None, *(host.loop for host in hosts)]
    return {
        "format": 1,
        "megatron": {"version": version, "path": str(folder)},
        "hosts": [host.name for host in hosts],
        "patches": [
            {
                "name": status.patch.name,
                "state": status.state.value,
                "detail": status.detail,
                "reason": status.patch.reason,
                "targets": [swap.target for swap in status.patch.swaps if swap.loop in loops],
                "essential": status.patch.essential,
            }
            for status in statuses
        ],
        "warnings": [*cores.warnings_for(version), *problems],
    }


def main(args: argparse.Namespace) -> int:
    found = survey()
    print(json.dumps(found, indent=2) if args.json else describe(found))
    return 0

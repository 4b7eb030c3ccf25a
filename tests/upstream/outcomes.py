"""A pytest plugin for upstream's tests: it patches Megatron if told to, and notes each outcome."""

import json
import os
import sys
import types
import unittest.mock
from pathlib import Path

import torch  # noqa: F401  Transformer Engine needs its libraries loaded

# Upstream's conftest would download data into /opt/data.
downloader = types.ModuleType("tests.test_utils.python_scripts.download_unit_tests_dataset")
downloader.download_and_extract_asset = lambda **_: None
sys.modules[downloader.__name__] = downloader
sys.modules.setdefault("mock", unittest.mock)  # some tests import it by its old name

if os.environ["UPSTREAM_MODE"] == "patched":
    from megatron import hotpath

    hotpath.install()


def note(test, outcome, why):
    rank = os.environ.get("RANK", 0)
    with Path(f"{os.environ['UPSTREAM_RESULTS']}.{rank}.jsonl").open("a") as file:
        print(json.dumps([f"{test}, rank {rank}", outcome, why]), file=file)


def pytest_runtest_logreport(report):
    if report.when == "call" or not report.passed:
        crash = getattr(report.longrepr, "reprcrash", None)
        note(
            f"{report.nodeid} ({report.when})", report.outcome, getattr(crash, "message", "")[:300]
        )


def pytest_collectreport(report):
    if report.failed:
        note(report.nodeid, "not collected", str(report.longrepr)[-300:])

"""Runs a `hotpath` command in this process, and returns what it prints."""

import contextlib
import io
import json

from megatron.hotpath.commands import main


def text(*words):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main([str(word) for word in words]) == 0
    return printed.getvalue()


def document(*words):
    return json.loads(text(*words, "--json"))


def failure(folder):
    """Return the job's `failure`, which `status` and `report` must agree on."""
    status, report = document("status", folder), document("report", folder)
    assert status["failure"] == report["failure"]
    assert report["verdict"] == "interrupted" or not report["failure"]
    return report["failure"]


def memory_findings(folder):
    return [each for each in document("report", folder)["findings"] if "memory" in each["cause"]]

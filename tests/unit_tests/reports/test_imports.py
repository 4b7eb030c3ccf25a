"""The views only word a finished result, so all they may take from the analysis is its types."""

import ast
import dataclasses
import importlib
import typing
from pathlib import Path

from megatron.hotpath import reports
from megatron.hotpath.analysis.hangs import StatusResult
from megatron.hotpath.analysis.results.compare import CompareResult
from megatron.hotpath.analysis.results.metrics import JobMetrics
from megatron.hotpath.analysis.results.report import ReportResult
from megatron.hotpath.analysis.results.trace import TraceResult
from megatron.hotpath.analysis.sources.run import Run
from megatron.hotpath.liveness.captures import CaptureResult

ANALYSIS = "megatron.hotpath.analysis"
DECIDING = (ANALYSIS, "megatron.hotpath.liveness")


def types_within(*roots):
    """Return the roots, and the types of their fields at any depth."""
    found, left = [], list(roots)
    while left:
        if (each := left.pop()) not in found:
            found.append(each)
            left += typing.get_args(each)
            if dataclasses.is_dataclass(each) or hasattr(each, "_fields"):
                left += typing.get_type_hints(each).values()
    return found


def imports_from_the_analysis():
    for path in Path(reports.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                module = getattr(node, "module", "")
                for name in (f"{module}.{alias.name}".lstrip(".") for alias in node.names):
                    if name.startswith(DECIDING):
                        yield path.name, name


def test_reports_import_only_the_types_that_results_are_made_of():
    results = ReportResult, TraceResult, CompareResult, StatusResult, CaptureResult, JobMetrics
    allowed = types_within(*results)
    assert Run not in allowed  # a view could compute anything from a whole run
    imported = list(imports_from_the_analysis())
    assert ("report.py", f"{ANALYSIS}.results.report.ReportResult") in imported
    for file, name in imported:
        module, _, attribute = name.rpartition(".")
        assert getattr(importlib.import_module(module), attribute) in allowed, (file, name)

"""Runs jobs with the faults of planted_causes.py, and reads their reports."""

import json
from pathlib import Path

from megatron.hotpath.analysis.results.report import analyze_record
from megatron.hotpath.reports.as_json import to_json
from megatron.hotpath.reports.views.report import describe
from tests import jobs

SCRIPT = Path(__file__).with_name("functional_tests") / "planted_causes.py"
COUNTED = {"skipped_updates", "recompile", "expert_imbalance", "slow_start"}
EXPERTS = ["--num-experts", 4, "--moe-router-topk", 2, "--disable-bias-linear"]
SAVES = ["--save", "saved", "--save-interval", 4]
EVALUATES = ["--eval-interval", 5, "--eval-iters", 1]
BAD_IDS = "token ids beyond the vocabulary"


def report(folder, **options):
    """The JSON of `hotpath report`, with its findings by cause under `found`."""
    document = to_json(describe(analyze_record(folder, **options)))
    return document | {"found": {each["cause"]: each for each in document["findings"]}}


def train(folder, plants, *flags, run=jobs.run, env=None, **options):
    flags = [*jobs.MODEL, *jobs.MOCK, "--train-iters", 12, "--hotpath-dir", "record", *flags]
    env = {"PLANTS": json.dumps(plants), **(env or {})}
    job = run(folder, *flags, script=[SCRIPT], env=env, **{"forked": True} | options)
    job.report = report(job.folder / "record")
    return job


def assert_none_is_found(job):
    assert not job.report["found"].keys() & COUNTED
    assert BAD_IDS not in job.output + str(job.report["warnings"])
    assert "step-record" not in "".join(job.output.partition("the record goes to")[:1])

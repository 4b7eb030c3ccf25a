"""Starts plant_many_nans.py, and knows the right answer for each plant."""

import json
from pathlib import Path

import msgspec

from megatron.hotpath.analysis.failures import nan
from megatron.hotpath.formats.nan import Origin
from megatron.hotpath.reports.as_json import to_json
from megatron.hotpath.reports.document import Document
from tests import asking, jobs

SCRIPT = Path(__file__).parent / "functional_tests/plant_many_nans.py"
LAYOUTS = {
    "dp": [],
    "tp": ["--tensor-model-parallel-size", 2],
    "pp": ["--pipeline-model-parallel-size", 2],
}
FC1 = "decoder.layers.1.mlp.linear_fc1"


def six_modules(layout, rank):
    """Return the modules that a rank has, of six kinds, and a row-parallel one."""
    layer = f"decoder.layers.{rank if layout == 'pp' else 1}"
    inner = "self_attention.linear_qkv self_attention.core_attention mlp.linear_fc1 mlp.linear_fc2"
    ends = [["embedding", f"{layer}.input_layernorm"], ["decoder.final_layernorm", "output_layer"]]
    return [
        *(f"{layer}.{name}" for name in inner.split()),
        *(ends[rank] if layout == "pp" else [*ends[0], *ends[1]]),
    ]


def matrix(layout):
    return [
        (how, module, rank)
        for rank in (0, 1)
        for module in six_modules(layout, rank)
        for how in ("forward", "backward")
    ]


def plant(folder, plants, *flags, run=jobs.run, env=None, **options):
    """Return the job, with one of `job.failures` for each plant. The last is `hotpath status`'s."""
    flags = [*jobs.SMALL, "--train-iters", len(plants) + 9, "--hotpath-dir", "run", *flags]
    env = {"PLANTS": json.dumps(plants)} | (env or {})
    options = {"forked": True, "check": False, "ranks": 2, "timeout": 550} | options
    job = run(folder, *flags, script=[SCRIPT], env=env, **options)
    kept = folder / "verdicts.json"
    origins = json.loads(kept.read_text()) if kept.exists() else []
    assert len(origins) == len(plants) - 1 and all(origins), (origins, job.output[-4000:])
    failures = [nan.of_origin(msgspec.convert(each, Origin)) for each in origins]
    job.failures = to_json(Document("", data={"all": failures}))["all"]
    job.failures.append(asking.failure(folder / "run"))
    return job


def assert_traced(job, plants):
    """Check the failures of plants that come back in the rerun."""
    found, right = [], []
    for (how, module, rank), failure in zip(plants, job.failures, strict=False):
        facts = failure["nan"]
        assert facts, (failure, job.output[-4000:])
        found.append((how, failure["where"], facts["ranks"], failure["phase"], facts["microbatch"]))
        in_backward = how in ("backward", "function", "root", "weight_gradient")
        where = f"{module}.weight" if how.startswith("weight") else module
        where = "the loss function" if how == "loss" else where
        microbatch = {"weight": None, "weight_gradient": 1}.get(how, 2)
        right.append((how, where, [rank], "backward" if in_backward else "forward", microbatch))
        assert facts["came_back"] and "could not" not in failure["evidence"], failure
    assert found == right
    assert "stepped aside" not in job.output

"""Every swap target and known site exists in each Core that should have it."""

import ast
import json
import sys
from pathlib import Path

import pytest

from megatron.hotpath.base.cores import NEWEST, OLDEST, release
from megatron.hotpath.formats.known_sites import SITES
from tests import bridge, jobs, venvs

# The first Core that has each. Every other name must be in all of them.
SINCE = {"_get_samples_seen_in_iteration": (0, 20), "get_run_config": (0, 20)}
SINCE |= {"consume_seqlen_stats_in_iteration": (0, 18)}
IN_CORE_SINCE = {
    "_ParamAndGradBucketGroup._post_param_sync": (0, 18),
    "get_batch_on_this_tp_rank": (0, 18),
    "DistributedOptimizer.start_param_sync_for_bucket_group_subset": (0, 18),
    "flatten_batch_for_packed_sequences": (0, 19),
    "is_inference_column_parallel_linear": (0, 20),
}
SITES_SINCE = SINCE | {"check_moe_overflow": (0, 18)}


def not_yet_in(version, names=SINCE):
    return {name for name, since in names.items() if release(version) < since}


def test_the_cores_that_we_test_are_those_that_we_claim():
    assert [release(version) for version in jobs.CORES] == [
        (0, minor) for minor in range(OLDEST[1], NEWEST[1] + 1)
    ]


@pytest.mark.parametrize("version", jobs.CORES)
def test_swap_targets(version):
    has_loop = (jobs.core(version) / "megatron/training").is_dir()
    assert has_loop == (version != "0.16.1")
    packages = ["megatron.core", "megatron.training"][: 1 + has_loop]
    env = jobs.environment(core_version=version)
    done = venvs.run(
        sys.executable, Path(__file__).with_name("list_targets.py"), *packages, env=env
    )
    lacking = set(json.loads(done.stdout.splitlines()[-1]))
    in_core = not_yet_in(version, IN_CORE_SINCE)
    assert lacking == in_core | (not_yet_in(version) if has_loop else set())


def functions_in(roots, parts):
    """As `explain` matches them: each of `parts` may stand anywhere in a path."""
    files = (path for root in roots for path in root.rglob("*.py"))
    paths = [path for path in files if any(f"/{part}" in str(path) for part in parts)]
    nodes = (node for path in paths for node in ast.walk(ast.parse(path.read_bytes())))
    return {node.name for node in nodes if isinstance(node, ast.FunctionDef)}


@pytest.mark.parametrize("version", jobs.CORES[1:])
def test_known_sites(version):
    roots = [jobs.core(version), venvs.SITE / "tensorboard", jobs.ROOT / "megatron"]
    for site in SITES:
        found = functions_in(roots, site.files)
        expected = bool(set(site.functions) - not_yet_in(version, SITES_SINCE))
        assert bool(found.intersection(site.functions)) == expected, site.functions


def test_known_sites_in_bridge():
    named = [(site, part) for site in SITES for part in site.files]
    in_bridge = [(site, part) for site, part in named if "bridge/" in part or "sig_utils" in part]
    missing = {
        site.functions
        for site, part in in_bridge
        if not functions_in([bridge.site() / "megatron"], site.files).intersection(site.functions)
    }
    assert len(in_bridge) > 3 and missing == {("_get_samples_seen_in_iteration",)}

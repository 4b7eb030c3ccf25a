"""A finding's advice fits the job's record, and no advice bypasses the table."""

import ast
import itertools
import json
import re

import pytest

from megatron.hotpath.formats import known_sites
from megatron.hotpath.formats.advice import names
from megatron.hotpath.formats.advice.setup import Setup
from megatron.hotpath.formats.phases import PHASES
from tests import advising, asking, jobs
from tests.records import on, write

SLOW_SYNC, STARVED = {"grad_sync": 500}, {"starved_us": 900_000}
SAVES, COLLECTS = {"checkpoint": 300}, {"gc": 200, "gc_pauses": 1}
BUBBLE = {"microbatches": 4}
DEFAULTS = {
    "micro_batch_size": 2,
    "global_batch_size": 64,
    "num_layers": 32,
    "use_distributed_optimizer": True,
    "optimizer": "adam",
    "save_interval": 10,
    "patch steady-gc": "disabled",
}
OVERLAP = {"overlap_grad_reduce": True, "overlap_param_gather": True}
QUEUE = "CUDA_DEVICE_MAX_CONNECTIONS"
ONE_QUEUE = {**OVERLAP, QUEUE: "1"}
TENSOR = {**ONE_QUEUE, "tensor_model_parallel_size": 2}
BRIDGE = {"versions": {"megatron-bridge": "0.8.0"}, "reset_position_ids": False}
EXPERTS = {"num_experts": 8, "moe_router_load_balancing_type": "aux_loss"}


def core(version):
    return {"versions": {"megatron-core": version}}


def advice(folder, fault, job, **options):
    """Return all the advice for a job. `job` mixes settings, variables and start line fields."""
    start = {"gpu": "NVIDIA H200", **{key: job[key] for key in ("gpu", "versions") if key in job}}
    start["environment"] = {key: value for key, value in job.items() if key.isupper()}
    start["settings"] = DEFAULTS | {
        key: value for key, value in job.items() if key not in start and not key.isupper()
    }
    if options.get("version") == 1:
        start = {}
    on_gpu = start.get("gpu") != ""
    planted, stages = fault if callable(fault) else lambda *_: fault, 4 if fault is BUBBLE else 1
    write(folder, planted, start=start, gpu=on_gpu, stages=stages, **options)
    findings = asking.document("report", folder)["findings"]
    assert findings and all(each["advice"] for each in findings)
    return " ".join(each["advice"] for each in findings)


# The fault, the words, a job that is told them, and what it takes for the job not to be.
CASES = [
    (SLOW_SYNC, "--overlap-grad-reduce --overlap-param-gather", {}, OVERLAP),
    (SLOW_SYNC, "--overlap-param-gather", {}, {"use_distributed_optimizer": False}),
    (SLOW_SYNC, "--overlap", {}, {"use_torch_fsdp2": True}),
    (SLOW_SYNC, "--overlap", {}, {"tensor_model_parallel_size": 4}),
    (SLOW_SYNC, "--", {}, BRIDGE),
    (SLOW_SYNC, "ddp.overlap_grad_reduce=True", BRIDGE, OVERLAP),
    (SLOW_SYNC, "NCCL_DEBUG=INFO", {}, {"NCCL_DEBUG": "info"}),
    (SLOW_SYNC, "NCCL", {}, {"gpu": ""}),
    (SLOW_SYNC, f"{QUEUE}=1", ONE_QUEUE, {"tensor_model_parallel_size": 2}),
    (SLOW_SYNC, f"{QUEUE}=1", ONE_QUEUE, {"context_parallel_size": 2}),
    (SLOW_SYNC, f"{QUEUE}=1", ONE_QUEUE, {"gpu": ""}),
    (SLOW_SYNC, QUEUE, ONE_QUEUE, {QUEUE: "32"}),
    (SLOW_SYNC, f"{QUEUE}=1", TENSOR | {"gpu": "NVIDIA GB200"}, {"gpu": "NVIDIA GH200 480GB"}),
    (SLOW_SYNC, "--global-batch-size", OVERLAP, {QUEUE: "1"}),
    (SLOW_SYNC, "ENABLE_TIMING=1", TENSOR | {"TORCH_NCCL_ENABLE_TIMING": "1"}, {QUEUE: "8"}),
    (SLOW_SYNC, "WAIT", {"TORCH_NCCL_BLOCKING_WAIT": "1"}, {"TORCH_NCCL_BLOCKING_WAIT": "0"}),
    (
        SLOW_SYNC,
        "DISABLE",
        {"NCCL_P2P_DISABLE": "1", "NCCL_IB_DISABLE": "1"},
        {"NCCL_P2P_DISABLE": ""},
    ),
    (STARVED, "LAUNCH_BLOCKING", {"CUDA_LAUNCH_BLOCKING": "1"}, {"CUDA_LAUNCH_BLOCKING": "0"}),
    (STARVED, "graph", {}, {"CUDA_LAUNCH_BLOCKING": "1"}),
    (STARVED, "full_iteration", {}, EXPERTS),
    (STARVED, "--cuda-graph-impl", {}, {"sft": True}),
    (STARVED, "--cuda-graph-impl", EXPERTS, {"transformer_impl": "local"}),
    (STARVED, "--cuda-graph-impl", {}, {"cuda_graph_impl": "transformer_engine"}),
    (STARVED, "--cuda-graph-modules attn", EXPERTS, {"recompute_granularity": "full"}),
    (STARVED, "--cuda-graph-scope full_iteration", core("0.17.1"), core("0.18.2")),
    (STARVED, "--optimizer-cuda-graph", {"save_interval": None}, {"save_interval": 10}),
    (STARVED, "larger --micro-batch-size", {}, {"global_batch_size": 24}),
    (SAVES, "--async-save", {}, {"async_save": True}),
    (SAVES, "--async-save", {}, {"ckpt_format": "torch"}),
    (SAVES, "--async-save", {}, {"gpu": ""}),
    (SAVES, "--async-strategy mcore", core("0.19.2") | {"async_strategy": "mcore"}, core("0.21.0")),
    (SAVES, "checkpoint.async_save=True", BRIDGE, {"async_save": True}),
    (COLLECTS, "steady-gc", {}, {"patch steady-gc": "applied"}),
    (BUBBLE, "--num-virtual-stages", {"global_batch_size": 8}, {"num_layers": 28}),
    (BUBBLE, "--num-virtual-stages", {}, {"pipeline_model_parallel_layout": "Et*8|t*8|t*8|t*8L"}),
]


@pytest.mark.parametrize(("fault", "words", "job", "change"), CASES)
def test_advice_goes_only_to_the_job_that_can_use_it(tmp_path, fault, words, job, change):
    assert words in advice(tmp_path / "can", fault, job)
    assert words not in advice(tmp_path / "cannot", fault, job | change)


def test_waits_inside_the_passes_get_no_advice_about_data_parallelism(tmp_path):
    write(tmp_path, start={"settings": DEFAULTS, "environment": {QUEUE: "1"}}, tensor=2)
    for path in tmp_path.glob("*.jsonl"):
        start, *steps = map(json.loads, path.read_text().splitlines())
        for step, kind in itertools.product(steps, ("host", "device")):
            for times in (step[f"{kind}_us"], step[f"{kind}_wait_us"]):
                times[PHASES.index("forward")] += 400_000
        path.write_text("".join(f"{json.dumps(line)}\n" for line in (start, *steps)))
    (finding,) = asking.document("report", tmp_path)["findings"]
    assert finding["cause"] == "exposed_comm" and "split the model less" in finding["advice"]
    assert "--" not in finding["advice"] and QUEUE not in finding["advice"]


def test_a_record_with_no_settings_gets_the_condition(tmp_path):
    assert "If they are off" in advice(tmp_path, SLOW_SYNC, {}, version=1)


def test_a_periodic_stall_is_put_down_to_the_log_only_at_its_interval(tmp_path):
    stall = on(range(4), range(0, 99, 5), logging=400)
    assert "raise --log-interval" in advice(tmp_path / "5", stall, {"log_interval": 5})
    assert "--log-interval" not in advice(tmp_path / "7", stall, {"log_interval": 7})


def test_a_late_rank_whose_launches_block_is_told_so(tmp_path):
    write(tmp_path, on([2], forward=300), start={"settings": DEFAULTS})
    late = tmp_path / "rank-00002.jsonl"
    blocking = '"environment":{"CUDA_LAUNCH_BLOCKING":"1"}'
    late.write_text(late.read_text().replace('"environment":{}', blocking))
    (finding,) = asking.document("report", tmp_path)["findings"]
    assert finding["ranks"] == [2] and "CUDA_LAUNCH_BLOCKING=1" in finding["advice"]


@pytest.mark.parametrize("name", advising.REMEDIES)
def test_odd_settings_break_no_wording(name):
    settings = [*names.NAMES, "num_layers", "num_experts", "tensor_model_parallel_size"]
    for value in (None, True, 0, -1, 2, 1e300, "{x}"):
        for versions in ({}, {"megatron-core": "?"}, BRIDGE["versions"]):
            odd = dict.fromkeys(settings, value) | {"pipeline_model_parallel_layout": None}
            for stages in (0, 1, 4):
                facts = {"versions": versions, "stages": stages, "slow_stage": 0}
                assert "{" not in advising.REMEDIES[name].worded(Setup(settings=odd, **facts))


_NAMED = re.compile(r"--[a-z][a-z0-9-]+|\b(?:CUDA|NCCL|TORCH|PYTORCH|NVTE|OMP)_[A-Z0-9_]+")
_PACKAGE = jobs.ROOT / "megatron/hotpath"
# Flags of Slurm and nsys, and Megatron's for recording a trace, which change no training.
_NOT_ADVICE = """
    --cpus-per-task --mem --trace --type --output --tensorboard-dir --nvtx-ranges
    --profile --use-pytorch-profiler --pytorch-profiler-collect-callstack
""".split()


def _named_in(*paths):
    """Return the flags and variables in the files' strings, apart from docstrings."""
    found = set()
    for path in paths:
        nodes = list(ast.walk(ast.parse(path.read_text())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        texts = (
            node for node in nodes if isinstance(node, ast.Constant) and node not in docstrings
        )
        found |= {name for node in texts for name in _NAMED.findall(str(node.value))}
    return found


def test_analysis_names_megatrons_flags_and_variables_only_through_the_table():
    commands = "".join(path.read_text() for path in _PACKAGE.glob("commands/*.py"))
    ours = set(re.findall(r'"(--[a-z-]+)"', commands))
    ours -= {each.megatron_lm for each in names.NAMES.values()}
    bypassing = {
        f"{path.relative_to(_PACKAGE)}: {name}"
        for path in _PACKAGE.glob("analysis/**/*.py")
        for name in _named_in(path) - ours - set(_NOT_ADVICE)
        if not name.startswith("--hotpath-")
    }
    assert not bypassing, "add a Remedy to formats/advice/table.py, and word the advice from it"


def test_the_known_sites_advise_only_what_is_in_the_table():
    table = " ".join(each.worded(Setup()) for each in advising.REMEDIES.values())
    advised = " ".join(site.advice for site in known_sites.SITES)
    assert set() < set(_NAMED.findall(advised)) <= set(_NAMED.findall(table))

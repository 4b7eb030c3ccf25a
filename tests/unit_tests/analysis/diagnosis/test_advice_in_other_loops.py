"""A job in a loop other than Megatron-LM's and Bridge's is told only what is true in that loop."""

import dataclasses
import importlib

import pytest

from megatron.hotpath.formats.advice import other_loops, table
from megatron.hotpath.formats.advice.setup import Setup
from megatron.hotpath.job import catalog
from megatron.hotpath.job.monitors.audit import listing, workers
from megatron.hotpath.job.monitors.audit.sites import Frame, Site, Tally
from tests import advising, asking
from tests.advised_options import LOOPS, all_wordings, named_in, refuse_foreign_options
from tests.records import on, write
from tests.unit_tests.analysis.diagnosis import test_advice, test_counted_causes, test_records
from tests.unit_tests.analysis.diagnosis.test_advice import BUBBLE, COLLECTS, SAVES, SLOW_SYNC

ALL = range(4)
MODEL = {"num_layers": 32, "overlap_grad_reduce": False, "use_distributed_optimizer": True}
MODEL |= {"patch steady-gc": "skipped"}
EXPERTS = {"num_moe_experts": 8, "moe_router_load_balancing_type": "none"}
FP16 = {"fp16": True}


def always(fault):
    return lambda *_: fault


# The fault, more settings, and the options of `write`.
FAULTS = {name: (case[0], {}, {}) for name, case in test_records.CASES.items()} | {
    "a slow host": (always(test_advice.STARVED), {}, {}),
    "a bubble": (always(BUBBLE), {}, {"stages": 4}),
    "a slow last stage": (on([2, 3], forward=300), {}, {"stages": 2}),
    "a slow middle stage": (on([1], forward=300), {}, {"stages": 4}),
    "uneven experts": (test_records.by_chance(600), EXPERTS, {}),
    "hot experts": (test_counted_causes.routed(lambda step: 3000), EXPERTS, {"gpu": False}),
    "a high loss scale": (on(ALL, range(1, 20), skipped_updates=1), FP16, {}),
    "overflows": (on(ALL, range(25, 43), skipped_updates=1), FP16, {}),
}


def told(folder, loop, fault, settings, start=None, **options):
    """Return all that the report says in words. verl imports Bridge, so every job here lists it."""
    line = {"loop": loop, "gpu": "NVIDIA H200", "settings": MODEL | settings}
    line |= {"versions": {"megatron-bridge": "0.5.1", "megatron-core": "0.18.2"}, **(start or {})}
    if "num_moe_experts" in settings:
        line["expert_group"] = 0
    report = asking.document("report", write(folder, fault, start=line, **options))
    assert report["findings"] and all(each["advice"] for each in report["findings"])
    words = [each[key] for each in report["findings"] for key in ("evidence", "advice")]
    return " ".join([*words, *report["warnings"], *(each["how"] for each in report["predictions"])])


@pytest.mark.parametrize("loop", ["swift", "verl", "core"])
@pytest.mark.parametrize("name", FAULTS)
def test_a_finding_names_only_the_loops_own_options(tmp_path, name, loop):
    fault, settings, options = FAULTS[name]
    refuse_foreign_options(told(tmp_path, loop, fault, settings, **options), loop)


@pytest.mark.parametrize("loop", LOOPS)
def test_no_wording_names_another_loops_option(loop):
    refuse_foreign_options(words := all_wordings(loop), loop)
    assert "recompute_granularity" in words
    assert loop in ("swift", "verl") or words == all_wordings("core")


@pytest.mark.parametrize("loop", LOOPS)
def test_the_cases_of_megatrons_loop_get_no_foreign_option(loop):
    for _, _, job, change in test_advice.CASES:
        for each in (job, job | change):
            settings = MODEL | {key: each[key] for key in each if key not in ("gpu", "versions")}
            facts = {"environment": each, "versions": each.get("versions", {}), "stages": 2}
            setup = Setup(other_loop=loop, settings=settings, world_size=8, **facts)
            words = " ".join(remedy.worded(setup) for remedy in advising.REMEDIES.values())
            refuse_foreign_options(words, loop)


@pytest.mark.parametrize(
    ("loop", "fault", "words"),
    [
        ("swift", SLOW_SYNC, "--overlap_grad_reduce true --overlap_param_gather true."),
        ("verl", SLOW_SYNC, "++engine.override_ddp_config.overlap_grad_reduce=True (in RL, write"),
        ("slime", SLOW_SYNC, "DistributedDataParallelConfig.overlap_grad_reduce=True, if the loop"),
        ("swift", COLLECTS, "If it is off, use --manual_gc true --manual_gc_steps 100"),
        ("verl", COLLECTS, "gc.disable()"),
        ("swift", SAVES, "If it is off, --async_save true"),
        ("verl", SAVES, "shortens a save. Use a longer trainer.save_freq."),
        ("nemo_rl", SAVES, "shortens a save. Save less often."),
        ("swift", BUBBLE, "ms with --virtual_pipeline_model_parallel_size 2 --overlap_p2p_comm"),
        ("verl", BUBBLE, "ms with engine.virtual_pipeline_model_parallel_size=2 (in RL"),
        ("core", BUBBLE, "8 microbatches, by doubling the batch's size"),
        ("core", test_advice.STARVED, "If a step has several microbatches, fewer and larger"),
    ],
)
def test_each_loop_gets_its_own_words(tmp_path, loop, fault, words):
    assert words in told(tmp_path, loop, always(fault), {}, stages=4 if fault is BUBBLE else 1)


def test_a_model_without_cores_ddp_is_not_told_to_change_it():
    without = Setup(other_loop="core", settings={"num_layers": 4}, world_size=4)
    with_it = dataclasses.replace(without, settings=MODEL | {"use_distributed_optimizer": False})
    for remedy in (table.OVERLAP, table.DISTRIBUTED_OPTIMIZER):
        assert remedy.fits(with_it) and not remedy.fits(without)


def test_logging_is_a_suspect_since_its_interval_is_not_recorded(tmp_path):
    words = told(tmp_path, "swift", on(ALL, range(0, 99, 5), logging=400), {})
    assert "5 steps: logging, a callback" in words and "raise --logging_steps" in words


def test_a_variable_that_the_framework_sets_gets_another_value(tmp_path):
    start = {"environment": {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}}
    assert "set it to 8" in told(tmp_path, "swift", always(SLOW_SYNC), {}, start)


def test_each_core_name_is_a_field_of_that_config():
    modules = {
        "TransformerConfig": "transformer",
        "DistributedDataParallelConfig": "distributed",
        "OptimizerConfig": "optimizer",
        "BlendedMegatronDatasetConfig": "datasets.blended_megatron_dataset_config",
    }
    for name in {*other_loops.CORE.values(), *named_in(all_wordings("core"))}:
        config, field = name.split(".")
        cls = getattr(importlib.import_module(f"megatron.core.{modules[config]}"), config)
        assert field in {each.name for each in dataclasses.fields(cls)}, name


def test_the_idle_patches_exist():
    assert {patch.name for patch in catalog.PATCHES} > other_loops.IDLE_PATCHES


def audited(file, function, loop, state="skipped"):
    site = Site("host_sync", "item", "optimizer", "", False, (Frame(file, 7, function),))
    audit = listing.RankAudit({site: Tally(1, 0.1)}, workers.WorkerAudit())
    states = dict.fromkeys((patch.name for patch in catalog.PATCHES), state)
    return "\n".join(listing.lines({0: audit}, range(5, 7), states, gpu=True, loop=loop))


@pytest.mark.parametrize("state", ["skipped", "disabled", "applied"])
@pytest.mark.parametrize(
    ("file", "function"),
    [
        ("megatron/core/optimizer/clip_grads.py", "get_grad_norm_fp32"),
        ("megatron/core/optimizer/clip_grads.py", "count_zeros_fp32"),
        ("megatron/core/distributed/param_and_grad_buffer.py", "check_grads"),
    ],
)
def test_the_audit_offers_no_patch_that_needs_a_known_loop(file, function, state):
    assert "` patch" in audited(file, function, "", state)
    lines = audited(file, function, "verl", state)
    assert "No patch removes it in this loop." in lines and "` patch" not in lines
    assert "--" not in lines


def test_the_audit_offers_the_patches_that_work_in_any_loop():
    file = "megatron/core/pipeline_parallel/p2p_communication.py"
    assert "HOTPATH_ENABLE=pipeline-waits removes" in audited(file, "_communicate", "slime")


def test_another_loops_own_train_is_not_taken_for_megatrons():
    assert "loss scale" in audited("/mine/training/training.py", "train", "")
    assert "loss scale" not in audited("/mine/training/training.py", "train", "core")

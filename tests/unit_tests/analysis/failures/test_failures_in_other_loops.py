"""The failure of a job in another loop names only that loop's options, and no command of ours."""

import pytest

from megatron.hotpath.formats.memory import HostMemory
from tests import records
from tests.advised_options import LOOPS, refuse_foreign_options
from tests.unit_tests.analysis.failures import test_failures as cases
from tests.unit_tests.analysis.failures.test_failures import GIB, raised, state

MODEL = {"num_layers": 4, "overlap_grad_reduce": False, "use_distributed_optimizer": False}
FULL = state(75, 76, 1, 2)  # with Megatron-LM's flags, as slime has them


def dead(folder, loop, rank_1, others=None, recorded=True):
    """Return the failure. A job that is not `recorded` has only heartbeats, as in start-up."""
    if recorded:
        start = {"loop": loop, "settings": MODEL, "gpu": "NVIDIA H200"}
        records.write(folder, steps=range(1, 2), time=1.0, start=start)
    others = raised("Connection reset", secondary=True) if others is None else others
    failure = cases.dead(folder, rank_1 | {"loop": loop}, others | {"loop": loop})
    assert failure["advice"] and failure["command"] is None
    refuse_foreign_options(failure["advice"], loop)
    return failure


def ran_out(gpu=FULL, phase="forward"):
    return raised("No room", "gpu_memory", gpu, phase) | {"steps_done": 1}


@pytest.mark.parametrize("recorded", [True, False])
@pytest.mark.parametrize("loop", ["swift", "verl", "slime"])
@pytest.mark.parametrize("name", cases.CAUSES)
def test_why_a_gpu_ran_out(tmp_path, name, loop, recorded):
    gpu, cause, _ = cases.CAUSES[name]
    assert dead(tmp_path, loop, ran_out(gpu), recorded=recorded)["memory"]["cause"] == cause


@pytest.mark.parametrize(
    ("loop", "phase", "words"),
    [
        ("swift", "forward", "--recompute_granularity full --recompute_method uniform"),
        ("verl", "forward", "++engine.override_transformer_config.recompute_granularity=full"),
        ("nemo_rl", "forward", "TransformerConfig.recompute_granularity='full'"),
        ("core", "optimizer", "DistributedDataParallelConfig.use_distributed_optimizer=True and"),
        ("verl", "evaluation", "Give the forward-only passes smaller microbatches"),
        ("verl", "outside", "what runs between updates"),
        ("slime", "offload", "what runs between updates"),
    ],
)
def test_a_job_that_ran_out_gets_its_loops_words(tmp_path, loop, phase, words):
    assert words in dead(tmp_path, loop, ran_out(phase=phase))["advice"]


def test_torchs_message_alone_brings_no_plan(tmp_path):
    text = (
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total "
        "capacity of 80.00 GiB of which 1.00 GiB is free. 75.00 GiB is allocated by PyTorch, and "
        "1.00 GiB is reserved by PyTorch but unallocated."
    )
    assert dead(tmp_path, "core", raised(text))["memory"]["cause"] == "too_large"


@pytest.mark.parametrize("recorded", [True, False])
@pytest.mark.parametrize(
    ("loop", "words"),
    [("swift", "--dataloader_num_workers"), ("verl", "data.num_workers"), ("core", "fewer loader")],
)
def test_workers_that_fill_the_host(tmp_path, loop, words, recorded):
    full = {"host_memory": HostMemory(GIB, 90 * GIB, 99 * GIB, 100 * GIB, True, 0)}
    assert words in dead(tmp_path, loop, full, recorded=recorded)["advice"]


def test_an_offload_that_fills_the_host(tmp_path):
    failed = raised("MemoryError", "host_memory", phase="offload")
    assert "offload less" in dead(tmp_path, "verl", failed)["advice"]


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("name", cases.ERRORS)
def test_the_advice_for_an_error(tmp_path, name, loop):
    rank_1, others, evidence, _ = cases.ERRORS[name]
    failure = dead(tmp_path, loop, rank_1, others, recorded=False)
    assert evidence in failure["evidence"]
    assert ("DatasetConfig.path_to_cache" in failure["advice"]) == ("cache" in name)


def test_a_nan_in_a_forward_only_pass_is_not_put_down_to_validation(tmp_path):
    failure = dead(tmp_path, "verl", raised(kind="nan", phase="evaluation"))
    assert failure["kind"] == "nan" and "validation" not in failure["advice"]


def test_the_loops_own_exit_code_is_no_nan(tmp_path):
    assert dead(tmp_path, "core", {"ending": "exit", "exit_code": 17})["kind"] == "error"

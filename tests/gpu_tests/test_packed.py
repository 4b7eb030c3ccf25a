"""Packed sequences: stock's numbers with one wait a step, and never a stale length."""

import copy
import pickle
import re
from pathlib import Path

import pytest
import torch

from megatron.hotpath.job.patches.batch import host_copies
from tests import comparing, jobs, sft
from tests.gpu_tests import gpu

IN_BACKWARD = "torch.autograd.function.apply"
HERE = Path(__file__).parent
FLAGS = [*jobs.MODEL, *jobs.OVERLAP, "--bf16", "--swiglu", "--disable-bias-linear"]
FLAGS += ["--position-embedding-type", "rope", "--mtp-num-layers", 1, "--num-layers", 1]
FLAGS += ["--global-batch-size", 4, "--train-iters", 5, "--log-interval", 100]
# Megatron adds an evaluation's tokens to the FLOPs of the step that follows it.
EVALUATION = ["--split", "75,25,0", "--eval-interval", 4, "--eval-iters", 1]


@pytest.mark.parametrize(
    ("version", "layout"),
    [("0.19.2", [*comparing.TP, "--no-rope-fusion"]), ("0.21.0", ["--context-parallel-size", 2])],
    ids=["tensor", "context"],
)
def test_sft_has_stocks_numbers_and_waits_once(tmp_path, version, layout):
    options = {"script": HERE / "moving_boundary.py", "env": sft.environment(tmp_path)}
    options |= {"layers": "engine", "ranks": 2, "core_version": version}
    stock, patched = gpu.stock_and_patched(
        tmp_path, *FLAGS, *sft.flags(tmp_path), *EVALUATION, *layout, **options
    )
    assert jobs.numbers(patched) == jobs.numbers(stock)
    flops = [re.findall(r"FLOPs: (\S+)", job.output) for job in (stock, patched)]
    assert flops[0] == flops[1] and len(set(flops[0])) == 5
    for before, after in zip(stock.steps, patched.steps, strict=True):
        assert before[2]["runtime_waits"] > 40
        # With context parallelism and flash attention, Transformer Engine's backward pass reads.
        engines = after[2]["waits"].pop(IN_BACKWARD, 0)
        assert engines == before[2]["waits"].get(IN_BACKWARD, 0)
        assert (after[2]["runtime_waits"] - engines, after[2]["waits"]) == (1, {gpu.GATE: 1})
        assert after[1]["runtime_waits"] - engines > 1  # the edited lengths were read from the GPU


def test_a_peer_gets_stocks_batch_on_every_stage(tmp_path):
    script = [HERE / "share_packed_batch.py"]
    job = gpu.run(tmp_path, script=script, layers="engine", ranks=2)
    assert [output.count("the same") for output in job.outputs] == [16, 16]


@pytest.mark.parametrize(
    ("layers", "flags", "advice"),
    [
        ("local", [], "--sft needs Transformer Engine"),
        ("engine", ["--data-path", "gone.jsonl"], "'gone.jsonl' does not exist"),
        ("engine", ["--tokenizer-type", "HuggingFaceTokenizer"], "SFTTokenizer"),
    ],
)
def test_what_cannot_work_is_refused_in_one_line(tmp_path, layers, flags, advice):
    options = {"layers": layers, "env": sft.environment(tmp_path), "check": False}
    job = gpu.run(tmp_path, *FLAGS, *sft.flags(tmp_path), *flags, **options)
    assert job.codes == [2] and "Traceback" not in job.output
    assert advice in job.output.splitlines()[-1]


def uploaded(number):
    source = torch.tensor([number], dtype=torch.int32)
    host_copies.watch_upload(source)
    tensor = source.cuda()
    source.zero_()  # a loader may reuse its buffer
    return tensor


@pytest.fixture
def inside_a_step(values):
    """Return a function that calls another as Megatron's schedule would."""
    yield eval("lambda f, *args: f(*args)", {"__name__": "megatron.core.pipeline_parallel.any"})
    host_copies.clear()


def reassign(tensor):
    tensor.data = tensor + 1


@pytest.mark.parametrize(
    "edit", [lambda t: t.add_(1), lambda t: t[0].add_(1), lambda t: t.detach().add_(1), reassign]
)
def test_an_edited_tensor_answers_from_the_gpu(inside_a_step, edit):
    tensor = inside_a_step(uploaded, 5)
    assert host_copies.on_host(tensor[0]) == tensor.item() == 5 and type(tensor) is torch.Tensor
    edit(tensor)
    assert tensor.item() == 6 and host_copies.on_host(tensor[0]) is None


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda t: pickle.loads(pickle.dumps(t))])
def test_a_copy_has_none_of_our_methods(inside_a_step, duplicate):
    other = duplicate(inside_a_step(uploaded, 5))
    assert vars(other) == {} and other.add_(1).item() == 6


def test_a_script_that_writes_where_torch_does_not_count_reads_the_gpu(inside_a_step):
    def script():
        tensor = uploaded(5)
        tensor.data.add_(1)
        return tensor.item()

    assert inside_a_step(script) == 6


def write_unseen(tensor):
    tensor.data.add_(1)


def pass_the_gate():
    with host_copies.checked_by_the_gate():
        pass


def test_a_hidden_write_in_the_first_step_turns_the_copies_off(inside_a_step):
    for _ in range(2):
        write_unseen(tensor := inside_a_step(uploaded, 5))
        assert tensor.item() == 6
        pass_the_gate()


def test_a_hidden_write_that_begins_later_stops_the_job_at_the_gate(inside_a_step):
    for _ in range(2):
        assert inside_a_step(uploaded, 5).item() == 5
        pass_the_gate()
    write_unseen(tensor := inside_a_step(uploaded, 5))
    tensor.item()
    with pytest.raises(RuntimeError, match="--hotpath-disable packed-lengths"):
        pass_the_gate()

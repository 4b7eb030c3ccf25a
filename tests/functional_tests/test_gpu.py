"""The step on one GPU, with plain torch."""

import gzip
import json

import pytest
import torch

from megatron.hotpath import host_order
from tests import jobs

pytestmark = pytest.mark.gpu

FLAGS = [*jobs.MODEL, *jobs.MOCK, *jobs.OVERLAP, "--ddp-bucket-size", 10000, "--clip-grad", 0.05]
FLAGS += ["--train-iters", 30, "--log-interval", 100, "--tensorboard-dir", "tb", "--num-workers", 1]
FLAGS += ["--nvtx-ranges", "--exit-duration-in-mins", 60]
GPU = {"ranks": 1, "device": "cuda"}


@pytest.mark.parametrize("precision", [[], ["--bf16"]], ids=["fp32", "bf16"])
def test_one_wait_and_the_same_numbers(tmp_path, precision):
    options = GPU | {"plan": {2: {"count_waits": True}}}
    stock = jobs.probe(tmp_path / "a", *FLAGS, *precision, "--hotpath-disable", "all", **options)
    patched = jobs.probe(tmp_path / "b", *FLAGS, *precision, **options)
    assert sum(stock.steps[0][9]["waits"].values()) > 50
    assert [s["waits"] for s in patched.steps[0][3:-1]] == [{"megatron.hotpath.late.read": 1}] * 26
    assert all(step["grad_norm"] > 0.05 for step in stock.steps[0])
    assert jobs.numbers(patched) == jobs.numbers(stock)


def test_the_cuda_runtime_sees_one_synchronisation_a_step(tmp_path):
    window = ["--profile-step-start", 5, "--profile-step-end", 8]
    jobs.run(tmp_path, *FLAGS, "--bf16", "--profile", "--use-pytorch-profiler", *window, **GPU)
    trace = json.loads(gzip.decompress((tmp_path / "torch_profile/rank-0.json.gz").read_bytes()))
    events = [event for event in trace["traceEvents"] if "dur" in event]
    starts = sorted(
        event["ts"]
        for event in events
        if event["cat"] == "user_annotation" and event["name"].endswith(".train_step")
    )
    blocking = [
        event["name"]
        for event in events
        if event["cat"] in ("cuda_runtime", "cuda_driver")
        and ("Synchronize" in event["name"] or event["name"] == "cudaMemcpy")
        and starts[0] <= event["ts"] < starts[-1]
    ]
    assert len(starts) == 3
    assert blocking == ["cudaStreamSynchronize"] * 2


@pytest.mark.parametrize("length", [1, 7, 28, 197, 399])
def test_the_device_rounds_the_norm_as_the_host_does(length):
    trials = torch.randn(length, 300).exp()
    on_device = host_order.norm(trials.cuda(), host_order.order_for(length))
    assert on_device.tolist() == [torch.norm(t.contiguous()).item() for t in trials.unbind(1)]

"""What the simulated GPU cannot show, and whether it shows the rest truly."""

import gzip
import json
import sys

import pytest
import torch

from megatron.hotpath.job.patches.waits import host_order
from tests import jobs, simgpu
from tests.gpu_tests import gpu

FLAGS = [*jobs.SMALL, "--clip-grad", 0.05, "--log-interval", 100, "--tensorboard-dir", "tb"]
FLAGS += ["--train-iters", 9, "--nvtx-ranges"]


@pytest.mark.skipif(simgpu.active(), reason="needs a real GPU, for CUPTI")
def test_the_profiler_sees_one_synchronisation_a_step(tmp_path):
    window = ["--profile-step-start", 5, "--profile-step-end", 8]
    gpu.run(tmp_path, *FLAGS, "--profile", "--use-pytorch-profiler", *window)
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


@pytest.mark.skipif(simgpu.active(), reason="needs a real GPU, for its rounding")
def test_the_device_rounds_the_norm_as_the_host_does():
    for length in (1, 7, 28, 197, 399):
        trials = torch.randn(length, 300).exp()
        on_device = host_order.norm(trials.cuda(), host_order.order_for(length))
        assert on_device.tolist() == [torch.norm(t.contiguous()).item() for t in trials.unbind(1)]


@pytest.mark.parametrize("patches", [gpu.STOCK, []], ids=["stock", "patched"])
def test_the_simulation_without_values_counts_as_this_gpu_does(tmp_path, patches):
    """Where this GPU is itself simulated, that compares the simulation's two modes."""
    flags = [*FLAGS, *patches, "--train-iters", 5]
    prefix = [sys.executable, "-m", "tests.simgpu", "env", "SIMGPU_VALUES=0"]
    here = gpu.probe(tmp_path / "here", *flags)
    simulated = gpu.probe(tmp_path / "simulated", *flags, prefix=prefix)
    assert here.steps[0][3]["loss"] > 1 and simulated.steps[0][3]["loss"] == 0
    for count in ("runtime_waits", "pageable_reads", "waits", "file_calls"):
        assert simulated.steps[0][3][count] == here.steps[0][3][count], count

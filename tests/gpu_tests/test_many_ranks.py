"""Layouts of more ranks than a test can start, as the first of eight and without values."""

import pytest

from tests import comparing, jobs, simgpu, venvs
from tests.comparing import SAMPLES
from tests.gpu_tests import gpu

pytestmark = pytest.mark.skipif(
    not simgpu.active(), reason="only a simulated GPU runs without peers"
)

FLAGS = [*jobs.SMALL, "--global-batch-size", 32, "--log-interval", 100, "--train-iters", 5]


def waits(folder, *flags):
    options = {"layers": "engine", "values": False, "env": {"SIMGPU_WORLD_SIZE": 8}}
    step = gpu.probe(folder, *FLAGS, *flags, **options).steps[0][3]
    assert step["file_calls"] == 0
    return step


def test_tensor_and_pipeline_parallel(tmp_path):
    flags = ["--tensor-model-parallel-size", 2, "--pipeline-model-parallel-size", 2]
    step = waits(tmp_path, *flags, "--sequence-parallel")
    # The first stage sends and receives in 8 + 1 batches, for its 8 microbatches.
    assert step["waits"] == {gpu.P2P: 9, SAMPLES: 2, gpu.GATE: 1} and step["runtime_waits"] == 12


def test_experts(tmp_path):
    flags = ["--num-experts", 8, "--expert-model-parallel-size", 4, "--disable-bias-linear"]
    step = waits(tmp_path, *flags, "--moe-token-dispatcher-type", "alltoall", "--moe-grouped-gemm")
    assert step["runtime_waits"] == 2 * 2 + 1  # token counts, in 2 layers and 2 microbatches


CONTEXTS = """
import atexit, torch
from megatron.hotpath.gpt import main

gpus = range(torch.cuda.device_count())
atexit.register(lambda: print("contexts", [n for n in gpus if torch._C._cuda_hasPrimaryContext(n)]))
main()
"""


def test_a_rank_opens_no_context_on_anothers_gpu_when_it_exits_early(tmp_path):
    venvs.write_files(tmp_path, {"contexts.py": CONTEXTS})
    flags = [*comparing.BASE, "--exit-interval", 3]
    job = gpu.run(tmp_path, *flags, ranks=2, script=["contexts.py"], forked=False)
    assert "contexts [1]" in job.outputs[1]

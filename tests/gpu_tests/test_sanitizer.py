"""torch's CUDA sanitizer, which finds a tensor that two streams use with no order between them.

It sees torch's operations, and not what NCCL or Transformer Engine do inside.
"""

from tests import comparing, jobs, venvs
from tests.gpu_tests import gpu

FLAGS = [*comparing.BASE, *jobs.OVERLAP, "--bf16", "--position-embedding-type", "rope"]
FLAGS += ["--train-iters", 4, "--global-batch-size", 4, "--log-interval", 2]
SANITIZED = {"TORCH_CUDA_SANITIZER": 1, "TORCHDYNAMO_DISABLE": 1}
RACE = """
import torch
from megatron import hotpath

hotpath.install()
from megatron.hotpath.gpt import main
from megatron.hotpath.job.step import lazy

read = lazy.read

def read_on_another_stream(tensor=None):
    with torch.cuda.stream(torch.cuda.Stream()):
        return read(tensor if tensor is None else tensor + 0)

lazy.read = read_on_another_stream
main()
"""


def run(folder, **options):
    return gpu.run(folder, *FLAGS, values=False, env=SANITIZED, forked=False, **options)


def test_a_patched_job_has_no_race(tmp_path):
    job = run(tmp_path)
    assert "CSAN" not in job.output and "patches called: " in job.output
    assert max(job.logged("grad norm")) == 4


def test_a_race_at_the_gate_would_be_found(tmp_path):
    venvs.write_files(tmp_path, {"race.py": RACE})
    job = run(tmp_path, script=["race.py"], check=False)
    assert job.codes == [1] and "CSAN detected a possible data race" in job.output
    assert "read_on_another_stream" in job.output

"""A GPU that is stuck while its host runs ahead."""

import json
import sys

from tests import jobs, venvs
from tests.comparing import PP
from tests.gpu_tests import gpu
from tests.hanging import SOON, hang


def test_a_stuck_stream_is_named_though_all_stacks_are_alike(tmp_path):
    # One layer and one microbatch, so that the launch queue does not fill before the gate.
    flags = [*SOON, "--num-layers", 1, "--global-batch-size", 4]
    found, *_ = hang(tmp_path, "stream", 1, *flags, run=gpu.run, ranks=2, layers="engine")
    assert [(c["rank"], c["phase"]) for c in found["culprits"]] == [(1, "forward")]
    assert len({tuple(group["stack"]) for group in found["stacks"]}) == 1
    assert "its GPU has not finished forward" in found["evidence"]


def test_a_pipeline_that_stalls_on_nccl_has_its_culprit(tmp_path):
    found, *_ = hang(tmp_path, "sleep", 1, *PP, run=gpu.run, ranks=2, until=["stalled"])
    assert [(c["rank"], c["line"].split()[-1]) for c in found["culprits"]] == [(1, "planted_sleep")]


ASKING = """
import json, torch
from concurrent.futures import ThreadPoolExecutor
from megatron.hotpath.engine import Engine, Patch
from megatron.hotpath.job.step import graph_capture

Engine([Patch("watchdog", "", graph_capture.swaps())], {}).install()
torch.cuda.set_device(torch.cuda.device_count() - 1)
x = torch.ones(2, device="cuda")

def ask():
    with ThreadPoolExecutor() as pool:
        return pool.submit(graph_capture.outside_graph_capture, torch.cuda.current_device).result()

with torch.cuda.graph(torch.cuda.CUDAGraph()):
    x += 1
    during = ask()
print(json.dumps([during, ask(), x.device.index]))
"""


def test_our_thread_asks_nothing_during_a_capture_and_else_on_the_ranks_own_gpu():
    done = venvs.run(sys.executable, "-c", ASKING, env=jobs.environment("cuda"))
    during, after, own = json.loads(done.stdout)
    assert (during, after) == (None, own)

"""What the other tests measure with. On a real GPU, these check the simulation's rules."""

import json
import sys
import time
from pathlib import Path

import pytest
import torch

from tests import jobs, venvs
from tests.gpu_tests import gpu

# An action -> the waits that CUDA's runtime sees in it.
KNOWN_WAITS = {
    "x + 1": 0,
    "x.sum().item()": 1,
    "x.tolist()": 1,
    "torch.ones(2).cuda()": 1,
    "pinned.cuda(non_blocking=True)": 0,
    "pinned.copy_(x, non_blocking=True)": 0,
    "torch.cuda.synchronize()": 1,
    "torch.cuda.current_stream().record_event().synchronize()": 1,
    "torch.cuda.current_stream().record_event().query()": 0,
    "(weight * 2).sum().backward()": 1,  # its hook reads, on autograd's thread
}
HIDDEN_WAIT = "torch.ones(2).copy_(x, non_blocking=True)"
COUNT = """
import ctypes, json, sys, torch
names = "runtime_waits", "pageable_reads"
counters = [ctypes.c_long.in_dll(ctypes.CDLL(None), name) for name in names]
x, pinned = torch.ones(2, device="cuda"), torch.ones(2).pin_memory()
weight = x.clone().requires_grad_()
weight.register_hook(lambda gradient: print(gradient.tolist(), file=sys.stderr))
counts = {}
for action in sys.argv[1:] * 2:  # the first time, kernels are loaded
    before = [counter.value for counter in counters]
    exec(action)
    counts[action] = [counter.value - was for counter, was in zip(counters, before)]
print(json.dumps(counts))
"""
UNDER_CAPTURE = """
import torch
x = torch.ones(2, device="cuda")
with torch.cuda.graph(torch.cuda.CUDAGraph()):
    x += 1
    print("captured", flush=True)
    {}
    print("and went on", flush=True)
"""


def python(*arguments, check=True, **env):
    return venvs.run(sys.executable, "-c", *arguments, env=jobs.environment(**env), check=check)


def test_known_waits_are_counted():
    counts = json.loads(python(COUNT, *KNOWN_WAITS, HIDDEN_WAIT).stdout)
    assert counts.pop(HIDDEN_WAIT) == [0, 1]
    assert {action: waits for action, (waits, _) in counts.items()} == KNOWN_WAITS
    assert counts["pinned.copy_(x, non_blocking=True)"] == [0, 0]


def test_values_keep_the_waits_of_masks_and_repeats():
    known = {
        "x[x > 0] = 1": 0,
        "x[x > 0] = x + 1": 1,
        "x.repeat_interleave(x.long().clamp(1, 1), output_size=2)": 0,
    }
    counts = json.loads(python(COUNT, *known, SIMGPU_VALUES=1).stdout)
    assert {action: waits for action, (waits, _) in counts.items()} == known


def test_a_kernel_of_known_length_is_measured_and_waited_for():
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(1)
    torch.cuda.synchronize()
    began = time.perf_counter()
    start.record()
    torch.cuda._sleep(1_000_000_000)  # cycles
    end.record()
    assert not end.query()
    end.synchronize()
    waited_ms = 1000 * (time.perf_counter() - began)
    assert 300 < start.elapsed_time(end) < 1100  # a clock of 1 to 3 GHz
    assert start.elapsed_time(end) <= waited_ms


def test_streams_run_side_by_side_until_one_waits_for_the_other():
    busy, other = torch.cuda.Stream(), torch.cuda.Stream()
    with torch.cuda.stream(busy):
        torch.cuda._sleep(1_000_000_000)
    other.synchronize()
    assert not busy.query()
    other.wait_stream(busy)
    other.synchronize()
    assert busy.query()


@pytest.mark.parametrize("wait", ["x.sum().item()", "torch.cuda.synchronize()"])
def test_a_wait_under_capture_raises(wait):
    done = python(UNDER_CAPTURE.format(wait), check=False)
    assert done.returncode and done.stdout == "captured\n"
    assert "when stream is capturing" in done.stderr or "during CUDA graph capture" in done.stderr


def test_a_graph_computes_at_each_replay_and_not_at_its_capture(values):
    total, graph = torch.zeros(2, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        total += 1
    assert total.tolist() == [0, 0]
    graph.replay(), graph.replay()
    assert total.tolist() == [2, 2]


def test_memory_runs_out():
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(torch.cuda.mem_get_info()[1] + 1, dtype=torch.uint8, device="cuda")


def test_a_process_group_that_has_been_used_can_be_destroyed(values):
    dist = torch.distributed
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    dist.all_reduce(one := torch.ones(1, device="cuda"))
    dist.destroy_process_group()
    assert one.item() == 1


def test_comparisons_answer_from_the_values(values):
    ones = torch.ones(3, device="cuda")
    for same in (torch.equal, torch.allclose):
        assert same(ones, ones * 1) and not same(ones, ones * 2)


def _written(x, mask, value):
    x[mask] = value
    return x


def _gradient_through_a_mask(x):
    x[x > 2].square().sum().backward()
    return x.grad.data


def _nested_rows(x):
    offsets = x.new_tensor([0, 1, 4, 6], dtype=torch.long)
    rows = torch.nested.nested_tensor_from_jagged(x.flatten(), offsets).unbind()
    return torch.stack([row.sum() for row in rows])


SHAPED_BY_VALUES = {
    "repeats": lambda x: x.repeat_interleave(x[0].long(), dim=1),
    "repeats of a known size": lambda x: x.repeat_interleave(x[0].long(), dim=1, output_size=3),
    "a mask's write": lambda x: _written(x, x > 2, -x[0]),
    "a mask's write of columns": lambda x: _written(x, (slice(None), x[0] > 0), -x[:, :2]),
    "a mask's fill": lambda x: _written(x, x > 2, 7),
    "a mask's gradient": lambda x: _gradient_through_a_mask(x.requires_grad_()),
    "a nested tensor's rows": _nested_rows,
}


@pytest.mark.parametrize("action", SHAPED_BY_VALUES.values(), ids=SHAPED_BY_VALUES)
def test_a_shape_that_depends_on_values_is_the_cpus(values, action):
    on_gpu, on_cpu = (action(torch.arange(6.0, device=d).view(2, 3)) for d in ("cuda", "cpu"))
    assert on_gpu.tolist() == on_cpu.tolist()


def test_fused_kernels_agree_with_plain_torch_on_packed_sequences(tmp_path):
    gpu.need("engine", ranks=2)
    script = Path(__file__).with_name("compare_kernels.py")
    job = gpu.run(tmp_path, script=[script], layers="engine", ranks=2)
    assert all(output.count(" agrees\n") == 9 for output in job.outputs)

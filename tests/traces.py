"""Small traces in the profiler's own format. Times are microseconds after `clock`."""

import json
from itertools import count

from megatron.hotpath.commands import main

PID, AUTOGRAD_TID, BACKGROUND_TID = 100, 101, 102
ALL_REDUCE = "ncclDevKernel_AllReduce_Sum_bf16_RING_LL(ncclDevKernelArgsStorage<4096ul>)"
NODE = "autograd::engine::evaluate_function: torch::autograd::AccumulateGrad"


class TraceBuilder:
    def __init__(self, rank=0, world_size=1, clock=1.7e15):
        self.events = []
        self.job = {"rank": rank, "world_size": world_size}
        self.clock = clock
        self._correlations = count(1)

    def add(self, cat, name, ts, dur, tid=PID, pid=PID, **args):
        event = {"ph": "X", "cat": cat, "name": name, "pid": pid, "tid": tid}
        self.events.append(event | {"ts": self.clock + ts, "dur": dur, "args": args})
        return self

    def step(self, number, ts, dur):
        return self.label(f"ProfilerStep#{number}", ts, dur)

    def label(self, name, ts, dur, tid=PID):
        return self.add("user_annotation", name, ts, dur, tid)

    def frames(self, names, ts, dur, tid=PID):
        """Nested Python frames, the last of which lasts `dur`."""
        for depth, name in enumerate(reversed(names)):
            self.add("python_function", name, ts - depth, dur + 2 * depth, tid)
        return self

    def runtime(self, name, ts, dur, tid=PID):
        return self.add("cuda_runtime", name, ts, dur, tid)

    def kernel(self, ts, dur, name="gemm", launch=None, cat="kernel"):
        correlation = next(self._correlations)
        if launch is not None:
            self.add("cuda_runtime", "cudaLaunchKernel", launch, 5, correlation=correlation)
        return self.add(cat, name, ts, dur, tid=7, pid=0, correlation=correlation)

    def write(self, folder, name=None):
        folder.mkdir(parents=True, exist_ok=True)
        path = folder / (name or f"rank-{self.job['rank']}.json")
        path.write_text(json.dumps({"distributedInfo": self.job, "traceEvents": self.events}))
        return path


def steady(steps=3, idle=0, **kwargs):
    """Steps of 100 ms. The GPU rests for `idle` us from 40 ms into each."""
    trace = TraceBuilder(**kwargs)
    for step in range(steps):
        t = step * 100_000
        trace.step(step + 1, t, 99_990)
        trace.kernel(t + 20, 39_980, launch=t + 10)
        trace.kernel(t + 40_000 + idle, 59_990 - idle, launch=t + 39_990 + idle)
    return trace


def run_json(capsys, *args):
    assert main(["trace", *map(str, args), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def blamed(result):
    return [(finding["cause"], finding["ranks"]) for finding in result["findings"]]

"""The parts of the memory monitors that need no GPU."""

import traceback

import pytest
import torch
from torch.distributed.checkpoint import CheckpointException

from megatron.hotpath.formats.memory import Peak
from megatron.hotpath.job.loops import MEGATRON_LM
from megatron.hotpath.job.monitors.capture import memory
from megatron.hotpath.job.monitors.oom import launch, modules
from megatron.hotpath.job.monitors.oom.peaks import Counter, Reading, peak_between
from megatron.hotpath.job.monitors.watchdog.progress import Progress

BEFORE = Reading(Counter(current=60, peak=90, allocated=500), Counter(70, 100, 100))


@pytest.mark.parametrize(
    ("after", "peak"),
    [
        (Reading(Counter(60, 95, 900), Counter(110, 110, 140)), Peak(95, 110, 95)),
        (Reading(Counter(60, 90, 900), Counter(80, 100, 110)), Peak(80, 80, 60)),
        (Reading(Counter(60, 90, 502), Counter(70, 100, 100)), Peak(62, 70, 60)),
        (Reading(Counter(60, 65, 30), Counter(70, 70, 0)), Peak(90, 100, 65)),
    ],
    ids=["a new record", "bound by what was reserved", "by what was allocated", "after a reset"],
)
def test_a_periods_peak_without_resetting_torchs(after, peak):
    assert peak_between(BEFORE, after) == peak


def test_only_megatrons_flags_are_stored_and_no_secret(monkeypatch):
    known = "--num-layers --data-path --valid-data-path --wandb-project --tokenizer-model --lr"
    monkeypatch.setattr(type(MEGATRON_LM), "flags", set(known.split()))
    words = """
        --num-layers=4 --data-path 0.5 /a 0.5 /b --valid-data-path /c --db postgres://me:PW@db
        --wandb-project secret-model --tokenizer-model https://me:PW@host/tokens --lr -1e-3
    """
    found = launch.describe("/my/script.py", words.split())
    assert " ".join(found.flags) == (
        "--num-layers 4 --mock-data --tokenizer-model https://[redacted]@host/tokens --lr -1e-3"
    )
    assert found.own_flags == ["--db"]
    assert launch.describe("/my/bridge.py", ["--recipe", "llama", "train.lr=1"]) is None


def test_the_nearest_weight_to_an_operation_in_backward():
    layer, seen = torch.nn.Linear(2, 2, bias=False), []
    projected = layer(torch.ones(1, 2))
    for each in projected, (output := projected.relu()):
        each.register_hook(lambda gradient: seen.append(modules.backward_node()))
    output.sum().backward()
    assert seen == [
        ("ReluBackward0", id(layer.weight), False),
        ("MmBackward0", id(layer.weight), True),
    ]
    assert modules.backward_node() is None


def noted(error):
    progress = Progress()
    progress.note_error(error)
    return progress.failure.kind, progress.failure.secondary


def failed_load(rank):
    own = torch.cuda.OutOfMemoryError("no room"), traceback.StackSummary()
    return CheckpointException("read", {rank: own})


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (failed_load(0), ("gpu_memory", False)),
        (failed_load(3), ("error", True)),
        (
            RuntimeError(f"NCCL error {'.' * 900} Cuda failure 2 'out of memory'"),
            ("gpu_memory", False),
        ),
        (RuntimeError("NCCL error: remote process exited"), ("error", True)),
        (RuntimeError("Triton Error [CUDA]: out of memory"), ("gpu_memory", False)),
        (RuntimeError("DataLoader worker (pid 7) is killed by signal: Killed."), ("killed", False)),
    ],
)
def test_whose_error_it_is(error, expected):
    assert noted(error) == expected


def test_the_lines_that_hold_most_at_the_peak_and_at_the_end():
    def event(action, address, size, line):
        stack = [{"filename": "/model.py", "line": line, "name": "f"}]
        return {"action": action, "addr": address, "size": size, "frames": stack}

    def block(address, size, frames=()):
        state = {"state": "active_allocated", "size": 512}
        return state | {"address": address, "requested_size": size, "frames": list(frames)}

    history = [event("alloc", 1, 30, 1), event("alloc", 2, 5, 2), event("free_requested", 1, 30, 9)]
    blocks = [block(0, 100), block(2, 5, history[1]["frames"])]
    segments = [{"device": 0, "total_size": 200, "blocks": blocks}]
    use = memory.summarize({"segments": segments, "device_traces": [history]}, 0)
    assert (use.peak_bytes, use.held_bytes, use.reserved_bytes) == (135, 105, 200)
    assert (use.older_peak_bytes, use.older_held_bytes) == (100, 100)
    lines = [(each.line, each.peak_bytes, each.held_bytes) for each in use.holders]
    assert lines == [("/model.py:1 in f", 30, 0), ("/model.py:2 in f", 5, 5)]

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron.hotpath.analysis.sources.traces.host_run import load_host_run
from megatron.hotpath.analysis.sources.traces.intervals import Intervals
from megatron.hotpath.analysis.sources.traces.loading import summarize_file
from megatron.hotpath.analysis.sources.traces.names import Kind, classify
from megatron.hotpath.analysis.sources.traces.summary import DeviceTime
from megatron.hotpath.base.errors import UsageError
from megatron.hotpath.formats.phases import Phase
from tests.traces import (
    ALL_REDUCE,
    AUTOGRAD_TID,
    BACKGROUND_TID,
    NODE,
    TraceBuilder,
    steady,
)


def summarize(path):
    (summary,) = summarize_file(path)
    return summary


STAT = "<built-in function stat>"
TRAIN_STEP = "megatron.training.training.train_step"
spans = st.lists(st.tuples(st.integers(0, 40), st.integers(0, 9)), max_size=8)


@settings(derandomize=True, deadline=None, database=None)
@given(spans, spans)
def test_intervals_agree_with_sets(first, second):
    def both(pairs):
        start, length = np.array(pairs, float).reshape(-1, 2).T
        return Intervals.union(start, start + length), {t + i for t, n in pairs for i in range(n)}

    (a, a_ticks), (b, b_ticks) = both(first), both(second)
    assert (a.total, a.overlap(b)) == (len(a_ticks), len(a_ticks & b_ticks))


@pytest.mark.parametrize(
    ("category", "name", "kind"),
    [
        ("Kernel", "ncclKernel_AllReduce_RING_LL_Sum_float(ncclWorkElem)", Kind.COMM),
        ("kernel", "void rccl_main_kernel<1>(ncclDevComm*)", Kind.COMM),
        ("kernel", "void at::native::reduce_kernel<512>", Kind.COMPUTE),
        ("cuda_runtime", "hipMemcpyWithStream", Kind.RUNTIME | Kind.WAIT),
        ("xpu_runtime", "zeEventHostSynchronize", Kind.RUNTIME | Kind.WAIT),
        ("cuda_runtime", "cudaMemcpyAsync", Kind.RUNTIME),
        ("cuda_runtime", "cudaMallocAsync", Kind.RUNTIME),
        ("cuda_driver", "cuMemCreate", Kind.RUNTIME | Kind.ALLOCATOR),
        ("python_function", "<built-in method write of _io.BytesIO object>", Kind.PYTHON),
        ("gpu_user_annotation", "ProfilerStep#1", 0),
    ],
)
def test_names_of_other_vendors_and_versions(category, name, kind):
    assert classify(category, name) == kind


def test_device_sums_and_steps_by_launch(tmp_path):
    trace = TraceBuilder().step(1, 0, 100).step(2, 100, 100)
    trace.kernel(10, 50, launch=5).kernel(40, 70, ALL_REDUCE, launch=20)
    trace.kernel(70, 10, "Memcpy DtoD", launch=30, cat="gpu_memcpy")  # hides nothing
    trace.kernel(120, 10, launch=90)  # runs during step 2, for step 1
    trace.kernel(150, 20)  # its launch is not in the trace
    summary = summarize(trace.write(tmp_path))
    assert summary.device == DeviceTime(160, 130, 30, 50)
    assert [step.device for step in summary.steps] == [
        DeviceTime(120, 110, 10, 50),
        DeviceTime(20, 20, 0, 0),
    ]


def test_a_kernel_at_time_zero_is_dropped_unless_the_trace_starts_there(tmp_path):
    lost = TraceBuilder().kernel(0, 10).kernel(20, 10).kernel(-1.7e15, 10)
    summary = summarize(lost.write(tmp_path))
    assert summary.device.span_us == 30
    assert "skipped 1 event with no usable time" in summary.warnings
    real = TraceBuilder(clock=0).kernel(0, 10).kernel(500, 10)
    assert summarize(real.write(tmp_path)).device.span_us == 510


def test_begin_and_end_events_and_numbers_as_strings(tmp_path):
    events = [
        {"ph": "B", "cat": "kernel", "name": "k", "ts": "10.5"},
        {"ph": "E", "ts": 30.5},
        {"ph": "X", "cat": "kernel", "name": "k", "ts": 40, "dur": -1},
    ]
    (tmp_path / "t").write_text(json.dumps(events))
    summary = summarize(tmp_path / "t")
    assert summary.device.busy_us == 20
    assert "skipped 1 event with no usable time" in summary.warnings


def test_file_calls_by_site_on_the_autograd_thread_and_in_the_background(tmp_path):
    trace = steady()
    for t in (50_000, 150_000):
        trace.add("cpu_op", NODE, t - 50, 200, AUTOGRAD_TID)
        method = f"<built-in method apply of Hook object at {t:#x}>"
        trace.frames([method, "ddp.py(1): hook", STAT], t, 30, AUTOGRAD_TID)
        trace.frames(["log.py(1): run", "<built-in function open>"], t, 9, BACKGROUND_TID)
    trace.events.reverse()
    stat, opened = summarize(trace.write(tmp_path)).file_calls
    assert (stat.call, stat.count, stat.total_us, stat.phase) == ("stat", 2, 60, "backward")
    assert stat.stack == (NODE, "<built-in method apply of Hook object>", "ddp.py(1): hook", STAT)
    assert (stat.background, opened.background, opened.cost_us) == (False, True, 0)


def test_a_gap_names_what_filled_it_and_not_a_brief_call_in_its_middle(tmp_path):
    trace = steady(steps=1, idle=20_000).frames(["train.py(1): shuffle"], 41_000, 18_000)
    trace.add("cpu_op", "aten::empty", 49_990, 20)
    gap = summarize(trace.write(tmp_path)).gaps[0]
    assert (gap.duration_us, gap.step, gap.stack) == (20_000, 1, ("train.py(1): shuffle",))


def test_a_copy_to_pageable_memory_is_a_wait_and_the_closing_synchronize_is_not(tmp_path):
    trace = steady(steps=1).runtime("cudaDeviceSynchronize", 99_000, 2_000)
    trace.add("cuda_runtime", "cudaMemcpyAsync", 100, 39_000, correlation=77)
    trace.add("gpu_memcpy", "Memcpy DtoH (Device -> Pageable)", 39_000, 5, 7, 0, correlation=77)
    assert [site.call for site in summarize(trace.write(tmp_path)).host_waits] == [
        "cudaMemcpyAsync"
    ]


def test_labels_of_a_patched_run_give_steps_and_phases(tmp_path):
    trace = TraceBuilder()
    for t in (0, 10_000):
        trace.label(TRAIN_STEP, t, 9_500).label(f"{TRAIN_STEP}.optimizer_step", t + 6_000, 2_000)
        trace.add("cpu_op", NODE, t + 1_000, 4_000, AUTOGRAD_TID)
        trace.frames(["nn.Module: Recomputed_3"], t + 2_000, 500, AUTOGRAD_TID)
    run = load_host_run([trace.write(tmp_path)])
    assert run.total_ms.tolist() == [[10, 9.5]]
    assert {phase: grid[0, 0] for phase, grid in run.phase_ms.items()} == {
        "backward": 4,
        "optimizer": 2,
        "forward": 0,
        "other": 4,
    }


def test_the_iteration_label_is_the_step_where_the_profiler_marks_none(tmp_path):
    trace = TraceBuilder().label(Phase.ITERATION.value, 0, 9_000).label(TRAIN_STEP, 10, 5_000)
    run = load_host_run([trace.label(Phase.LOGGING.value, 6_000, 1_000).write(tmp_path)])
    assert (run.total_ms.tolist(), run.phase_ms["logging"].tolist()) == ([[9]], [[1]])


def test_a_step_with_no_work_is_none_even_if_the_rank_lost_its_core_in_it(tmp_path):
    trace = steady(steps=3).step(4, 300_000, 10_000)
    assert len(summarize(trace.write(tmp_path)).steps) == 3


def test_the_stub_of_a_step_that_ends_a_trace_is_not_a_step(tmp_path):
    assert load_host_run([steady(steps=2).step(3, 200_000, 40).write(tmp_path)]).steps == [1, 2]


@pytest.mark.parametrize("lengths", [(1_000, 90_000), (90_000, 1_000)])
def test_a_step_that_is_short_beside_a_checkpoint_is_still_a_step(tmp_path, lengths):
    trace = TraceBuilder()
    for number, length in enumerate(lengths):
        trace.step(number, t := number * lengths[0], length).add("cpu_op", "aten::mm", t + 9, 900)
    assert [step.number for step in summarize(trace.write(tmp_path)).steps] == [0, 1]


def test_a_trace_with_no_steps_cannot_be_compared(tmp_path):
    with pytest.raises(UsageError, match="no step markers"):
        load_host_run([TraceBuilder().kernel(0, 5).write(tmp_path)])

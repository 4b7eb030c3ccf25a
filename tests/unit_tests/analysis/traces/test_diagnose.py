import pytest

from tests.unit_tests.analysis.traces.builders import (
    ALL_REDUCE,
    BACKGROUND_TID,
    TraceBuilder,
    blamed,
    run_json,
    steady,
)

STEPS = (0, 100_000, 200_000)


def test_a_healthy_trace_has_no_finding(tmp_path, capsys):
    assert run_json(capsys, steady().write(tmp_path))["findings"] == []


@pytest.mark.parametrize(
    ("cause", "category", "name"),
    [
        ("data_wait", "user_annotation", "enumerate(DataLoader)#_Iter.__next__"),
        ("gc", "python_function", "<built-in function collect>"),
        ("gc", "python_function", "Python GC"),
        ("allocator", "cuda_runtime", "cudaFree"),
    ],
)
def test_a_stall_is_blamed_only_when_it_starves_the_gpu(tmp_path, capsys, cause, category, name):
    def findings(idle):
        trace = steady(idle=idle)
        for t in STEPS:
            trace.add(category, name, t + 30_000, 30_000)
        result = run_json(capsys, trace.write(tmp_path))
        return [(finding["cause"], finding["ms_per_step"]) for finding in result["findings"]]

    assert findings(idle=20_000) == [(cause, 20)]
    assert findings(idle=0) == []


def test_a_wait_costs_the_idle_time_after_it_and_not_its_length(tmp_path, capsys):
    trace = steady(idle=5_000)
    for t in STEPS:
        trace.frames(["model.py(7): forward", "torch/_tensor.py(1): __bool__"], t + 990, 39_050)
        trace.runtime("cudaStreamSynchronize", t + 1_000, 39_000)
    (finding,) = run_json(capsys, trace.write(tmp_path))["findings"]
    assert (finding["cause"], finding["ms_per_step"]) == ("host_sync", pytest.approx(5, abs=0.1))
    assert "model.py(7): forward" in finding["evidence"]


@pytest.mark.parametrize(
    ("function", "advice"),
    [("validate_result", "deferred-checks"), ("should_run_forward_backward", None)],
)
def test_megatrons_waits_name_their_patch_but_the_needed_one(tmp_path, capsys, function, advice):
    trace = steady(idle=5_000)
    for t in STEPS:
        trace.frames([f"megatron/core/rerun_state_machine.py(9): {function}"], t + 990, 39_050)
        trace.runtime("cudaStreamSynchronize", t + 1_000, 39_000)
    result = run_json(capsys, trace.write(tmp_path))
    assert result["ranks"][0]["host_waits"][0]["patch"] == advice
    assert [advice in finding["advice"] for finding in result["findings"]] == [True] * bool(advice)


@pytest.mark.parametrize(
    ("steps", "caller", "dur", "options", "causes"),
    [
        (STEPS, "hook", 10, {}, ["file_io"]),
        (STEPS[:1], "hook", 10, {}, []),
        (STEPS[:1], "hook", 9_000, {}, ["file_io"]),
        (STEPS, "hook", 9_000, {"tid": BACKGROUND_TID}, []),
        (STEPS[:1], "save_checkpoint", 9_000, {}, ["checkpoint"]),
    ],
)
def test_a_file_call_is_a_finding_if_slow_or_in_every_step(
    tmp_path, capsys, steps, caller, dur, options, causes
):
    trace = steady()
    for t in steps:
        trace.frames([f"a.py(1): {caller}", "<built-in function open>"], t + 500, dur, **options)
    assert [cause for cause, _ in blamed(run_json(capsys, trace.write(tmp_path)))] == causes


def write_job(folder, delay, ranks=4, name=ALL_REDUCE, end_of=lambda rank, part: 0, sends=False):
    """Each step computes and reduces three times. Every host's clock is seconds off."""
    for rank in range(ranks):
        trace = TraceBuilder(rank, ranks, clock=1.7e15 - 3e6 * rank)
        t = 0
        for step in range(4):
            begin = t
            for part in range(3):
                work = [30_000 + delay(r, step) * (part == 1) for r in range(ranks)]
                waits = max(work) - work[rank] + 1_000 + end_of(rank, part)
                if name.startswith("gloo"):
                    trace.label(name, t + work[rank], waits, BACKGROUND_TID)
                else:
                    trace.kernel(t + 9, work[rank] - 9, launch=t)
                    trace.kernel(t + work[rank], waits, name, launch=t + 6)
                t += max(work) + 1_000 + max(end_of(r, part) for r in range(ranks))
            trace.step(step, begin, t - begin)
        if sends:
            trace.add("cpu_op", "c10d::send", 20, 5)
        trace.write(folder)
    return folder


@pytest.mark.parametrize("name", [ALL_REDUCE, "ncclKernel_AllReduce_RING_LL", "gloo:all_reduce"])
@pytest.mark.parametrize("ranks", [2, 4])
def test_the_straggler_is_the_late_rank_whatever_the_clocks(tmp_path, capsys, name, ranks):
    result = run_json(capsys, write_job(tmp_path, lambda r, _: 20_000 * (r == 1), ranks, name))
    assert blamed(result) == [("straggler", [1])]
    assert result["findings"][0]["ms_per_step"] == pytest.approx(20)


@pytest.mark.parametrize(
    ("delay", "late"),
    [
        (lambda rank, step: 0, []),
        (lambda rank, step: 90_000 * (rank == 2 and step == 0), []),  # its profiler started late
        (lambda rank, step: 8_000 * (rank == step), []),  # each in turn
        (lambda rank, step: 30_000 * ((rank == 2) == (step != 2)), []),  # as often early
        (lambda rank, step: 90_000 * (rank == 2 and step == 2), [[2]]),
        (lambda rank, step: 7_000 * (rank == 2), [[2]]),
        (lambda rank, step: 20_000 * (rank >= 2), [[2, 3]]),
    ],
)
def test_which_lateness_is_a_finding(tmp_path, capsys, delay, late):
    result = run_json(capsys, write_job(tmp_path, delay))
    assert [ranks for cause, ranks in blamed(result) if cause == "straggler"] == late


def test_waiting_in_gloo_while_the_host_computes_costs_nothing(tmp_path, capsys):
    for rank in (0, 1):
        trace = TraceBuilder(rank, 2)
        for step, t in enumerate(STEPS):
            trace.step(step, t, 99_000).add("cpu_op", "aten::mm", t, 80_000)
            trace.label(
                "gloo:all_reduce", t + 40_000 * rank, 41_000 - 40_000 * rank, BACKGROUND_TID
            )
        trace.write(tmp_path)
    assert run_json(capsys, tmp_path)["findings"] == []


def test_a_rank_that_leaves_a_collective_early_is_not_late(tmp_path, capsys):
    job = write_job(tmp_path, lambda *_: 0, 2, end_of=lambda r, part: 30_000 * (r == part == 1))
    assert blamed(run_json(capsys, job)) == [("exposed_comm", [1])]


def test_a_late_half_of_a_pipeline_is_a_heavy_stage(tmp_path, capsys):
    job = write_job(tmp_path, lambda rank, _: 20_000 * (rank >= 2), sends=True)
    assert blamed(run_json(capsys, job)) == [("stage_imbalance", [2, 3])]

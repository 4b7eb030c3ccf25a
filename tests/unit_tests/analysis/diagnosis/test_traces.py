import json

import pytest

from megatron.hotpath.commands import main
from tests.traces import (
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

    assert findings(idle=20_000) == [(cause, pytest.approx(20, abs=0.1))]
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
    ("frame", "idle", "advice"),
    [
        ("rerun_state_machine.py(9): validate_result", 0, "deferred-checks"),
        ("rerun_state_machine.py(9): should_run_forward_backward", 500, None),
        ("p2p_communication.py(9): _communicate", 500, None),
        ("p2p_communication.py(9): _communicate", 30_000, "pipeline-waits"),
        ("moe/token_dispatcher.py(9): _maybe_dtoh_and_synchronize", 500, None),
        ("moe/token_dispatcher.py(9): _maybe_dtoh_and_synchronize", 30_000, "changes the loss"),
        ("moe/token_dispatcher.py(9): dispatch_postprocess", 30_000, "capacity-factor"),
        ("moe/fused_a2a.py(9): hybrid_ep_dispatch", 30_000, "capacity-factor"),
    ],
)
def test_megatrons_wait_is_a_finding_if_patched_or_costly(tmp_path, capsys, frame, idle, advice):
    trace = steady(idle=idle)
    for t in STEPS:
        trace.frames([f"megatron/core/{frame}"], t + 990, 39_050)
        trace.runtime("cudaStreamSynchronize", t + 1_000, 39_000)
    code = main(["trace", str(trace.write(tmp_path)), "--json", "--fail-on", "host_sync"])
    said = [advice in each["advice"] for each in json.loads(capsys.readouterr().out)["findings"]]
    assert (code, said) == ((3, [True]) if advice else (0, []))


def test_a_gap_with_work_queued_is_not_the_hosts(tmp_path, capsys):
    trace = TraceBuilder()
    for step, t in enumerate(STEPS):
        trace.step(step, t, 99_990).kernel(t + 20, 39_980, launch=t + 10)
        trace.runtime("cudaStreamSynchronize", t + 1_000, 39_000)
        trace.kernel(t + 80_000, 19_990, launch=t + 40_020)
    result = run_json(capsys, path := trace.write(tmp_path))
    gap = result["ranks"][0]["gaps"][0]
    assert (result["findings"], gap["duration_us"], gap["starved_us"]) == ([], 40_000, 20)
    main(["trace", str(path)])
    assert "another process" in capsys.readouterr().out


@pytest.mark.parametrize("damage", [{"ts": 0}, {"dur": 0}, {"ts": 0, "dur": 0}, {"ph": "?"}])
def test_nothing_is_blamed_on_the_place_of_a_missing_kernel(tmp_path, capsys, damage):
    trace = TraceBuilder()
    for step, t in enumerate(STEPS):
        trace.step(step, t, 99_990).kernel(t + 20, 39_980, launch=t + 10)
        trace.runtime("cudaStreamSynchronize", t + 1_000, 39_000)
        trace.kernel(t + 40_020, 40_000, launch=t + 40_010).events[-1].update(damage)
        trace.label("Python GC", t + 45_000, 30_000).kernel(t + 80_020, 19_970, launch=t + 80_000)
    result = run_json(capsys, trace.write(tmp_path))
    assert (result["findings"], result["ranks"][0]["missing_kernels"]) == ([], 3)
    assert any("3 kernels that the host launched are missing" in w for w in result["warnings"])


@pytest.mark.parametrize(
    ("steps", "caller", "dur", "options", "causes"),
    [
        (STEPS, "hook", 10, {}, ["file_io"]),
        (STEPS[:1], "hook", 10, {}, []),
        (STEPS[1:], "hook", 9_000, {}, ["file_io"]),
        (STEPS[1:2], "hook", 9_000, {}, []),
        (STEPS, "hook", 9_000, {"tid": BACKGROUND_TID}, []),
        (STEPS[:1], "save_checkpoint", 9_000, {}, ["checkpoint"]),
    ],
)
def test_a_file_call_is_a_finding_if_slow_again_or_in_every_step(
    tmp_path, capsys, steps, caller, dur, options, causes
):
    trace = steady(idle=10_000)
    for t in steps:
        frames = [f"a.py(1): {caller}", "<built-in function open>"]
        trace.frames(frames, t + 40_500, dur, **options)
    result = run_json(capsys, trace.write(tmp_path))
    assert [cause for cause, _ in blamed(result)] == causes
    once = any("more in step 2 than in any other" in w for w in result["warnings"])
    assert once == (steps == STEPS[1:2])


def test_a_first_calls_scan_of_the_modules_is_no_cost_per_step(tmp_path, capsys):
    trace = steady(steps=1, idle=30_000)
    frames = ["inspect.py(9): getmodule", "posixpath.py(1): realpath", "<built-in function lstat>"]
    for call in range(200):
        trace.frames(frames, 40_100 + 100 * call, 90)
    result = run_json(capsys, trace.write(tmp_path))
    assert (result["findings"], result["ranks"][0]["file_calls"][0]["count"]) == ([], 200)


def write_job(folder, delay, ranks=4, name=ALL_REDUCE, end_of=lambda rank, part: 0):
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
        trace.write(folder)
    return folder


@pytest.mark.parametrize(
    "name", [ALL_REDUCE, "ncclKernel_AllReduce_RING_LL", "gloo:all_reduce", "experts::dispatch"]
)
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
    assert blamed(run_json(capsys, job)) == []


def test_one_slow_step_is_told_with_its_rank(tmp_path, capsys):
    result = run_json(capsys, write_job(tmp_path, lambda r, step: 90_000 * (r == step == 2)))
    assert result["findings"] == []
    assert any(
        "Step 2 took" in warning and "on rank 2" in warning for warning in result["warnings"]
    )


def test_only_a_collectives_true_length_is_exposed(tmp_path, capsys):
    job = write_job(tmp_path, lambda rank, _: 60_000 * (rank == 1), end_of=lambda *_: 9_000)
    found = {f["cause"]: f["ms_per_step"] for f in run_json(capsys, job)["findings"]}
    assert found == pytest.approx({"straggler": 60, "exposed_comm": 30}, abs=0.1)


def test_lateness_that_moves_is_uneven_work(tmp_path, capsys):
    result = run_json(capsys, write_job(tmp_path, lambda rank, step: 30_000 * (rank == step)))
    assert blamed(result) == [("uneven_work", [])]
    assert result["findings"][0]["ms_per_step"] == pytest.approx(22.5, abs=0.1)


def test_ranks_with_other_kernels_are_still_compared(tmp_path, capsys):
    job = write_job(tmp_path, lambda rank, _: 90_000 * (rank == 3))
    trace = json.loads((job / "rank-3.json").read_text())
    trace["traceEvents"] += [
        e | {"name": "more"} for e in trace["traceEvents"] if e["name"] == "gemm"
    ]
    (job / "rank-3.json").write_text(json.dumps(trace))
    assert blamed(run_json(capsys, job)) == [("straggler", [3])]


def test_a_thousand_ranks_fit_on_a_screen(tmp_path, capsys):
    for rank in range(1000):
        trace, arrives = TraceBuilder(rank, 1000), 80_000 if rank == 617 else 50_000 + rank
        for step, t in enumerate(STEPS):
            trace.step(step, t, 99_990).kernel(t + 20, arrives - 20, launch=t + 10)
            trace.kernel(t + arrives, 81_000 - arrives, ALL_REDUCE, launch=t + 30)
        trace.write(tmp_path)
    main(["trace", str(tmp_path)])
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) < 60 and any("straggler on rank 617:" in line for line in lines)
    assert len(run_json(capsys, tmp_path)["ranks"]) == 1000

"""Simulated traces of pipelines, with more or less to tell their stages and passes by."""

import functools

import pytest

from megatron.hotpath.formats.phases import Phase
from megatron.hotpath.formats.schedule import Schedule
from tests.traces import (
    ALL_REDUCE,
    AUTOGRAD_TID,
    NODE,
    TraceBuilder,
    blamed,
    run_json,
)

LANES, FORWARD_US, HOP_US = 2, 10_000, 100
SIGNS = ["kernels", "calls", "operators", "labels"]  # each has those before it too


def passes_of(schedule, factor):
    """By stage: when each pass begins and ends, its direction, and how deep in the model it is."""
    stages, ends = schedule.stages, {}
    left, done = [schedule.order(s) for s in range(stages)], [[] for _ in range(stages)]
    deepest = stages * schedule.chunks - 1
    while any(left):
        for stage in (stage for stage in range(stages) if left[stage]):
            back, place = left[stage][0]
            chunk, microbatch = divmod(place, schedule.microbatches)
            depth = chunk * stages + stage
            first = depth == (deepest if back else 0)
            needs = (back, microbatch, depth + (1 if back else -1))
            if first or needs in ends:
                free = done[stage][-1][1] + 2 * HOP_US if done[stage] else 1_000
                begin = free if first else max(free, ends[needs] + HOP_US)
                end = begin + FORWARD_US * (1 + back) * factor(stage, back)
                ends[back, microbatch, depth] = end
                done[stage].append((begin, end, back, not first, depth != (0 if back else deepest)))
                left[stage].pop(0)
    return done


def lanes_of(schedule, slow=(), by=(2, 2)):
    """Each lane's passes. The `slow` ranks take `by` times as long, forward and backward."""

    def factor(lane, stage, back):
        return by[back] if stage * LANES + lane in slow else 1

    return [passes_of(schedule, functools.partial(factor, lane)) for lane in range(LANES)]


def length_us(lanes):
    return max(passes[0][-1][1] for passes in lanes)


def write_pipeline(folder, schedule, sign, slow=(), by=(2, 2), reduces_often=False):
    """With `reduces_often`, the ranks have Megatron's collectives, and none names its group.

    The loss has some within its lane. Then each stage reduces its gradients, and all ranks meet.
    """
    has, stages = SIGNS[: SIGNS.index(sign) + 1], schedule.stages
    lanes = lanes_of(schedule, slow, by)
    synced = length_us(lanes) + 2_000
    for rank in range(stages * LANES):
        stage, lane = divmod(rank, LANES)
        trace = TraceBuilder(rank, stages * LANES, clock=1.7e15 + 3e6 * rank)

        def transfer(call, begin, end, trace=trace):
            if "calls" in has:
                trace.add("cpu_op", call, begin, 6)
            trace.kernel(begin + 7, end - begin - 7, "ncclDevKernel_SendRecv", launch=begin + 1)

        for step in range(4):
            t = now = step * (synced + 100)
            for begin, end, back, receives, sends in lanes[lane][stage]:
                if receives:
                    transfer("c10d::recv_", now + 1, t + begin)
                trace.kernel(t + begin + 9, end - begin - 9, launch=t + begin + 3)
                for at in range(3 * (reduces_often and not back and stage == stages - 1)):
                    trace.kernel(t + end - 90 + 20 * at, 10, ALL_REDUCE, launch=t + begin + 4)
                if "operators" in has:
                    trace.add("cpu_op", "aten::mm", t + begin + 2, 9)
                    if back:
                        trace.add("cpu_op", NODE, t + begin + 1, end - begin - 2, AUTOGRAD_TID)
                if "labels" in has:
                    phase = Phase.BACKWARD if back else Phase.FORWARD
                    trace.label(phase.value, t + begin, end - begin)
                now = t + end + HOP_US
                if sends:
                    transfer("c10d::send", t + end + 1, now)
            if reduces_often:
                reduced = t + max(passes[stage][-1][1] for passes in lanes) + 1_000
                trace.kernel(now + 9, reduced - now - 9, ALL_REDUCE, launch=now + 1)
                now = reduced
            trace.kernel(now + 9, t + synced - now - 9, ALL_REDUCE, launch=now + 1)
            trace.step(step, t, synced + 90)
        trace.write(folder)
    return folder


@pytest.mark.parametrize("sign", SIGNS)
@pytest.mark.parametrize("schedule", [Schedule(4, 4), Schedule(2, 3), Schedule(4, 8)], ids=str)
def test_even_stages_have_a_bubble_and_no_exposed_communication(tmp_path, capsys, schedule, sign):
    result = run_json(capsys, write_pipeline(tmp_path, schedule, sign))
    assert blamed(result) == [("pipeline_bubble", [])]
    assert result["findings"][0]["ms_per_step"] == pytest.approx(30 * (schedule.stages - 1), 0.1)


@pytest.mark.parametrize("sign", SIGNS[2:])
def test_virtual_stages_are_told_from_the_order_of_the_passes(tmp_path, capsys, sign):
    (found,) = run_json(capsys, write_pipeline(tmp_path, Schedule(4, 4, 2), sign))["findings"]
    assert "4 stages and 4 microbatches" in found["evidence"]
    assert found["ms_per_step"] == pytest.approx(90, rel=0.1)


@pytest.mark.parametrize("sign", SIGNS)
@pytest.mark.parametrize(
    ("slow", "cause"),
    [([0], "straggler"), ([3], "straggler"), ([6], "straggler"), ([6, 7], "stage_imbalance")],
)
def test_a_rank_is_compared_with_its_stage(tmp_path, capsys, slow, cause, sign):
    found = blamed(run_json(capsys, write_pipeline(tmp_path, Schedule(4, 8), sign, slow)))
    assert found[0] == (cause, slow) and found[1:] in ([], [("pipeline_bubble", [])])


@pytest.mark.parametrize("sign", SIGNS[2:])
@pytest.mark.parametrize("by", [(3, 1), (1, 2), (2, 2)], ids=["forward", "backward", "both"])
@pytest.mark.parametrize(("stages", "slow"), [(2, 0), (2, 1), (2, 2), (2, 3), (4, 2), (4, 7)])
def test_a_straggler_is_charged_all_that_the_step_loses(tmp_path, capsys, stages, slow, by, sign):
    schedule = Schedule(stages, 8)
    folder = write_pipeline(tmp_path, schedule, sign, [slow], by, reduces_often=True)
    result = run_json(capsys, folder)
    lost_ms = (length_us(lanes_of(schedule, [slow], by)) - length_us(lanes_of(schedule))) / 1000
    assert [each for each in blamed(result) if each[0] != "pipeline_bubble"] == [
        ("straggler", [slow])
    ]
    (cost,) = (f["ms_per_step"] for f in result["findings"] if f["cause"] == "straggler")
    assert cost == pytest.approx(lost_ms, rel=0.05)


def test_a_slow_backward_is_charged_whole_where_no_pass_is_labelled(tmp_path, capsys):
    schedule = Schedule(2, 2)
    folder = write_pipeline(tmp_path, schedule, "kernels", [1], (1, 4), reduces_often=True)
    found = {f["cause"]: f["ms_per_step"] for f in run_json(capsys, folder)["findings"]}
    lost_us = length_us(lanes_of(schedule, [1], (1, 4))) - length_us(lanes_of(schedule))
    assert "unexplained" not in found and found["straggler"] == pytest.approx(lost_us / 1000, 0.02)

"""The time between updates, in simulated records. test_own_loop.py has real jobs."""

import msgspec
import pytest

from megatron.hotpath.analysis.sources.records import files
from megatron.hotpath.commands import main
from megatron.hotpath.formats.record import Model, Start, Step
from tests import asking
from tests.records import both, on, write

CORE = {"loop": "core", "counts_from_1": True, "launched": 0}
EVERY_FOURTH = range(5, 43, 4)
STEP_SECONDS = 0.937


def report(folder, fault, start=(), **options):
    write(folder, fault, start=CORE | dict(start), **options)
    return asking.document("report", folder)


def causes(found):
    return [(each["cause"], each["ranks"]) for each in found["findings"]]


@pytest.mark.parametrize("phase", ["outside", "evaluation", "offload"])
def test_a_job_that_seldom_trains_is_not_healthy(tmp_path, phase):
    found = report(tmp_path, on(range(4), EVERY_FOURTH, **{phase: 200_000}))
    assert causes(found) == [("between_updates", [])]
    assert found["goodput"] == pytest.approx(42 * STEP_SECONDS / (2000 + 42 * STEP_SECONDS), 0.01)
    assert found["seconds"][phase] == pytest.approx(2000)
    assert found["median_step_ms"] == pytest.approx(1000 * STEP_SECONDS, 0.01)


def test_a_little_time_between_updates_is_healthy(tmp_path):
    assert report(tmp_path, on(range(4), outside=100))["verdict"] == "healthy"


@pytest.mark.parametrize(("ready", "counted"), [(0, 0), (50, 50), (500, 60)])
def test_a_first_rollout_counts_up_to_the_longest_later_one(tmp_path, ready, counted):
    rollouts = on(range(4), EVERY_FOURTH, outside=60_000)
    seconds = report(tmp_path, rollouts, {"ready_us": ready * 10**6}, time=600)["seconds"]
    assert seconds["outside"] == pytest.approx(600 + counted)
    assert seconds["start_up"] == pytest.approx(600 - counted, abs=0.1)


def test_ranks_that_leave_a_rollout_early_do_not_make_the_step_slow(tmp_path):
    def uneven(rank, step):
        return {"outside": 20_000 + 5000 * ((rank + step // 4) % 4)} if step in EVERY_FOURTH else {}

    found = report(tmp_path, uneven)
    assert causes(found) == [("between_updates", [])] and found["slow_steps"] == []
    assert found["seconds"]["outside"] == pytest.approx(350, 0.01)


def test_a_save_on_one_rank_explains_the_others_wait(tmp_path):
    found = report(tmp_path, on([0], [11, 21, 31], checkpoint=5000))
    assert causes(found) == [("checkpoint", [0])]
    assert found["budget"]["checkpoint"] == pytest.approx(15_000 / 40, 0.01)


@pytest.mark.parametrize(
    ("fault", "expected", "ms"),
    [
        (on([2], outside=200), [("straggler", [2])], 200),
        (on([2], outside=200, forward=100), [("straggler", [2])], 300),
        (on([0], outside=30_000), [("between_updates", [])], 30_000),
        (
            both(on(range(4), outside=60_000), on([2], outside=200)),
            [("between_updates", [])],
            60_200,
        ),
    ],
    ids=["late", "late in the step too", "rank 0 generates for all", "small beside the rollout"],
)
def test_a_rank_that_is_late_between_updates(tmp_path, fault, expected, ms):
    found = report(tmp_path, fault)
    assert causes(found) == expected
    assert found["findings"][0]["ms_per_step"] == pytest.approx(ms, 0.03)


def test_a_resume_that_counts_from_1_again_has_repeated_nothing(tmp_path):
    write(tmp_path, start=CORE)
    found = report(tmp_path, on([]), {"launched": 100}, time=110)
    assert found["seconds"]["repeated_steps"] == 0 and "hotpath.step" in found["warnings"][0]


def give_odd_steps_to_a_critic(folder):
    for path in folder.iterdir():
        start, *steps = msgspec.json.Decoder(Start | Step).decode_lines(path.read_bytes())
        for step in steps:
            step.model = 2 - step.step % 2
        notes = [Model(n, "GPTModel", n == 1 and start.rank == 3, step=n) for n in (1, 2)]
        lines = [start, steps[0], notes[0], steps[1], notes[1], *steps[2:]]
        path.write_bytes(msgspec.json.Encoder().encode_lines(lines))


@pytest.mark.parametrize("sampled", [False, True])
def test_each_model_is_judged_by_its_own_steps(tmp_path, monkeypatch, capsys, sampled):
    odd = range(1, 10**4, 2)
    write(
        tmp_path,
        both(on(range(4), odd, backward=900), on([1], odd, forward=200)),
        steps=range(1, 1401),
        start=CORE,
    )
    give_odd_steps_to_a_critic(tmp_path)
    if sampled:
        monkeypatch.setattr(files, "MOST_BYTES_READ", 1)
    found = asking.document("report", tmp_path)
    assert causes(found) == [("straggler", [1])] and "`critic`" in found["findings"][0]["evidence"]
    assert (found["warm_up_steps"], bool(found["sampled_steps"])) == ([2, 4], sampled)
    medians = {each["name"]: each["median_step_ms"] for each in found["models"]}
    assert medians == pytest.approx({"actor": 937, "critic": 2037}, 0.01)
    assert main(["report", str(tmp_path), "--model", "judge"]) == 2
    assert "no model called 'judge'; it has critic, actor" in capsys.readouterr().err

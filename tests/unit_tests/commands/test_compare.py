import json

import pytest

from megatron.hotpath.commands import main
from megatron.hotpath.formats.phases import Phase
from tests.records import both, on, write
from tests.traces import NODE, TraceBuilder

ALL = range(4)


@pytest.fixture
def compare(tmp_path, capsys):
    def run(fault, *flags, **shape):
        a = write(tmp_path / "a", seed=1, **shape)
        b = write(tmp_path / "b", fault, seed=2, **shape)
        code = main(["compare", str(a), str(b), "--json", *flags])
        return code, json.loads(capsys.readouterr().out)

    return run


def test_the_phase_and_rank_that_changed_are_named(compare):
    code, result = compare(on([2], backward=200))
    assert (code, result["gate"]) == (0, None)
    assert result["step"]["change_ms"] == pytest.approx(200, rel=0.02)
    phases = result["phases"]
    assert (phases["backward"]["verdict"], phases["backward"]["rank"]) == ("slower", 2)
    assert phases["forward"]["verdict"] == "within noise"


@pytest.mark.parametrize(
    ("fault", "code"),
    [
        pytest.param(on(ALL, forward=60), 3, id="over"),
        pytest.param(on(ALL, forward=35), 0, id="under"),
        pytest.param(on(ALL, forward=-200), 0, id="faster"),
        pytest.param(on([0], range(0, 99, 4), gc=400), 3, id="a pause in every fourth step"),
        pytest.param(on([0], [20], data=9000), 0, id="one hiccup"),
        pytest.param(both(on(ALL, forward=60), on([0], [20], data=9000)), 3, id="over, and hiccup"),
        pytest.param(on(ALL, [20, 40], checkpoint=9000), 0, id="checkpoints"),
    ],
)
def test_gate(compare, fault, code):
    got, result = compare(fault, "--fail-over", "5%")
    assert (got, result["gate"]["passed"]) == (code, code == 0)


def test_noise_does_not_fail_the_gate_and_says_so(compare):
    code, result = compare(on(ALL, [3, 4], forward=400), "--fail-over", "5", steps=range(1, 8))
    assert (code, result["step"]["verdict"]) == (0, "within noise")
    assert "over the limit" in result["warnings"][0]


def test_a_single_step_is_judged_by_the_limit_alone(compare):
    code, result = compare(on(ALL, forward=400), "--fail-over", "5", steps=range(1, 3))
    assert (code, result["step"]["noise_ms"]) == (3, None)


def test_traces_are_compared_too(tmp_path, capsys):
    for name, us in (("a.json", 10_000), ("b.json", 15_000)):
        events = [
            {"ph": "X", "cat": "user_annotation", "name": f"ProfilerStep#{step}"}
            | {"pid": 1, "tid": 1, "ts": step * us, "dur": us - step}
            for step in range(1, 6)
        ]
        (tmp_path / name).write_text(json.dumps({"traceEvents": events}))
    paths = [str(tmp_path / name) for name in ("a.json", "b.json")]
    assert main(["compare", *paths, "--fail-over", "20"]) == 3
    out, err = capsys.readouterr()
    assert "(+50.0%)" in out
    assert "over the limit of 20%" in err


def test_traces_are_compared_by_what_both_show_in_ordinary_steps(tmp_path, capsys):
    stock, ours = TraceBuilder().step(0, 0, 50), TraceBuilder()
    for trace, first in ((stock, 1), (ours, 0)):
        for step in range(5):
            t, us = 100 + 500_000 * step, 100_000 if step else 400_000
            trace.step(first + step, t, us).kernel(t + 20, us - 30, launch=t + 10)
            trace.add("cpu_op", NODE, t + 50_000, 30_000).runtime(
                "cudaStreamSynchronize", t + 90_000, 9
            )
            if trace is stock:
                trace.runtime("cudaStreamSynchronize", t + 91_000, 9)
            else:
                trace.label(Phase.FORWARD.value, t + 1, 40_000)
    paths = [str(trace.write(tmp_path, name)) for trace, name in ((stock, "a"), (ours, "b"))]
    assert main(["compare", *paths, "--fail-over", "1", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert [(result[side]["steps"], result[side]["host_waits"]) for side in "ab"] == [
        (4, 2),
        (4, 1),
    ]
    assert {name: (each["a_ms"], each["b_ms"]) for name, each in result["phases"].items()} == {
        "backward": (30, 30),
        "other": (70, 70),
    }


def test_an_empty_folder_gets_one_message(tmp_path, capsys):
    (tmp_path / "b").mkdir()
    assert main(["compare", str(write(tmp_path / "a")), str(tmp_path / "b")]) == 2
    assert "no step record" in capsys.readouterr().err


@pytest.mark.parametrize("limit", ["-1", "nan", "inf", "five"])
def test_a_limit_that_could_never_fail_or_hold_is_refused(capsys, limit):
    with pytest.raises(SystemExit, match="2"):
        main(["compare", "a", "b", f"--fail-over={limit}"])
    assert "expected a percentage" in capsys.readouterr().err


def test_a_slower_gpu_fails_the_gate_though_the_host_runs_ahead_of_it(tmp_path, capsys):
    def trace(name, kernel_us):
        built = TraceBuilder()
        for step in range(5):
            built.step(step, step * 1000, 999)
            built.kernel(50 + step * kernel_us, kernel_us, launch=step * 1000 + 10)
        return str(built.write(tmp_path, name))

    paths = trace("a.json", 10_000), trace("b.json", 15_000)
    assert main(["compare", *paths, "--fail-over", "20", "--json"]) == 3
    result = json.loads(capsys.readouterr().out)
    assert (result["step"]["a_ms"], result["step"]["b_ms"]) == (10, 15)
    assert "the GPU runs behind the host" in result["warnings"][0]


def test_it_says_what_differs_and_warns_of_unlike_batches_and_clocks(tmp_path, capsys):
    def setup(size, torch, **environment):
        settings = {"micro_batch_size": size, "bf16": True}
        return {"settings": settings, "versions": {"torch": torch}, "environment": environment}

    a = write(tmp_path / "a", on(range(4), tokens=937, read_calls=30), start=setup(1, "2.9"))
    twice = on(range(4), tokens=1874, forward=300)
    b = write(tmp_path / "b", twice, gpu=False, start=setup(2, "2.11", NCCL_ALGO="Tree"))
    assert main(["compare", str(a), str(b), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert [list(each.values()) for each in found["differences"]] == [
        ["version", "torch", "2.9", "2.11"],
        ["variable", "NCCL_ALGO", None, "Tree"],
        ["setting", "micro_batch_size", 1, 2],
    ]
    assert (found["a"]["read_calls"], found["b"]["read_calls"]) == (30, 0)
    assert found["b"]["tokens_per_second"] == pytest.approx(1874 / 1.237, rel=0.01)
    assert [warning.split()[0] for warning in found["warnings"]] == ["Clocks", "Batches"]
    main(["compare", str(a), str(b)])
    assert "Tokens a second: " in (out := capsys.readouterr().out) and "micro_batch_size" in out

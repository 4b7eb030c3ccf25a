"""The call-info and deferred-checks patches, against the stock rerun state machine."""

import collections
import functools
import logging
import math
import os
import pickle
import random
import re

import pytest
import torch

from megatron.hotpath.job.step import frames

Check = collections.namedtuple("Check", "message kind fatal values")  # first run, rerun, resumed


@pytest.fixture(autouse=True)
def run_step_is_known(monkeypatch):
    monkeypatch.setattr(frames, "gated_steps", {f"{__name__}:run_step"})


def random_step(rng):
    checks = []
    for _ in range(rng.randint(0, 6)):
        good = rng.uniform(1, 2)
        bad = rng.choice([math.nan, math.inf, -math.inf, 1e6]) if rng.random() < 0.08 else good
        values = (bad, *(rng.choice([bad, bad, good]) for _ in range(2)))
        if rng.random() < 0.1:  # a spike, or a value that goes wrong only in a rerun
            values = rng.choice([(1e6, 1e6, 1e6), (good, math.nan, math.inf)])
        source, fatal = rng.choice(["loss", "bucket #0"]), rng.random() < 0.8
        for kind in rng.choice([["nan", "inf"], ["nan", "inf", "spiky"], ["nan"], ["inf"]]):
            checks.append(Check(f"{kind} in {source}", kind, fatal and kind != "spiky", values))
    return checks


def run_step(machine, checks, resumed=False):
    """Also notes in `machine.poisoned` whether a fatal check in the last pass failed."""
    spiky = functools.partial(
        machine.is_unexpectedly_large, threshold=10, context="", num_samples=2
    )
    tests = {"nan": torch.isnan, "inf": torch.isinf, "spiky": spiky}
    passes = 0
    while machine.should_run_forward_backward(None):
        machine.poisoned = False
        tensors = {}  # as in Megatron, the checks of one value are given one tensor
        for check in checks:
            value = torch.tensor(check.values[2 if resumed else passes])
            value = tensors.setdefault(id(check.values), value)
            number = check.values[2 if resumed else passes]
            rejected = math.isnan(number) if check.kind == "nan" else math.isinf(number)
            machine.poisoned |= check.fatal and rejected
            machine.validate_result(value, tests[check.kind], check.message, fatal=check.fatal)
        passes += 1
    return passes, machine.should_checkpoint_and_exit()


def saved(machine):
    state = machine.state_dict(None, "torch_dist", force=True)
    return pickle.loads(pickle.dumps(state | {"sharded": state["sharded"].data}))


POISONED = "an update followed a non-finite value"


def history(rerun, seed, tracker):
    """Everything that a job of a few steps would decide, save and write, up to a POISONED step."""
    rng = random.Random(seed)
    random.seed(seed)  # the error injector's
    tracker.write_text("")
    mode = rerun.RerunMode(rng.choice(["validate_results"] * 3 + ["disabled"]))
    injector = rerun.RerunErrorInjector(20 if rng.random() < 0.1 else 0)
    new = functools.partial(
        rerun.RerunStateMachine, mode=mode, result_rejected_tracker_filename=str(tracker)
    )
    machine = new(error_injector=injector)
    events = [run_step(machine, [])]  # the first step is where we differ on purpose
    try:
        for checks in (random_step(rng) for _ in range(6)):
            passes, (save, stop, code) = run_step(machine, checks)
            events.append((passes, save, stop, code, repr(state := saved(machine))))
            if code == rerun.EXIT_CODE_RESUME_TO_DISAMBIGUATE:
                machine = new()
                machine.load_state_dict(state)
                machine.suspicious_node = rng.choice([machine.suspicious_node, "another"])
                passes, (_, stops_again, code) = run_step(machine, checks, resumed=True)
                events.append((passes, False, stops_again, code, repr(saved(machine))))
            if machine.poisoned and not events[-1][2]:
                events[-1] = POISONED
            if stop or events[-1] is POISONED:
                break
    except RuntimeError as error:
        events.append(str(error))
    return events, re.sub(r"ts=\S+ \S+", "", tracker.read_text())


def test_random_checks_get_upstreams_decisions_state_and_messages(megatron_with, tmp_path, caplog):
    caplog.set_level(logging.WARNING, "megatron.core.rerun_state_machine")
    outcomes = collections.defaultdict(list)
    for disable in ("all", "", "deferred-checks", "call-info"):
        with megatron_with(disable) as core:
            for seed in range(400):
                caplog.clear()
                outcome = history(core.rerun_state_machine, seed, tmp_path / "tracker")
                outcomes[disable].append((seed, *outcome, caplog.messages))
    stock = outcomes.pop("all")
    assert outcomes.pop("deferred-checks") == stock
    assert sum(POISONED in events for _, events, *_ in stock) > 5
    for patched in outcomes.values():
        for ours, theirs in zip(patched, stock, strict=True):
            if POISONED in theirs[1]:
                *before, (_, _, stop, code, _) = ours[1]
                assert (before, stop, code) == (theirs[1][:-1], True, 17)
            else:
                assert ours == theirs

    everything = repr(stock)
    for ending in (
        "transient error",
        "persistent error",
        "Correct result",
        "same GPU",
        "not fatal",
    ):
        assert ending in everything
    assert "RERUN_DISABLED" in everything and "Injecting error" in everything


@pytest.fixture
def machine(megatron_with):
    with megatron_with() as core:
        rerun = core.rerun_state_machine
        yield rerun.RerunStateMachine(mode=rerun.RerunMode.VALIDATE_RESULTS)


GOOD = [Check("m", kind, True, (1.0,) * 3) for kind in ("nan", "inf")]


def test_a_value_is_judged_as_it_was_when_checked(machine):
    run_step(machine, GOOD)
    loss = torch.ones(())
    frames.gated_steps.add(f"{__name__}:test_a_value_is_judged_as_it_was_when_checked")
    assert machine.should_run_forward_backward(None)
    machine.validate_result(loss, torch.isnan, "m")
    machine.validate_result(loss.fill_(math.nan), torch.isnan, "m")
    loss.zero_()
    assert not machine.rerun_requested  # so it was put off
    assert machine.should_run_forward_backward(None)
    assert machine.failed_validation_call.sequence == 2


def test_huge_finite_values_raise_no_alarm_and_cost_one_read(machine, monkeypatch):
    run_step(machine, GOOD)
    reads = []
    for name in ("item", "tolist", "__bool__"):
        read = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda t, read=read: reads.append(t) or read(t))
    huge = [Check("m", "inf", True, (3e38 - i,) * 3) for i in range(50)]
    assert run_step(machine, huge) == (1, (False, False, 0))
    assert len(reads) == 1


def test_a_nan_in_the_first_step_stops_without_a_checkpoint(machine):
    assert run_step(machine, [*GOOD, Check("m", "nan", True, (math.nan,))]) == (
        1,
        (False, True, 17),
    )
    assert machine.failed_validation_call.sequence == 3


def test_while_gathering_determinism_statistics_a_nan_stops_the_job(machine):
    machine.set_mode(type(machine.mode).REPORT_DETERMINISM_STATS)
    machine._maybe_report_stats = lambda: None  # up to Core 0.18 it raises, on stock too
    assert run_step(machine, GOOD) == (2, (False, False, 0))
    only_at_first = [Check("m", "nan", True, (math.nan, 1.0, 1.0))]
    assert run_step(machine, only_at_first) == (2, (False, False, 0))
    with pytest.raises(RuntimeError, match="not finite on rank 0"):
        run_step(machine, [Check("m", "nan", True, (math.nan,) * 3)])


def updating_inside_the_loop(machine, loss, weight):
    while machine.should_run_forward_backward(None):
        machine.validate_result(loss, torch.isnan, "m")
        if not getattr(machine, "rerun_requested", False):
            weight -= loss


def skipping_bad_batches(machine, loss, weight):
    while machine.should_run_forward_backward(None):
        try:
            machine.validate_result(loss, torch.isnan, "m")
        except RuntimeError:
            loss = 0
    weight -= loss


@pytest.mark.parametrize(
    ("loop", "mode"),
    [
        (updating_inside_the_loop, "disabled"),
        (updating_inside_the_loop, "validate_results"),
        (skipping_bad_batches, "disabled"),
    ],
)
def test_a_loop_of_the_users_own_ends_as_on_stock(megatron_with, loop, mode):
    def train(disable):
        with megatron_with(disable) as core:
            rerun, weight = core.rerun_state_machine, torch.zeros(())
            machine = rerun.RerunStateMachine(mode=rerun.RerunMode(mode))
            for step, loss in enumerate(torch.tensor([1, 2, math.nan, 4])):
                try:
                    loop(machine, loss, weight)
                except RuntimeError as error:
                    return step, weight.item(), str(error)
                if machine.should_checkpoint_and_exit()[1]:
                    break
            return step, weight.item()

    stock = train("all")
    assert train("") == stock and stock[:2] in [(2, -3), (3, -7)]


def test_evaluation_is_checked_on_the_spot(machine):
    machine.set_mode(type(machine.mode).DISABLED)
    with pytest.raises(RuntimeError, match="Unexpected result nan"):
        machine.validate_result(torch.tensor(math.nan), torch.isnan, "m")


@pytest.mark.parametrize("disable", ["all", "deferred-checks"])
def test_stat_calls_per_check(megatron_with, core_minor, monkeypatch, disable):
    with megatron_with(disable) as core:
        rerun = core.rerun_state_machine
        machine = rerun.RerunStateMachine(mode=rerun.RerunMode.VALIDATE_RESULTS)
        run_step(machine, GOOD)
        stats, stat = [], os.stat
        monkeypatch.setattr(os, "stat", lambda *a, **k: stats.append(a) or stat(*a, **k))
        run_step(machine, GOOD)
        monkeypatch.undo()
    assert bool(stats) == (disable == "all" and core_minor < 19)

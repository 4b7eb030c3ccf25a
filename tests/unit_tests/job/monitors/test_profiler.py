"""What the profiler patch does when there is nothing to profile, or nowhere to write."""

import os
from argparse import Namespace
from unittest import mock

import pytest
import torch

from megatron.hotpath.formats.phases import Phase
from megatron.hotpath.job.loops.megatron_lm import MEGATRON_LM
from megatron.hotpath.job.monitors.profiler import patch as profiler
from megatron.hotpath.job.monitors.profiler import window as profiling
from megatron.hotpath.job.step import phases


@pytest.fixture(autouse=True)
def one_rank(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 0)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 1)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(phases, "step", 0)
    monkeypatch.chdir(tmp_path)


def train(fail_in=None, **changes):
    args = Namespace(profile=True, use_pytorch_profiler=True, profile_ranks=[])
    vars(args).update(profile_step_start=2, profile_step_end=4, iteration=0, train_iters=5)
    vars(args).update(tensorboard_dir=None, pytorch_profiler_collect_callstack=False)
    vars(args).update(changes)
    answers = {"configs": lambda section: [args], "steps_done": lambda: args.iteration}
    with mock.patch.multiple(MEGATRON_LM, **answers), profiler._profiling(MEGATRON_LM):
        for step in range(args.iteration + 1, args.train_iters + 1):
            phases.step = step
            phases.run(Phase.ITERATION, divmod, 1, step != fail_in)
    assert not torch.autograd._profiler_enabled()


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({"iteration": 4}, "iterations 3-4, and this run does 5-5"),
        ({"train_iters": 2}, "iterations 3-4, and this run does 1-2"),
        ({"profile": False}, "--use-pytorch-profiler needs --profile"),
        ({"profile_ranks": [8]}, "--profile-ranks names none"),
    ],
)
def test_a_missed_window_is_explained_and_writes_nothing(tmp_path, capsys, changes, why):
    train(**changes)
    assert why in capsys.readouterr().out and not list(tmp_path.iterdir())


def test_an_empty_window_is_a_usage_error(capsys):
    with pytest.raises(SystemExit) as stopped:
        train(profile_step_end=2)
    assert stopped.value.code == 2 and "--profile-step-end (2)" in capsys.readouterr().err


def test_a_crash_inside_the_window_leaves_a_trace(tmp_path):
    with pytest.raises(ZeroDivisionError):
        train(fail_in=3)
    assert (tmp_path / "torch_profile/rank-0.json.gz").stat().st_size


def test_a_trace_that_cannot_be_written_does_not_end_training(tmp_path, capsys):
    (tmp_path / "torch_profile").write_text("a file in the way")
    train()
    assert phases.step == 5 and capsys.readouterr().err.count("lost its profile") == 1


def test_a_capture_detaches_the_profiler_or_is_refused(tmp_path, monkeypatch):
    monkeypatch.delenv("TEARDOWN_CUPTI", raising=False)
    seen, stop = [], torch.profiler.profile.stop_trace
    monkeypatch.setattr(
        torch.profiler.profile,
        "stop_trace",
        lambda self: seen.append(os.environ.get("TEARDOWN_CUPTI")) or stop(self),
    )
    with profiling.profiling(profiling.Profile("torch", range(1), folder=tmp_path)):
        phases.run(Phase.ITERATION, int)
    assert seen == ["1"] and "TEARDOWN_CUPTI" not in os.environ

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    for cuda, setting, refused in (("12.6", "1", False), ("12.4", "1", True), ("13.0", "0", True)):
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setenv("TEARDOWN_CUPTI", setting)
        assert bool(profiling.why_it_would_stay_attached()) == refused

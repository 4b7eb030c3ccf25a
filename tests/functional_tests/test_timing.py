"""Timers, the audit and the profiler flags in real jobs. Each job serves several tests."""

import gzip
import json
import re
import shutil
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from megatron.hotpath.formats.phases import Phase
from tests import jobs
from tests.printed import audit, pair, tables

SCRIPT = (Path(__file__).with_name("timed_gpt.py"),)
TORCH_PROFILER = ["--profile", "--use-pytorch-profiler"]
SAVING = ["--save", "saved", "--save-interval", 2, "--tensorboard-dir", "logs/tb"]
MICROBATCHES = 2
FIRST = [*SAVING, "--log-interval", 2, "--nvtx-ranges", *TORCH_PROFILER]


def window(start, end):
    return ["--profile-step-start", start, "--profile-step-end", end]


def run(folder, *flags, **options):
    options = {"script": SCRIPT, "forked": True} | options
    return jobs.run(folder, *jobs.SMALL, *flags, **options)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    flags = [*FIRST, *window(0, 2), "--hotpath-audit-steps", 5]
    return run(tmp_path_factory.mktemp("job"), *flags, env={"TIMERS": 1, "STRAY_CALLS": 1})


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    return run(tmp_path_factory.mktemp("stock"), *FIRST, *window(0, 2), "--hotpath-disable", "all")


def resume(job, folder, *flags, **options):
    shutil.copytree(job.folder / "saved", folder / "saved")
    return run(folder, "--load", "saved", "--ckpt-step", 2, *flags, **options)


def labels(path):
    events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    return [event["name"] for event in events if event.get("cat") == "user_annotation"]


def steps_in(path):
    return sorted({int(name[8:]) for name in labels(path) if name.startswith("forward-")})


def test_a_users_timer_prints_with_no_flag_whoever_else_reads_it(job):
    assert list(tables(job)) == ["1-2", "3-4", "5-6"]
    for table in tables(job).values():
        low, high = pair(table["mine"])
        assert low >= 20 * MICROBATCHES and high >= 40 * MICROBATCHES
        assert "calls 4 " in table["mine"]


def test_levels_still_apply(job):
    names = set(tables(job)["3-4"])
    assert not names & {"level-2", "forward-compute", "optimizer", "interval-time"}
    assert re.search(r"level-0 \.+: \(", job.output) and "level-2" not in job.output


def test_ranks_may_have_different_timers(job):
    assert "longest on rank 0 | used on 1 of 2 ranks" in tables(job)["3-4"]["rank-0-only"]
    assert re.search(r"^    rank-0-only \.+: \(", job.outputs[1], re.MULTILINE)


def test_regions_print_in_the_interval_they_ran_in(job):
    table = tables(job)["3-4"]
    assert {"step-3", "step-4", "in-backward"} <= set(table) and "step-2" not in table
    assert "calls 4 " in table["recursion"]


def test_a_script_that_logs_every_timer_leaves_the_iteration_time_alone(job):
    logged = job.logged("elapsed time per iteration (ms)")
    for step in (2, 4, 6):
        assert float(logged[step]) > pair(tables(job)[f"{step - 1}-{step}"]["mine"])[1]


def test_timers_reach_tensorboard_in_seconds(job):
    scalars = EventAccumulator(str(job.folder / "logs/tb")).Reload().Scalars("mine-time")
    printed = [pair(table["mine"])[1] for table in tables(job).values()]
    assert [scalar.step for scalar in scalars] == [2, 4, 6]
    assert [scalar.value * 1000 for scalar in scalars] == pytest.approx(printed, abs=0.01)


def test_losses_and_saved_flags_equal_stock_megatrons(job, stock):
    def saved_args(job):  # saved inside the profiler's window
        from megatron.core import dist_checkpointing

        return dist_checkpointing.load_common_state_dict(job.folder / "saved/iter_0000002")["args"]

    assert len(job.losses) == 4 and job.losses == stock.losses
    assert not tables(stock)
    ours, theirs = saved_args(job), saved_args(stock)
    assert ours.profile and type(ours) is type(theirs)
    assert repr(vars(ours)) == repr(vars(theirs))


def test_the_audit_finds_a_hooks_file_calls(job):
    sites = audit(job, "file calls")
    assert sorted(site.split(" |")[0].strip() for site in sites) == [
        "open x2",
        "read x2",
        "stat x2",
    ]
    for site in sites:
        assert "| phase backward | ranks 0-1" in site and "in user_hook" in site
        assert "notes-0.txt" in site and "notes-1.txt" in site


def test_the_audit_finds_a_hooks_read_of_the_device_and_not_of_the_host(job):
    (site,) = [site for site in audit(job, "host waits") if "user_hook" in site]
    assert site.startswith("  item x2 ")


def test_a_window_from_step_0_has_its_steps_phases_and_regions(job):
    for rank in (0, 1):
        trace = job.folder / f"logs/torch_profile/rank-{rank}.json.gz"
        names = labels(trace)
        assert steps_in(trace) == [1, 2]
        assert [n for n in names if "ProfilerStep" in n] == ["ProfilerStep#0", "ProfilerStep#1"]
        for phase in (Phase.ITERATION, Phase.TRAIN_STEP, Phase.OPTIMIZER):
            assert names.count(phase.value) == 2
        assert names.count(Phase.BACKWARD.value) == names.count("in-backward") == 2 * MICROBATCHES


def test_a_resumed_run_that_exits_inside_the_window_writes_its_part(job, tmp_path):
    (tmp_path / "torch_profile").mkdir()
    (tmp_path / "torch_profile/rank-1.json.gz").write_text("the job before")
    flags = [*TORCH_PROFILER, *window(1, 6), "--profile-ranks", 1, "--exit-interval", 4]
    resumed = resume(job, tmp_path, *flags, "--hotpath-audit-steps", "4-9")
    assert [path.name for path in tmp_path.glob("torch_profile/*")] == ["rank-1.json.gz"]
    assert steps_in(tmp_path / "torch_profile/rank-1.json.gz") == [3, 4]
    assert (tmp_path / "torch_profile_before_2/rank-1.json.gz").read_text() == "the job before"
    assert not (tmp_path / "None").exists()
    assert "audit of step 4 on rank 0." in resumed.output


def test_nsys_runs_after_a_resume_and_timers_interval_is_obeyed(job, tmp_path):
    flags = ["--timers-interval", 3, "--timing-log-level", 1, "--timing-log-option", "all"]
    resumed = resume(job, tmp_path, "--profile", *window(1, 4), *flags, "--hotpath-audit-steps", 1)
    for output in resumed.outputs:
        assert re.findall(r"nsys (\w+) in step (\d+)", output) == [("on", "3"), ("off", "5")]
    assert list(tables(resumed)) == ["3", "4-6"]
    assert tables(resumed)["4-6"]["optimizer"].endswith("calls 3 | rank 1")
    assert "nothing will be audited" in resumed.output


@pytest.mark.slow
def test_on_core_0_18_the_audit_shows_the_stat_under_the_grad_hook_until_it_is_patched(tmp_path):
    flags = ["--hotpath-audit-steps", "4-5", "--log-interval", 6, "--tensorboard-dir", "tb"]
    stock = run(tmp_path / "a", *flags, "--hotpath-disable", "all", core_version="0.18.2")
    patched = run(tmp_path / "b", *flags, *TORCH_PROFILER, *window(1, 3), core_version="0.18.2")

    in_backward = [site for site in audit(stock, "file calls") if "phase backward" in site]
    assert in_backward and all(site.startswith("  stat x") for site in audit(stock, "file calls"))
    for site in in_backward:
        stack = r"post_hook.*check_grads.*validate_result.*_get_validation_call_info"
        assert re.search(stack, site, re.DOTALL) and "`call-info` patch removes it" in site
    waits = audit(stock, "host waits")
    assert any("`deferred-checks` patch removes it" in site for site in waits)
    assert not any("torch/optim" in site or "random.py" in site for site in waits)

    assert "file calls: none" in patched.output
    (gate,) = audit(patched, "host waits")
    assert re.match(r"  tolist x2 \| [\d.]+ ms \| phase gate \| ranks 0-1", gate)
    assert patched.losses == stock.losses != {}
    assert steps_in(tmp_path / "b/torch_profile/rank-0.json.gz") == [2, 3]
    assert "in-backward" in tables(patched)["1-6"]


def test_an_audit_on_a_cpu_leaves_rope_its_device(tmp_path):
    flags = ["--position-embedding-type", "rope", "--hotpath-audit-steps", 3, "--train-iters", 4]
    job = jobs.run(tmp_path, *jobs.SMALL, *flags, ranks=1, forked=True)
    assert len(job.losses) == 4 and "audit of step 3" in job.output

"""Each way for a job to die gets its `failure`, from simulated files and from earlier real ones."""

import shlex
import shutil
from pathlib import Path

import msgspec
import pytest

from megatron.hotpath.formats import pulse
from megatron.hotpath.formats.memory import HostMemory, Launch, OutOfMemory
from tests import asking, pulses, records

GIB = 2**30
LAUNCH = Launch(["--num-layers", "4", "--micro-batch-size", "2"])


def raised(text="Boom", kind="error", gpu=None, phase="forward", secondary=False):
    return {
        "failure": pulse.Failure(text, 12, phase, 5.0, pulses.ASLEEP, secondary, kind, gpu),
        "ending": "exception",
    }


def dead(folder, rank_1, others=None, stacks=None):
    """Write the heartbeats of a job that ended long ago, with those fields. Return its failure."""
    others = raised("Connection reset", secondary=True) if others is None else others
    fields = [rank_1 if rank == 1 else others for rank in range(4)]
    beats = [pulses.one(r, idle=0, time=5.0, started=0.0, **own) for r, own in enumerate(fields)]
    pulses.write(folder, beats)
    for rank, text in (stacks or {}).items():
        pulse.file_of(folder / pulse.FOLDER, rank, "stacks").write_text(text)
    return asking.failure(folder)


def state(held, reserved, free, asked, **more):
    sizes = (size and round(size * GIB) for size in (80, held, reserved, free, asked))
    return OutOfMemory(*sizes, **{"launch": LAUNCH} | more)


def out_of_memory(folder, gpu, phase="forward", steps_done=1):
    return dead(folder, raised("No room", "gpu_memory", gpu, phase) | {"steps_done": steps_done})


CAUSES = {
    "full": (state(75, 76, 1, 2), "too_large", "smaller --micro-batch-size"),
    "small gaps that would do": (state(76, 77, 0.1, 0.5), "too_large", "activations"),
    "full of weights": (
        state(75, 76, 1, 2, at_rest=70 * GIB),
        "too_large",
        "Hold less of the model",
    ),
    "gaps": (state(60, 76, 1, 4), "fragmentation", "expandable_segments:True"),
    "some gaps, in a first step": (state(70, 76, 1, 4), "too_large", "Up to 6.00 GiB in gaps"),
    "gaps too small": (state(60, 76, 1, 30), "too_large", "activations"),
    "expandable": (state(60, 76, 1, 4, expandable=True), "fragmentation", "on already"),
    "a graph's pool": (state(60, 76, 1, 4, in_private_pools=15 * GIB), "too_large", "activations"),
    "another process": (state(40, 41, 1, 2), "outside_torch", "nvidia-smi"),
    "a memory fraction": (state(39, 40, 20, 2, allowed=40 * GIB), "too_large", "Raise the"),
    "NCCL, beside a large cache": (state(60, 77, 0, None), "outside_torch", "memory_fraction"),
    "NCCL, on a full GPU": (state(76, 77, 0, None), "outside_torch", "smaller"),
    "CUDA, which says no more": (state(76, 77, None, None), "outside_torch", "smaller"),
}


@pytest.mark.parametrize("name", CAUSES)
def test_why_a_gpu_ran_out(tmp_path, name):
    gpu, cause, advice = CAUSES[name]
    failure = out_of_memory(tmp_path, gpu)
    assert (failure["kind"], failure["rank"], failure["step"]) == ("gpu_memory", 1, 12)
    assert failure["memory"]["cause"] == cause and advice in failure["advice"]
    assert failure["advice"].endswith(f"\n{failure['command']}")


@pytest.mark.parametrize("phase", ["optimizer", "checkpoint", "start-up"])
def test_smaller_microbatches_are_advised_only_where_they_help(tmp_path, phase):
    advice = out_of_memory(tmp_path, state(75, 76, 1, 2), phase)["advice"].partition("\n")[0]
    assert "--micro-batch-size" not in advice and "--use-distributed-optimizer" in advice


@pytest.mark.parametrize("recorded", [True, False], ids=["from rank 0's record", "from its flags"])
def test_a_job_that_ran_out_is_not_told_what_it_does_already(tmp_path, recorded):
    done = {"micro_batch_size": 1, "recompute_granularity": "full", "transformer_impl": "local"}
    flags = [word for name in done for word in (f"--{name.replace('_', '-')}", str(done[name]))]
    if recorded:
        records.write(tmp_path, steps=range(1, 2), time=1.0, start={"settings": done})
    gpu = state(75, 76, 1, 2, launch=LAUNCH if recorded else Launch(flags))
    advice = out_of_memory(tmp_path, gpu)["advice"]
    assert advice.startswith("Hold fewer activations: use more tensor parallelism. ")


def test_a_bridge_job_that_ran_out_gets_its_configs_names(tmp_path):
    start = {"settings": {"micro_batch_size": 2}, "versions": {"megatron-bridge": "0.8.0"}}
    records.write(tmp_path, steps=range(1, 2), time=1.0, start=start)
    advice = out_of_memory(tmp_path, state(75, 76, 1, 2, launch=None))["advice"]
    assert "a smaller train.micro_batch_size" in advice and "--" not in advice


def test_a_step_that_needs_more_than_the_earlier_ones(tmp_path):
    records.write(tmp_path, lambda *_: {"held_bytes": 40 * GIB, "starved_us": 900_000})
    failure = out_of_memory(tmp_path, state(75, 76, 1, 2), steps_done=11)
    assert failure["memory"]["cause"] == "too_large" and "11 steps that fit" in failure["evidence"]
    (finding,) = asking.document("report", tmp_path)["findings"]
    assert finding["cause"] == "launch_bound" and "--" not in finding["advice"]


@pytest.mark.parametrize(("began", "cause"), [(0.0, "growth"), (9.0, "too_large")])
def test_a_quick_leak_counts_only_in_the_attempt_that_failed(tmp_path, began, cause):
    def held(rank, step):
        return {"held_bytes": 18 * step * GIB}

    records.write(tmp_path, held, steps=range(1, 5), time=1.0)
    failed = raised("No room", "gpu_memory", state(75, 76, 1, 18))
    pulses.write(tmp_path, [pulses.one(1, idle=0, time=5.0, started=began, **failed)])
    assert asking.failure(tmp_path)["memory"]["cause"] == cause


@pytest.mark.parametrize(
    ("gpu", "name"),
    [("NVIDIA H100 80GB HBM3", "h100"), ("NVIDIA GB200", "gb200"), ("NVIDIA GH200 480GB", None)],
)
def test_the_plan_command_can_be_pasted(tmp_path, gpu, name):
    launch = Launch(
        ["--layout", "Et*3|(t)*2 <b>$x`y`", *["--bf16"] * 60], "/my dir/a.py", ["--mine"]
    )
    failure = out_of_memory(tmp_path, state(75, 76, 1, 2, gpu=gpu, launch=launch))
    start = [
        "hotpath",
        "plan",
        "--gpus",
        "4",
        "--memory-gib",
        "80",
        *(["--gpu", name] * bool(name)),
    ]
    rest = ["--script", launch.script, "--search", "--", *launch.flags]
    assert shlex.split(failure["command"]) == [*start, *rest] and "--mine" in failure["advice"]
    assert f"   {failure['command']}\n" in asking.text("status", tmp_path)
    asking.text("report", tmp_path, "--html", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "Failure: gpu_memory on rank 1" in page and "&lt;b&gt;$x`y`" in page


def test_a_job_without_megatrons_flags_gets_plain_words(tmp_path):
    failure = out_of_memory(tmp_path, state(75, 76, 1, 2, launch=None))
    assert failure["command"] is None and "--" not in failure["advice"]


def sample(used, own=4, kills=0):
    return {"host_memory": HostMemory(own * GIB, 0, used * GIB, 100 * GIB, True, kills)}


ENDED = "Process 1 has ended. Recent kills for memory: {}\n"
CRASH = (
    'Fatal Python error: Bus error\n\nStack (most recent call first):\n  File "/a.py", line 1 in f'
)
WORKER = raised("DataLoader worker (pid 7) is killed", "killed", phase="data")
# Rank 1's fields, the other ranks', and rank 1's `.stacks` file; the kind, and the rank.
ENDS = {
    "a kill": (sample(30), None, ENDED.format(0), "killed", 1),
    "a kill that the kernel counted": (sample(30), None, ENDED.format(1), "host_memory", 1),
    "another process's line": (sample(30), None, ENDED.format(1).replace("1", "2"), "killed", 1),
    "a kill at the limit": (sample(99), None, "", "host_memory", 1),
    "the largest of a full node": (sample(99, own=50), sample(99), "", "host_memory", 1),
    "all ranks at once": (sample(30), sample(30), "", "killed", None),
    "a worker killed for memory": (WORKER | sample(30, kills=1), None, "", "host_memory", 1),
    "a worker killed otherwise": (WORKER | sample(30), None, "", "killed", 1),
    "an allocation": (raised("MemoryError", "host_memory"), None, "", "host_memory", 1),
    "a signal": ({"ending": "signal"} | sample(99), {"ending": "signal"}, "", "killed", None),
    "a crash": (sample(99), None, CRASH + "\n" + ENDED.format(0), "error", 1),
    "an error": (raised(), None, "", "error", 1),
    "a NaN": (raised(kind="nan"), None, "", "nan", 1),
    "a later version's kind": (raised(kind="gremlins"), None, "", "error", 1),
    "an exit code": ({"ending": "exit", "exit_code": 3}, {"ending": "exit"}, "", "error", None),
    "the rerun's exit code": ({"ending": "exit", "exit_code": 17}, None, "", "nan", None),
    "an exit on one rank": ({"ending": "exit", "exit_code": 3}, None, "", "error", 1),
    "an exit, then torchrun's signals": ({"ending": "exit"}, {"ending": "signal"}, "", "error", 1),
    "one rank leaves the loop": ({"ending": "finished"}, None, "", "error", 1),
    "a signal after the last step": (
        {"ending": "finished"},
        {"ending": "signal"},
        "",
        "killed",
        None,
    ),
    "a signal to one rank": ({"ending": "signal"}, None, "", "killed", 1),
}


@pytest.mark.parametrize("name", ENDS)
def test_every_dead_job_has_a_failure(tmp_path, name):
    rank_1, others, stacks, kind, rank = ENDS[name]
    records.write(tmp_path, steps=range(1, 12))
    failure = dead(tmp_path, rank_1, others, {1: stacks})
    assert (failure["kind"], failure["rank"], failure["step"]) == (kind, rank, 12)
    assert failure["evidence"] and failure["advice"]
    assert bool(failure["where"]) == (
        ("failure" in rank_1 and "worker" not in name) or name == "a crash"
    )


@pytest.mark.parametrize(
    "fields", [{"ending": "finished"}, {"ending": "exit", "skips_training": True}]
)
def test_a_job_that_ended_as_planned_has_none(tmp_path, fields):
    records.write(tmp_path)
    caught = (
        {"failure": raised(kind="gpu_memory")["failure"]} if "skips_training" not in fields else {}
    )
    assert dead(tmp_path, fields | caught, fields) is None


def test_a_lost_connection_comes_before_the_launchers_signals(tmp_path):
    lost = raised("NCCL error: remote process exited", secondary=True)
    lost["failure"].time = 4.0
    failure = dead(tmp_path, lost, {"ending": "signal"})
    assert (failure["kind"], failure["rank"]) == ("error", 1) and "network" in failure["advice"]


def test_an_abort_at_nccls_timeout_does_not_hide_the_hang(tmp_path):
    pulses.write(tmp_path, [pulses.one(r, waits=r != 1, idle=700, time=5.0) for r in range(4)])
    pulse.file_of(tmp_path / pulse.FOLDER, 1, "stacks").write_text(CRASH)
    failure = asking.failure(tmp_path)
    assert (failure["kind"], failure["rank"]) == ("hang", 1)


@pytest.mark.parametrize(
    ("caller", "kind"), [("train", "nan"), ("checkpoint_and_decide_exit", "error")]
)
def test_an_earlier_releases_save_with_no_folder(tmp_path, caller, kind):
    error = raised("TypeError: expected str, bytes or os.PathLike object, not NoneType")
    names = "train", caller, "save_checkpoint_and_time", "join"
    error["failure"].stack = [f"/opt/megatron/training/training.py:1 in {name}" for name in names]
    assert dead(tmp_path, error, error)["kind"] == kind


def missing(path):
    return raised(f"FileNotFoundError: [Errno 2] No such file or directory: {path!r}")


INDEX = f"{'0a' * 16}-GPTDataset-train-document_index.npy"
BESIDE_THE_DATA = missing(f"/data/it's/cache/GPTDataset_indices/{INDEX}")
BLEND = missing(f"/tmp/cache/{'0a' * 16}-BlendedDataset-valid-dataset_sample_index.npy")
# Rank 1's fields and the other ranks'; a part of the evidence, and of the advice.
ERRORS = {
    "a cache beside the data": (
        BESIDE_THE_DATA,
        None,
        "rank 1 cannot see",
        "Set --data-cache-path",
    ),
    "a cache that is set": (BLEND, None, "in /tmp/cache,", "is set, but this folder is not shared"),
    "a cache that rank 0 lacks too": (BLEND, BLEND, "no rank built it", "Build it"),
    "a cache that had to exist": (BLEND | {"expects_index_cache": True}, None, "no rank", "Build"),
    "a missing data file": (missing("/data/text_index.npy"), None, "It raised", "Start at"),
    "a full disk": (raised("OSError: No space left on device"), None, "It raised", "Free space"),
    "a late CUDA error": (raised("CUDA error: an illegal memory access"), None, "", "BLOCKING=1"),
}


@pytest.mark.parametrize("name", ERRORS)
def test_the_advice_for_an_error(tmp_path, name):
    rank_1, others, evidence, advice = ERRORS[name]
    failure = dead(tmp_path, rank_1, others)
    assert evidence in failure["evidence"] and advice in failure["advice"]
    assert ("index cache" in failure["evidence"]) == ("cache" in name)


def test_host_memory_that_went_within_one_step(tmp_path):
    records.write(tmp_path, lambda *_: {"host_bytes": GIB}, steps=range(1, 12))
    assert "only 1.00 GiB in step 11" in dead(tmp_path, sample(99, own=90))["advice"]


@pytest.mark.parametrize(("idle", "kind"), [(20, None), (400, "hang")])
def test_a_stall_is_no_failure_until_it_is_a_hang(tmp_path, idle, kind):
    pulses.write(tmp_path, [pulses.one(rank, waits=rank != 1, idle=idle) for rank in range(4)])
    failure = asking.failure(tmp_path)
    assert (failure and (failure["kind"], failure["where"])) == (kind and (kind, pulses.ASLEEP[-1]))


def test_ranks_that_wait_for_a_dead_one_do_not_hide_its_death(tmp_path):
    waiting = [pulses.one(rank) for rank in range(4)]
    waiting[1] = msgspec.structs.replace(pulses.one(1, waits=False, idle=0), **sample(30))
    pulses.write(tmp_path, waiting)
    pulse.file_of(tmp_path / pulse.FOLDER, 1, "stacks").write_text(ENDED.format(1))
    assert asking.failure(tmp_path)["kind"] == "host_memory"
    (culprit,) = asking.document("status", tmp_path)["culprits"]
    assert (culprit["rank"], culprit["line"], culprit["phase"]) == (1, None, None)


@pytest.fixture(scope="module")
def earlier(tmp_path_factory):
    """Files from before host memory was recorded. Their GPU was the simulated one."""
    folder = tmp_path_factory.mktemp("earlier")
    shutil.unpack_archive(Path(__file__).with_name("earlier_records.tar.xz"), folder, filter="data")
    return folder


def test_an_earlier_gpu_leak(earlier, tmp_path):
    failure = asking.failure(earlier / "gpu_leak")
    assert (failure["memory"]["cause"], failure["memory"]["asked_bytes"]) == ("growth", 32 << 20)
    page = tmp_path / "page.html"
    report = asking.document("report", earlier / "gpu_leak", "--html", page)
    (leak,) = report["memory_growth"]
    assert (leak["bytes_per_step"], leak["runs_out_at_step"]) == (pytest.approx(4 * GIB), 19)
    assert "micro-batch" not in str(report["findings"]) and "<polyline" in page.read_text()


def test_an_earlier_kill_has_no_stale_line(earlier):
    failure = asking.failure(earlier / "host_leak")
    assert [failure[key] for key in ("kind", "rank", "step", "where")] == ["killed", 1, 36, None]
    assert "16.0 MiB of new pages" in failure["evidence"]
    assert "grad_sync" not in asking.text("status", earlier / "host_leak")


def test_an_earlier_exit_code_is_not_healthy(earlier):
    failure = asking.failure(earlier / "nan_stop")
    assert [failure[key] for key in ("kind", "step", "rank", "where")] == ["nan", 12, None, None]
    assert "came back" in failure["evidence"]
    assert "healthy" not in asking.text("report", earlier / "nan_stop")


def test_earlier_peaks(earlier):
    first, second = asking.document("report", earlier / "resume_peak")["memory_by_attempt"]
    assert second["above_previous"] == pytest.approx(0.22, abs=0.01) and "load" in second["peak_in"]
    assert first["peak_in"] is None and asking.memory_findings(earlier / "resume_peak") == []
    runs = earlier / "recompute_off", earlier / "recompute_on"
    peaks = [asking.document("compare", *runs)[side]["peak_allocated_bytes"] / GIB for side in "ab"]
    assert peaks == pytest.approx([16.2, 12.8], abs=0.05)
    assert "16.23 GiB to 12.76 GiB" in asking.text("compare", *runs)


def test_the_peak_of_each_period(tmp_path):
    def line(started, **periods):
        peaks = {
            name: {"allocated": most * GIB, "reserved": most * GIB, "reached": seen * GIB}
            for name, (most, seen) in periods.items()
        }
        return msgspec.json.encode(
            {"format": 1, "attempt": "", "started": started, "periods": peaks}
        )

    for first, time, gib in (1, 100.0, 50), (21, 900.0, 61):
        sizes = {"allocated_bytes": gib * GIB, "reserved_bytes": gib * GIB}
        records.write(tmp_path, lambda *_, s=sizes: s, steps=range(first, first + 20), time=time)
    (tmp_path / pulse.FOLDER).mkdir()
    lines = [line(90, steps=(45, 45)), b"cut {", line(890, loading=(61, 61), steps=(52, 40))]
    pulse.file_of(tmp_path / pulse.FOLDER, 0, "memory").write_bytes(b"\n".join(lines))
    first, second = asking.document("report", tmp_path)["memory_by_attempt"]
    assert (first["peak_in"], first["periods"]["steps"]["allocated"]) == ("steps", 50 * GIB)
    assert (second["peak_in"], second["periods"]["steps"]["exact"]) == ("loading", False)
    assert "<= 52.00" in asking.text("report", tmp_path)

"""What a one-node Slurm on a CPU cannot show: pyxis, nsys and a job that goes wrong."""

import os
import shutil
import sys
import time
from pathlib import Path

import pytest

from tests import jobs, recipes, venvs
from tests.recipes import EXAMPLES, recorder


def tool(name):
    return shutil.which(name, path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")


def test_shellcheck():
    scripts = [path for path in EXAMPLES.iterdir() if path.suffix in (".sh", ".sbatch", ".env")]
    scripts += [
        *jobs.ROOT.glob("tools/*.sh"),
        jobs.ROOT / "docker/install.sh",
        jobs.ROOT / ".ci/run",
    ]
    venvs.run(tool("shellcheck"), "--external-sources", *scripts)


@pytest.mark.skipif(not tool("hadolint"), reason="hadolint is not installed")
def test_hadolint():
    venvs.run(tool("hadolint"), jobs.ROOT / "Dockerfile")


def batch(folder, *flags, srun="", minutes_left=60, **variables):
    """Run train.sbatch against stand-ins. Returns the result, srun's words and if it requeued."""
    programs = {
        "srun": recorder(folder / "srun.txt", srun),
        "scontrol": recorder(folder / "scontrol.txt"),
        "squeue": f"#!/bin/sh\necho {int(time.time()) + minutes_left * 60 + 59}\n",
    }
    venvs.write_files(folder, programs | {"srun.txt": "", "scontrol.txt": ""})
    env = {"PATH": f"{folder}:/usr/bin:/bin", "EXAMPLES": str(EXAMPLES), "RUN_DIR": "my run"}
    env |= {"SLURM_JOB_ID": "41", "SLURM_JOB_NUM_NODES": "2", "HOSTNAME": "login"}
    script = EXAMPLES / "train.sbatch"
    done = venvs.run("bash", script, *flags, env=env | variables, cwd=folder, check=False)
    requeued = "requeue" in (folder / "scontrol.txt").read_text()
    return done, (folder / "srun.txt").read_text().splitlines(), requeued


def saves(step):
    file = "$RUN_DIR/checkpoints/latest_checkpointed_iteration.txt"
    return f'mkdir -p "$RUN_DIR/checkpoints"; printf {step} > "{file}"'


@pytest.mark.parametrize(
    ("srun", "code", "requeued"),
    [
        (saves(400), 0, True),
        (saves(1000), 0, False),
        ("", 1, False),
        (f"{saves(9)}; exit 7", 7, False),
    ],
    ids=["advanced", "finished", "stuck", "failed"],
)
def test_only_a_job_that_advanced_and_is_unfinished_requeues(tmp_path, srun, code, requeued):
    done, _, did = batch(tmp_path, srun=srun)
    assert (done.returncode, did) == (code, requeued)


def test_each_attempt_meets_on_the_first_host_under_a_new_id(tmp_path):
    done, words, _ = batch(tmp_path, srun="echo $RDZV_ENDPOINT $RDZV_ID", SLURM_RESTART_COUNT="3")
    assert done.stdout.split() == [f"{os.uname().nodename}:20041", "41-3"]
    assert words[words.index("--exit-duration-in-mins") + 1] == "50"
    assert not [word for word in words if "container" in word]


def test_pyxis_gets_the_image_and_the_folders(tmp_path):
    _, words, _ = batch(tmp_path, CONTAINER_IMAGE="/images/a.sqsh", CONTAINER_MOUNTS="/data:/data")
    assert words[words.index("--container-image") + 1] == "/images/a.sqsh"
    mounts = words[words.index("--container-mounts") + 1].split(",")
    assert set(mounts) == {f"{p}:{p}" for p in (tmp_path, tmp_path / "my run", EXAMPLES, "/data")}


@pytest.mark.parametrize(
    ("flags", "minutes", "message"),
    [([], 10, "SAVE_MARGIN_MINS"), (["--train-iters=5"], 60, "TRAIN_ITERS")],
)
def test_a_job_that_cannot_work_stops_before_it_starts(tmp_path, flags, minutes, message):
    done, words, _ = batch(tmp_path, *flags, minutes_left=minutes)
    assert (done.returncode, words) == (2, []) and message in done.stderr


def test_nsys_captures_the_profiled_steps_under_a_name_per_task(tmp_path):
    run_the_rest = 'shift; while [[ $1 == -* ]]; do shift; done; exec "$@"'
    venvs.write_files(tmp_path, {"nsys": recorder(tmp_path / "nsys.txt", run_the_rest)})
    words = recipes.torchrun_arguments(tmp_path, "profile_nsys.sh", SLURM_PROCID="5")
    assert {"--profile", "--nvtx-ranges"} <= set(words) and "--use-pytorch-profiler" not in words
    options = (tmp_path / "nsys.txt").read_text()
    assert "--capture-range=cudaProfilerApi\n" in options and "-task5-" in options


def test_the_cpu_run_is_the_recipe_with_other_numbers(tmp_path):
    def flags(script):
        words = recipes.torchrun_arguments(tmp_path / script, script)
        return [word for word in words if word.startswith("-")]

    assert flags("train_cpu.sh") == flags("train_8b.sh")


def test_the_cpu_run_keeps_the_callers_variables(tmp_path):
    words = recipes.torchrun_arguments(tmp_path, "train_cpu.sh", TRAIN_ITERS="5")
    assert [words[words.index(flag) + 1] for flag in ("--train-iters", "--num-layers")] == [
        "5",
        "2",
    ]


def test_the_profile_is_long_enough_to_show_a_straggler(tmp_path):
    words = recipes.torchrun_arguments(tmp_path, "profile_pytorch.sh")
    start, end = (int(words[words.index(f"--profile-step-{at}") + 1]) for at in ("start", "end"))
    assert end - start >= 3

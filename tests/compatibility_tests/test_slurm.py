"""The sbatch examples under a real Slurm."""

import json
import re
import sys

import pytest

from tests import jobs, recipes, slurm, venvs, verifying

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def cluster():
    if reason := slurm.why_not():
        pytest.skip(reason)
    with slurm.cluster() as running:
        yield running


def submit(cluster, folder, script, *flags, **variables):
    settings = recipes.tiny() | {"GPUS_PER_NODE": 1, "PYTHON": sys.executable} | variables
    env = jobs.environment(EXAMPLES=recipes.EXAMPLES, **settings)
    job = cluster.run(
        "sbatch", "--parsable", recipes.EXAMPLES / script, *flags, env=env, cwd=folder
    )
    return cluster.finished(job), (folder / f"slurm-{job}.out").read_text()


def test_a_job_trains_saves_requeues_and_finishes(cluster, tmp_path):
    # --exit-interval leaves by the same path as the time limit, whose least value is a minute.
    state, output = submit(
        cluster,
        tmp_path,
        "train.sbatch",
        *("--exit-interval", 4),
        TRAIN_ITERS=6,
        TRAIN_SCRIPT=recipes.EXAMPLES / "time_your_block.py",
    )
    assert (state["JobState"], state["Restarts"]) == ("COMPLETED", "1"), output[-4000:]
    first, second = output.split("Saved step 4 of 6; requeueing.")
    steps = [list(jobs.Job(tmp_path, [0], [text]).losses) for text in (first, second)]
    assert steps == [[1, 2, 3, 4], [5, 6]]
    assert "Finished at step 6" in second
    assert re.search(r"my-mlp\W.*\d", first), "time_your_block.py's region is not in the log"

    # Four hours, less the margin of ten minutes and the moments before the script asked.
    limits = re.findall(r"exit_duration_in_mins \.+ (\d+)", output)
    assert len(limits) == 2 and set(limits) <= {"228", "229", "230"}

    record = tmp_path / f"runs/job-{state['JobId']}/tensorboard"
    report = venvs.run(sys.executable, "-m", "megatron.hotpath", "report", record, "--json")
    assert json.loads(report.stdout)["steps"] == 6


def test_the_storage_job_measures(cluster, tmp_path):
    state, output = submit(
        cluster,
        tmp_path,
        "storage.sbatch",
        *("--generate", "1MB", "--epochs", 1, "--allow-cached"),
        DATA_PATH=tmp_path / "data",
    )
    assert state["JobState"] == "COMPLETED", output[-4000:]
    summary = json.loads((tmp_path / f"runs/job-{state['JobId']}/storage.json").read_text())
    assert summary["dataset_bytes"] == 1_000_000 + (tmp_path / "data.idx").stat().st_size
    assert summary["workload"]["compute_ms"] == 5
    (epoch,) = summary["epochs"]
    assert epoch["bytes_asked"] == summary["workload"]["steps"] * (64 + 1) * 2


def test_verify_runs_srun(cluster, tmp_path):
    rank = 'RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID WORLD_SIZE=$SLURM_NTASKS exec "$@"'
    srun = ("srun", "--ntasks", 2, "bash", "-c", rank, "bash", sys.executable, jobs.SCRIPT)
    env = jobs.environment(MASTER_ADDR="127.0.0.1", MASTER_PORT=jobs.free_port())
    command = (*verifying.VERIFY, "--json", "--steps", 3, "--", *srun, *jobs.SMALL)
    result = json.loads(cluster.run(*command, "--tensorboard-dir", "tb", env=env, cwd=tmp_path))
    assert (result["verdict"], result["ranks"]) == ("same", 2) and list(tmp_path.iterdir()) == []


def test_verify_ends_an_srun_that_drops_its_variables_without_a_checkpoint(cluster, tmp_path):
    rank = "trap 'touch checkpoint' TERM; echo using world size: 1; sleep 400 & wait"
    command = (*verifying.VERIFY, "--", "srun", "--export=NONE", "/bin/bash", "-c", rank)
    assert cluster.run(*command, env=jobs.environment(), cwd=tmp_path, check=False) == ""
    job = cluster.run("squeue", "--states=all", "-h", "--sort=-i", "-o", "%i").split()[0]
    assert cluster.finished(job)["JobState"] != "COMPLETED" and list(tmp_path.iterdir()) == []

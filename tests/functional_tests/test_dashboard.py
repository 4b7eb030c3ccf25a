"""The `hotpath/` scalars of real jobs, in real event files and in W&B, offline."""

import json

import pytest

from megatron.hotpath.commands import main
from tests import jobs, printed, production

pytestmark = pytest.mark.slow

FLAGS = [*jobs.SMALL, "--train-iters", 14, "--log-interval", 4]
WANDB = ["--wandb-project", "p", "--wandb-exp-name", "e", "--wandb-save-dir", "wandb"]


def run(folder, *flags, **options):
    env = production.environment(folder)
    job = jobs.run(folder, *FLAGS, *WANDB, *flags, env=env, forked=True, **options)
    assert "monotonically" not in job.output and "gets no more" not in job.output
    return job


def rows_with_ours(job):
    rows = [row for row in production.wandb_history(job) if "hotpath/step_ms" in row]
    return {int(row["_step"]): {name: float(v) for name, v in row.items()} for row in rows}


def test_both_writers_get_the_last_ranks_steps(tmp_path, capsys):
    flags = ["--tensorboard-dir", "tb", "--pipeline-model-parallel-size", 2, "--exit-interval", 13]
    job = run(tmp_path, *flags)
    found = {tag: dict(series) for tag, series in printed.scalars(job, ours=True).items()}
    assert all(list(series) == [4, 8, 12, 13] for series in found.values())

    record = tmp_path / "tb/hotpath/rank-00001.jsonl"
    lines = [json.loads(line) for line in record.read_text().splitlines()]
    step_ms = {line["step"]: sum(line["host_us"]) / 1000 for line in lines if "host_us" in line}

    def mean_ms(first, last):
        return pytest.approx(sum(map(step_ms.get, range(first, last + 1))) / (last + 1 - first))

    assert found["hotpath/step_ms"][4] == mean_ms(3, 4)
    assert found["hotpath/step_ms"][8] == mean_ms(5, 8)
    assert found["hotpath/wait_ms/pipeline"][8] > 0 and found["hotpath/memory_gib/host"][13] > 0.1
    main(["report", str(record), "--json"])
    goodput = json.loads(capsys.readouterr().out)["goodput"]
    assert found["hotpath/goodput"][13] == pytest.approx(goodput, rel=0.01)

    rows = rows_with_ours(job)
    assert list(rows) == [4, 8, 12] and all("lm loss" in row for row in rows.values())
    before, last = (int(rows[step]["hotpath/last_step"]) for step in (8, 12))
    assert rows[12]["hotpath/step_ms"] == mean_ms(before + 1, last)


def test_wandb_alone_shows_skipped_updates_as_no_goodput(tmp_path):
    flags = [flag for flag in FLAGS if flag != "--bf16"]
    flags += [*WANDB, "--fp16", "--initial-loss-scale", 2**40]
    job = jobs.run(tmp_path, *flags, env=production.environment(tmp_path), forked=True)
    rows = rows_with_ours(job)
    assert list(rows) == [4, 8, 12] and not list(tmp_path.rglob("rank-*"))
    assert (rows[12]["hotpath/skipped_updates"], rows[12]["hotpath/goodput"]) == (1, 0)

"""What the released version offered still works, and what it wrote still opens."""

import json
import os
import re
import shutil
import sys

import pytest

from megatron.hotpath.commands import VERBS
from tests import hanging, jobs, venvs

RELEASED = "c27e2d7"
CORE = "0.19.2"  # the newest that it ran on
# `last_at` rests on an estimate of the clocks' offsets, so a close collective may count otherwise.
JUDGED = ("findings", "next", "warnings", "last_at")
FLAGS = [*jobs.SMALL, "--train-iters", 8, "--tensorboard-dir", "tb"]


def unpacked(commit, folder):
    archive = ["git", "archive", "--output", folder / "all.tar", commit]
    if venvs.run(*archive, cwd=jobs.ROOT, check=False).returncode:
        pytest.skip(f"needs a clone whose history holds {commit}")
    shutil.unpack_archive(folder / "all.tar", folder, filter="tar")
    return folder


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    return unpacked(RELEASED, tmp_path_factory.mktemp("released"))


def environment(root):
    return {"PYTHONPATH": f"{root}:{jobs.core(CORE)}"}


def hotpath(root, *words, cwd):
    env = jobs.environment(**environment(root))
    return venvs.run(
        sys.executable, "-P", "-m", "megatron.hotpath", *words, env=env, cwd=cwd
    ).stdout


@pytest.fixture(scope="module")
def old_job(released):
    flags = [*FLAGS, "--save", "saved", "--save-interval", 4, "--profile", "--use-pytorch-profiler"]
    flags += ["--profile-step-start", 2, "--profile-step-end", 4]
    script = [released / "pretrain_gpt.py"]
    job = jobs.run(released / "run", *flags, script=script, env=environment(released), forked=True)
    assert "call-info" in job.output and "job/" not in job.output
    return job


def within(old, new):
    """Documents may gain keys. What is made of the figures may improve, but keeps its keys."""
    if isinstance(old, dict):
        return all(k in new and (k in JUDGED or within(v, new[k])) for k, v in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(within, old, new))
    if isinstance(old, float):  # a sum in another order may round to the next sixth decimal
        return new == pytest.approx(old, rel=0, abs=1e-5)
    return old == new


@pytest.mark.parametrize(
    "words",
    [["report", "tb"], ["compare", "tb", "tb"], ["trace", "torch_profile"]],
    ids=lambda w: w[0],
)
def test_its_record_and_traces_give_the_documents_that_they_gave(released, old_job, words):
    old, new = (
        json.loads(hotpath(root, *words, "--json", cwd=old_job.folder))
        for root in (released, jobs.ROOT)
    )
    assert old["format"] == 1 and within(old, new)
    keys = {"cause", "ranks", "ms_per_step", "evidence", "advice"}
    assert all(keys <= finding.keys() for finding in new.get("findings", ()))


def test_its_checkpoint_resumes_and_its_record_goes_on(old_job, tmp_path):
    shutil.copytree(old_job.folder / "tb", tmp_path / "tb")
    flags = [*FLAGS, "--load", old_job.folder / "saved", "--ckpt-step", 4]
    resumed = jobs.run(tmp_path, *flags, core_version=CORE, forked=True)
    # After a resume, Megatron's second log line is the mean of the first two steps.
    assert [resumed.losses[step] for step in (5, 7, 8)] == [old_job.losses[s] for s in (5, 7, 8)]
    report = json.loads(hotpath(jobs.ROOT, "report", "tb", "--json", cwd=tmp_path))
    assert (report["steps"], report["ranks"], report["warnings"]) == (8, 2, [])


def test_a_rank_that_still_runs_it_is_named(released, tmp_path):
    roots = [str(jobs.ROOT), str(released)]
    script = tmp_path / "by_rank.py"
    script.write_text(
        f"import os, sys\nsys.path.insert(0, {roots}[int(os.environ['RANK'])])\n"
        "from megatron.hotpath.gpt import main\nmain()"
    )
    job = jobs.run(tmp_path, *FLAGS, script=[script], core_version=CORE, forked=True, check=False)
    assert job.codes[0] == 2 and not job.losses
    assert "rank 1 started without hotpath, or with an older one" in job.outputs[0]


@pytest.mark.parametrize("verb", sorted(VERBS.keys() - {"status", "capture", "verify", "plan"}))
def test_its_commands_keep_their_flags(released, tmp_path, verb):
    old, new = (
        set(re.findall(r"--[a-z][\w-]+", hotpath(root, verb, "--help", cwd=tmp_path)))
        for root in (released, jobs.ROOT)
    )
    assert "--json" in old and old <= new


def test_its_api_flags_patches_and_ranges_keep_their_names(released, tmp_path):
    def offered(root, settings, phases):
        script = (
            f"import megatron.hotpath as h, megatron.hotpath.{settings} as s, "
            f"megatron.hotpath.{phases} as p\n"
            "print(*(getattr(h, name).__name__ for name in h.__all__), *s.OPTIONS,"
            " *(o.variable for o in s.OPTIONS.values()), *(phase.value for phase in p.Phase))"
        )
        env = jobs.environment(**environment(root))
        names = venvs.run(sys.executable, "-P", "-c", script, env=env).stdout.split()
        patches = json.loads(hotpath(root, "patches", "--json", cwd=tmp_path))["patches"]
        return {*names, *((patch["name"], patch["state"]) for patch in patches)}

    old = offered(released, "settings", "phases")
    assert {"region", "HOTPATH_DIR", ("call-info", "applied")} < old
    assert old <= offered(jobs.ROOT, "base.settings", "formats.phases")


@pytest.mark.parametrize("upgrade", [False, True])
def test_a_checkout_that_it_patched_upgrades_and_reverts(released, tmp_path, upgrade):
    stock = {"megatron/core/__init__.py": "# A fork.\n\nimport torch\n"}
    venvs.write_files(tmp_path, stock)
    hotpath(released, "vendor", "--apply", tmp_path, cwd=released)
    shutil.rmtree(tmp_path / "megatron/hotpath/analysis/runs")  # as Megatron-LM's .gitignore did
    if upgrade:
        hotpath(jobs.ROOT, "vendor", "--apply", tmp_path, cwd=released)
        assert not (tmp_path / "megatron/hotpath/lifecycle.py").exists()
        assert "--steps" in hotpath(tmp_path, "report", "--help", cwd=released)
    hotpath(jobs.ROOT, "vendor", "--revert", tmp_path, cwd=released)
    left = {str(p.relative_to(tmp_path)): p.read_text() for p in tmp_path.rglob("*") if p.is_file()}
    assert left == stock


def test_a_tree_that_it_wrote_upgrades_and_trains_with_its_own_script(released, old_job, tmp_path):
    tree = tmp_path / "tree"
    hotpath(released, "vendor", tree, cwd=tmp_path)
    assert (
        "megatron"
        in json.loads(hotpath(jobs.ROOT, "vendor", tree, "--json", cwd=tmp_path))["changed"]
    )
    options = {"script": [tree / "pretrain_gpt.py"], "env": {"PYTHONPATH": tree}, "forked": True}
    job = jobs.run(tmp_path, *FLAGS, **options)
    assert f"from {tree}/megatron/core" in job.output and job.losses == old_job.losses


@pytest.mark.parametrize("plant", ["gil", "crash"])
def test_the_watchdogs_files_and_the_record_of_the_next_release_open_whole(tmp_path, plant):
    old = unpacked("c32a80f", tmp_path)
    script, watch = old / "tests/functional_tests/planted_hangs.py", tmp_path / "job/run/watch"

    def until_it_has_the_line(processes):
        stacks = watch / "rank-00001.stacks"
        hanging.wait_until(lambda: stacks.exists() and "planted_hold" in stacks.read_text())
        return hanging.wait_for(watch.parents[1], "hung")

    options = {"env": environment(old) | {"PLANT": plant, "GUILTY": 1}, "forked": True}
    options |= {"check": False, "meanwhile": until_it_has_the_line if plant == "gil" else None}
    job = jobs.run(tmp_path / "job", *hanging.FLAGS, *hanging.SOON, script=[script], **options)
    hanging.wait_for(job.folder, "stopped")
    os.utime(watch / "rank-00001.stacks", (0, 0))  # that release takes a fresh one for life
    for verb in ("status", "report"):
        before, now = (
            json.loads(hotpath(root, verb, "run", "--json", cwd=job.folder))
            for root in (old, jobs.ROOT)
        )
        assert within(before, now) and "planted_" in json.dumps(now)

"""A Core whose code has changed under the patches: the run says what it lost."""

import re
import shutil

import pytest

from tests import jobs, venvs

pytestmark = pytest.mark.slow

LOOP = "training/training.py"


def run(folder, edits, *flags, **options):
    """`edits` maps a file below megatron/ to a pattern and its replacement."""
    copy = folder / "copy/megatron"
    shutil.copytree(
        venvs.SITE / "megatron", copy
    )  # with its bytecode, which saves most of the time
    for name, (pattern, replacement) in edits.items():
        text, count = re.subn(pattern, replacement, (copy / name).read_text())
        assert count, name
        (copy / name).write_text(text)
    env = {"PYTHONPATH": f"{copy.parent}:{jobs.ROOT}"}
    flags = [*jobs.SMALL, "--train-iters", 4, "--tensorboard-dir", "tb", *flags]
    job = jobs.run(folder, *flags, ranks=1, forked=True, env=env, **options)
    job.states = dict(re.findall(r"^\[hotpath\]   (\S+) +(.*)", job.output, re.MULTILINE))
    return job


RENAMED = {LOOP: (r"\btrain_step\(", "one_step(")}


def test_a_renamed_function_takes_out_its_patch_and_those_that_need_it(tmp_path):
    job = run(tmp_path, RENAMED | {"core/package_info.py": (r"MINOR = \d+", "MINOR = 99")})
    assert job.states["phases"] == "skipped (megatron.training.training has no train_step)"
    assert job.states["step-record"] == "skipped (needs phases, which is skipped)"
    assert job.states["deferred-checks"] == "applied" and len(job.losses) == 4
    assert "patches skipped: phases" in job.output and not (tmp_path / "tb/hotpath").exists()
    assert job.output.count("is newer than any that hotpath is tested on") == 1


def test_the_run_stops_if_a_flag_asked_for_what_is_lost(tmp_path):
    job = run(tmp_path, RENAMED, "--hotpath-dir", "record", check=False)
    assert job.codes == [1] and not job.losses
    assert "--hotpath-dir needs the patch step-record" in job.output.splitlines()[-1]


@pytest.mark.parametrize(
    ("edit", "faults"),
    [
        # The old name stays, and the loop calls another function.
        (
            (
                r"(?s)\ndef train_step\((.*?)\) = train_step\(",
                r"\ndef train_step(optimizer): ...\ndef one_step(\1) = one_step(",
            ),
            [
                "phases is not working: the first 2 steps had no train_step, optimizer",
                "step-record is not working",
            ],
        ),
        # The loop counts for itself.
        (
            (r"train_state.iteration \+= 1\s+iteration = train_state.iteration", "iteration += 1"),
            ["phases is not working: Megatron-LM's step number does not advance"],
        ),
    ],
    ids=["bypassed", "uncounted"],
)
def test_a_patch_that_fits_and_does_not_work_is_caught_in_the_first_steps(tmp_path, edit, faults):
    job = run(tmp_path, {LOOP: edit})
    assert len(job.losses) == 4 and job.states["phases"] == "applied"
    assert [job.output.count(fault) for fault in faults] == [1] * len(faults)
    assert "patches not working: phases" in job.output

"""A Core whose code has changed under the patches: the run says what it lost."""

import collections
import re
import shutil

import pytest

from tests import jobs, venvs
from tests.comparing import STOCK

pytestmark = pytest.mark.slow

LOOP = "training/training.py"


def states_in(output):
    """The banner names only the patches that are skipped, or applied with a remark."""
    notes = "; ".join(re.findall(r"(?m)^\[hotpath\]   (.*)", output))
    parts = re.split(r"(?:^|; )(\S+) (?=(?:applied|skipped) \()", notes)
    return collections.defaultdict(lambda: "applied", zip(parts[1::2], parts[2::2], strict=True))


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
    job.states = states_in(job.output)
    return job


def test_a_forks_edit_is_what_runs_unless_the_patch_is_forced(tmp_path):
    edit = {"core/models/common/embeddings/rope_utils.py": (r"t \* cos_", "t * cos_ * 9")}
    flags = ["--position-embedding-type", "rope", "--lr", 0.03]
    stock, patched, forced = (
        run(tmp_path / str(index), edit, *flags, *more)
        for index, more in enumerate([STOCK, [], ["--hotpath-enable", "rope-tables"]])
    )
    assert patched.losses == stock.losses != forced.losses
    assert re.match("skipped .*:_apply_rotary_pos_emb_bshd is not", patched.states["rope-tables"])
    assert forced.states["rope-tables"].startswith("applied (forced")


PRINT = r"import json; print('norm', json.dumps(grad_norm), type(grad_norm))\n\1"


@pytest.mark.parametrize(
    "edit",
    [
        {LOOP: (r"(?m)^( +)(?=is_first_iteration = False)", rf"\1{PRINT}")},
        {LOOP: (r"(?m)^( +)(?=if update_successful:)", rf"\1{PRINT}")},
        {LOOP: (r"(?m)^( +)(?=got_nan = False)", rf"\1{PRINT}")},
        {
            "core/optimizer/optimizer.py": (
                r"(?m)^( +)(?=should_skip_update = False)",
                rf"\1{PRINT}",
            )
        },
    ],
    ids=["train", "train_step", "training_log", "optimizer"],
)
def test_a_loop_that_is_edited_in_place_gets_real_floats(tmp_path, edit):
    job = run(tmp_path, edit)
    assert len(re.findall(r"(?m)^norm [\d.]+ <class 'float'>$", job.output)) == 4
    assert "is not the code that hotpath knows" in job.states["step-tail"]


def test_a_fork_that_catches_a_checks_error_gets_it_on_the_spot(tmp_path):
    catching = r"""\1import math
\1from megatron.core.rerun_state_machine import get_rerun_state_machine
\1try:
\1    get_rerun_state_machine().validate_result(torch.tensor(math.nan), torch.isnan, "mine")
\1except RuntimeError:
\1    print("caught")
\1"""
    edit = {"core/models/gpt/gpt_model.py": (r"(?m)^( +)(?=preproc_output = self)", catching)}
    job = run(tmp_path, edit, "--rerun-mode", "disabled")
    assert len(job.losses) == 4 and job.output.count("caught\n") >= 4 * 4


RENAMED = {LOOP: (r"\btrain_step\(", "one_step(")}


def test_a_renamed_function_takes_out_its_patch_and_those_that_need_it(tmp_path):
    job = run(tmp_path, RENAMED | {"core/package_info.py": (r"MINOR = \d+", "MINOR = 99")})
    assert job.states["phases"] == "skipped (megatron.training.training has no train_step)"
    assert job.states["step-record"] == "skipped (needs phases, which is skipped)"
    assert job.states["deferred-checks"] == "applied" and len(job.losses) == 4
    assert "patches skipped: phases" in job.output and not (tmp_path / "tb/hotpath").exists()
    assert job.output.partition("iteration        1/")[0].count("[hotpath]") <= 8
    assert job.output.count("is newer than any that hotpath is tested on") == 1


def test_a_log_with_other_parameters_costs_only_the_patches_that_read_them(tmp_path):
    wrapper = "\n_log = training_log\ndef training_log(*a, **k): return _log(*a, **k)\n"
    job = run(tmp_path, {LOOP: (r"\Z", wrapper)})
    assert "training_log takes no iteration" in job.states["timers"]
    assert job.states["late-logging"] == "applied"
    assert job.states["phases"] == job.states["step-record"] == "applied" and len(job.losses) == 4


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

"""What ran on stock Megatron runs on ours, in scripts that wrap it and catch its errors."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from tests import jobs
from tests.comparing import GATE, STOCK, TP
from tests.printed import audit, scalars

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).with_name("meddling.py")
FLAGS = [*jobs.SMALL, "--global-batch-size", 4, "--train-iters", 4, "--tensorboard-dir", "tb"]
FLAGS += ["--log-interval", 100]


def run(folder, how, *flags, ranks=1, env=None, **options):
    options |= {"script": SCRIPT, "ranks": ranks, "env": {"MEDDLE": how, **(env or {})}}
    return jobs.probe(folder, *FLAGS, *flags, **options)


def both(folder, how, *flags, audited=(), **options):
    stock = run(folder / "stock", how, *flags, *STOCK, **options)
    return stock, run(folder / "patched", how, *flags, *audited, **options)


def lines(job, start):
    return re.findall(rf"^{start}.*", job.output, re.MULTILINE)


def test_whoever_can_see_the_norm_gets_stocks_float_and_the_audit_names_them(tmp_path):
    flags = ["--train-iters", 10, "--clip-grad", 0.05]
    audited = ["--hotpath-audit-steps", "2-10"]
    stock, patched = both(tmp_path, "look_at_the_norm", *flags, audited=audited)
    seen = lines(stock, "seen by")
    assert len({line.split()[2] for line in seen}) == 7 and lines(patched, "seen by") == seen
    assert jobs.numbers(patched) == jobs.numbers(stock) and scalars(patched) == scalars(stock)
    waits = "".join(audit(patched, "host waits"))
    assert set(re.findall("read at once, because (.*) can see it", waits)) == {
        "__main__:users_wrapper",
        "a callback",
    }


def test_a_wrapper_costs_one_wait_while_it_is_there(tmp_path):
    job = run(tmp_path, "look_at_the_norm", "--train-iters", 11, plan={2: {"count_waits": True}})
    by_step = {step["step"]: step.get("waits") for step in job.steps[0]}
    assert [by_step[step][GATE] for step in range(2, 9)] == [2] * 7 and by_step[10] == {GATE: 1}


@pytest.mark.parametrize("how", ["catch_in_the_loss", "catch_around_the_step"])
def test_a_script_that_catches_a_checks_error_goes_on(tmp_path, how):
    audited = ["--hotpath-audit-steps", 2]
    stock, patched = both(tmp_path, how, "--rerun-mode", "disabled", audited=audited)
    assert lines(patched, "caught in") == lines(stock, "caught in") != []
    assert scalars(patched) == scalars(stock) and len(scalars(stock)["lm loss"]) == 4
    assert "may catch its error" in patched.output and "not working" not in patched.output


def test_a_planned_exit_writes_the_last_step_or_fails_as_on_stock(tmp_path):
    stock, patched = both(tmp_path / "fine", "nothing", "--exit-interval", 3)
    assert scalars(patched) == scalars(stock) and len(scalars(stock)["lm loss"]) == 3
    for job in both(tmp_path / "full", "fill_the_disk", "--exit-interval", 3, check=False):
        assert job.codes == [1] and "OSError: No space left on device" in job.output


def test_an_update_that_one_rank_skips_is_skipped_for_the_scheduler_and_the_checkpoint(tmp_path):
    flags = [*TP, "--log-interval", 1, "--save", "saved", "--save-interval", 3]
    stock, patched = both(tmp_path, "skip_an_update_on_rank_1", *flags, ranks=2)
    assert jobs.numbers(patched) == jobs.numbers(stock)
    for field in ("number of skipped iterations", "learning rate"):
        assert patched.logged(field) == stock.logged(field)
    assert list(patched.logged("number of skipped iterations").values()) == ["0", "0", "1", "0"]


def test_a_function_that_one_rank_wraps_makes_its_patch_step_aside_on_all(tmp_path):
    stock, patched = both(tmp_path, "wrap_on_rank_1_after_start_up", *TP, ranks=2)
    assert jobs.numbers(patched) == jobs.numbers(stock)
    assert re.search(r"deferred-checks +skipped .*should_run_forward_backward", patched.outputs[0])
    assert re.search(r"one-broadcast +skipped .*get_batch_on_this_tp_rank", patched.outputs[0])


def test_a_time_limit_that_a_callback_overruns_stops_the_job_at_stocks_step(tmp_path):
    flags = ["--exit-duration-in-mins", 30, "--train-iters", 6]
    stock, patched = both(tmp_path, "pause_after_step_3", *flags, ranks=2)
    assert [len(steps) for steps in (*stock.steps, *patched.steps)] == [3] * 4


def test_a_first_step_goes_on_if_its_gradients_are_finite(tmp_path):
    stock, patched = both(tmp_path, "poison_a_first_check")
    assert jobs.numbers(patched) == jobs.numbers(stock) and len(patched.steps[0]) == 4


@pytest.mark.parametrize(
    ("variables", "difference"),
    [
        (
            {"HOTPATH_DISABLE": "timers"},
            "rank 1 started with timers off, but rank 0 with timers",
        ),
        ({"HOTPATH_DISABLE": "all"}, "more differences)"),
        ({"HOTPATH_AUDIT_STEPS": "3"}, "rank 1 started with --hotpath-audit-steps 3-3, but"),
    ],
    ids=["one", "all", "audit"],
)
def test_ranks_with_different_patches_stop_with_one_line(tmp_path, variables, difference):
    env = {"ONLY_ON_RANK_1": json.dumps(variables), "MEDDLE": "nothing"}
    job = jobs.run(tmp_path, *FLAGS, script=[SCRIPT], env=env, forked=True, check=False)
    assert job.codes == [2, 2] and "Traceback" not in job.output
    assert all(difference in output.splitlines()[-1] for output in job.outputs)


def test_timing_at_level_2_adds_only_the_tags_that_the_docs_name(tmp_path):
    flags = ["--timing-log-level", 2, "--log-timers-to-tensorboard", "--log-interval", 2]
    stock, patched = map(scalars, both(tmp_path, "nothing", *flags))
    page = (jobs.ROOT / "docs/patches.md").read_text()
    assert stock.keys() < patched.keys()
    assert not [tag for tag in patched.keys() - stock.keys() if f"`{tag}`" not in page]


def test_the_audit_lists_the_loaders_workers(tmp_path):
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    builder = IndexedDatasetBuilder(str(tmp_path / "text.bin"), dtype=np.uint16)
    for document in np.random.default_rng(0).integers(256, size=(400, 20), dtype=np.uint16):
        builder.add_document(document, [len(document)])
    builder.finalize(str(tmp_path / "text.idx"))
    flags = [flag for flag in FLAGS if flag != "--mock-data"]
    flags += ["--data-path", tmp_path / "text", "--split", "1,0,0", "--train-iters", 20]
    flags += ["--num-workers", 2, "--no-mmap-bin-files", "--exit-signal-handler"]
    flags += ["--hotpath-audit-steps", "3-6"]
    stock, patched = (
        jobs.probe(tmp_path / name, *flags, *more, ranks=1)
        for name, more in {"stock": STOCK, "patched": []}.items()
    )
    assert jobs.numbers(patched) == jobs.numbers(stock)
    for job in (stock, patched):
        assert "file calls: none" not in job.output and "Not audited" not in job.output
        (opens,) = [site for site in audit(job, "in loader workers") if site.startswith("  open")]
        assert int(re.search(r"x(\d+)", opens)[1]) >= 3 * 4 * 4  # 4 documents in each sample
        assert f"path: {tmp_path}/text.bin" in opens and "--no-mmap-bin-files" in opens
    (gate,) = audit(patched, "host waits")
    assert "The one read that a step needs" in gate

"""The flags that real jobs run with: however a job ends, its logs are stock's."""

import pytest

from tests import comparing, production
from tests.comparing import GATE
from tests.functional_tests.test_other_scripts import both, run

pytestmark = [pytest.mark.slow, pytest.mark.full]

EVALUATION = ["--eval-interval", 3, "--eval-iters", 1]


def with_wandb(folder, how, *flags, **options):
    env = production.environment(folder)
    return both(folder, how, *production.FLAGS, *flags, env=env, plan=comparing.COUNT, **options)


def test_an_evaluation_and_a_planned_exit(tmp_path):
    flags = [*comparing.TP, *EVALUATION, "--train-iters", 9, "--exit-interval", 7]
    stock, patched = with_wandb(tmp_path, "nothing", *flags, "--log-interval", 5, ranks=2)
    production.assert_logged_alike(stock, patched, range(1, 8))
    assert "lm loss validation" in production.wandb_rows(patched)[2]
    for steps in patched.steps:
        assert [steps[index]["waits"] for index in (3, 4)] == [{GATE: 1}, {GATE: 2}]


def test_a_script_that_logs_to_wandb_itself_and_then_crashes(tmp_path):
    flags = ["--train-iters", 8]
    stock, patched = with_wandb(
        tmp_path, "log_to_wandb_and_crash", *flags, check=False, forked=False
    )
    assert all("ZeroDivisionError" in job.output for job in (stock, patched))
    production.assert_logged_alike(stock, patched, range(1, 7))
    mine = [row.get("mine") for row in production.wandb_rows(patched)]
    assert mine == [None, "2", None, "4", "5", None]


def test_wandb_gets_real_numbers_without_late_logging(tmp_path):
    without = ["--hotpath-disable", "late-logging"]
    production.assert_logged_alike(*with_wandb(tmp_path, "nothing", audited=without), range(1, 5))


@pytest.mark.parametrize(
    ("where", "last_step"),
    [("forward", 3), ("evaluation", 3), ("the update", 4), ("a long step's update", 3)],
)
def test_a_signal_to_one_rank_stops_all_with_a_checkpoint(tmp_path, where, last_step):
    flags = ["--exit-signal-handler", "--train-iters", 6, "--save", "saved", "--save-interval", 99]
    flags += EVALUATION if where == "evaluation" else []
    job = run(tmp_path, "signal_rank_1", *flags, ranks=2, env={"SIGNAL_IN": where})
    assert "exiting program after receiving SIGTERM" in job.output
    assert (tmp_path / "saved/latest_checkpointed_iteration.txt").read_text() == str(last_step)
    assert [len(steps) for steps in job.steps] == [last_step] * 2

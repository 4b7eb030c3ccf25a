import pytest

from megatron.hotpath.formats.known_sites import explain

TRAIN = ("/opt/Megatron-LM/megatron/training/training.py", "train")
CHECK_GRADS = ("megatron/core/distributed/param_and_grad_buffer.py", "check_grads")
RERUN = "megatron/core/rerun_state_machine.py"
VALIDATE = (RERUN, "RerunStateMachine.validate_result")
LOG = (TRAIN[0], "training_log")


@pytest.mark.parametrize(
    ("stack", "cause", "patch"),
    [
        ([CHECK_GRADS, VALIDATE, (RERUN, "_get_validation_call_info")], "file_io", "call-info"),
        ([TRAIN, CHECK_GRADS, VALIDATE], "host_sync", "deferred-checks"),
        ([TRAIN], "host_sync", "step-tail"),
        ([TRAIN, ("/usr/lib/torch/_tensor.py", "__format__")], "host_sync", "step-tail"),
        ([TRAIN, LOG, ("tensorboard/writer.py", "add_scalar")], "host_sync", "late-logging"),
        ([TRAIN, LOG, ("megatron/core/timers.py", "stop")], "host_sync", "timers"),
    ],
)
def test_the_innermost_site_names_the_patch(stack, cause, patch):
    site = explain(stack, cause)
    assert site.patch == patch
    assert patch in site.advice


def test_the_read_at_the_gate_stays():
    site = explain([TRAIN, (RERUN, "should_run_forward_backward")], "host_sync")
    assert site.patch is None
    assert "needed" in site.advice


@pytest.mark.parametrize(
    ("stack", "cause"),
    [
        ([TRAIN, ("my_model.py", "forward")], "host_sync"),
        ([TRAIN], "file_io"),
        ([CHECK_GRADS, ("megatron/hotpath/patches/deferred_checks.py", "flush")], "host_sync"),
        ([("my_timers.py", "start")], "host_sync"),
        ([], "file_io"),
    ],
)
def test_a_users_own_call_is_not_put_down_to_megatron(stack, cause):
    assert explain(stack, cause) is None

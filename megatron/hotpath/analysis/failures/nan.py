"""Explains a job that stopped for a NaN or an Inf."""

from dataclasses import replace

from megatron.hotpath.analysis.failures.failure import Failure, NanFacts, StepNumbers
from megatron.hotpath.formats import nan
from megatron.hotpath.formats.phases import Phase
from megatron.hotpath.formats.pulse import Heartbeat
from megatron.hotpath.liveness import nan_account
from megatron.hotpath.liveness.pulses import Job

_NO_DETAIL = "These files do not say which rank saw it. The job's log does, at `Unexpected result`."


def of_origin(origin: nan.Origin) -> Failure:
    account = nan_account.of(origin)
    facts = NanFacts(
        origin.shown_by,
        origin.ranks,
        origin.birth.value if origin.birth else None,
        origin.came_back,
        origin.microbatch,
        origin.samples,
        origin.parameters.names,
        [StepNumbers(row.step, row.loss, row.grad_norm, row.loss_scale) for row in origin.history],
    )
    return Failure(
        "nan",
        account.rank,
        origin.step or None,
        account.phase,
        account.where,
        account.evidence,
        account.advice,
        account.module,
        nan=facts,
    )


def of_the_ending(job: Job) -> Failure | None:
    """Recognise Megatron's stop for a failed check, in files that do not name the check."""
    heartbeats = job.heartbeats.values()
    if any(each.failure and not each.failure.stack for each in heartbeats):  # the value was finite
        return None
    if any(each.loop for each in heartbeats):  # another loop has its own exit codes
        return None
    codes = {each.exit_code for each in heartbeats}
    if nan.CAME_BACK_CODE in codes:
        how = "It came back in a rerun, so Megatron saved a checkpoint and left with exit code 16."
    elif nan.STOP_CODE in codes:
        how = "Megatron left with exit code 17."
    elif any(map(_saved_with_no_folder, heartbeats)):
        how = "It came back in a rerun, and Megatron then tried to save, with no folder for it."
    else:
        return None
    evidence = f"A check for NaN or Inf stopped the job before the update. {how} {_NO_DETAIL}"
    return Failure("nan", None, job.step, None, None, evidence, nan_account.RESUME_TO_TELL)


def _saved_with_no_folder(heartbeat: Heartbeat) -> bool:
    """Return whether `train` itself began a save with no path, which only a failed check causes."""
    if (error := heartbeat.failure) is None or not error.text.startswith("TypeError"):
        return False
    functions = {frame.rpartition(" in ")[2] for frame in error.stack}
    return (
        "os.PathLike object, not NoneType" in error.text
        and {"train", "save_checkpoint_and_time"} <= functions
        and "checkpoint_and_decide_exit" not in functions
    )


def of_a_raised_check(failure: Failure, job: Job) -> Failure:
    """Explain a check that raised on the spot, which no rerun follows."""
    advice = nan_account.RESUME_TO_TELL
    if failure.phase == Phase.EVALUATION.key:
        advice = "Look at the validation data, and at whether the last update spoiled the weights."
        if any(each.loop for each in job.heartbeats.values()):  # RL scores its rollouts that way
            advice = advice.replace("the validation data", "the data of that forward-only pass")
    return replace(failure, advice=advice)

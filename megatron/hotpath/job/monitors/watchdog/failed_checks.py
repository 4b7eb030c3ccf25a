"""Notes the failed check for which Megatron's rerun state machine has stopped the job.

That stop raises no error of its own. It ends in exit code 16 or 17, or in a save that fails if the
job has no --save. This needs none of our patches on the checks, so it works on a fork too.
"""

import contextlib
import sys
import time

from megatron.hotpath.base import redaction
from megatron.hotpath.formats import nan, pulse
from megatron.hotpath.formats.phases import Phase
from megatron.hotpath.job.monitors.watchdog.progress import Progress
from megatron.hotpath.job.step import phases
from megatron.hotpath.job.step.check_queue import is_non_finite


def note(heartbeat: pulse.Heartbeat, progress: Progress) -> None:
    """Call this when the training loop has ended with an error or an exit code."""
    module = sys.modules.get("megatron.core.rerun_state_machine")
    machine = getattr(module, "_GLOBAL_RERUN_STATE_MACHINE", None)
    if machine is None or heartbeat.nan:
        return
    with contextlib.suppress(AttributeError, RuntimeError):  # a fork's machine, or a CUDA error
        saving = machine.state.name == "WILL_RERUN_FROM_CHECKPOINT"
        if heartbeat.exit_code not in nan.EXIT_CODES and not (
            saving and machine.first_iteration_complete
        ):
            return
        if progress.failure:
            progress.failure.secondary = True
        if not machine.rerun_requested:
            return
        check = redaction.without_own_secrets(str(machine.failed_validation_call.caller.message))
        if is_non_finite(machine.initial_result):
            heartbeat.nan = nan.Origin(phases.step, "check", [heartbeat.rank], check)
            if machine.checkpoint_requested:
                heartbeat.nan.came_back = True
        else:
            text = f'Megatron stopped the job for a finite value that failed its check "{check}".'
            progress.failure = pulse.Failure(
                text, phases.step, Phase.GATE.key, time.time(), [], False
            )

"""`--hotpath-audit-steps`: every file call and host wait in those steps, with its stack.

Nothing is wrapped or watched before the first of them, and nothing is left after the last.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from megatron.hotpath.base import console, settings
from megatron.hotpath.engine import Patch
from megatron.hotpath.job.patches.step_phases import listening
from megatron.hotpath.job.step import phases


@contextlib.contextmanager
def _auditing(args: Any) -> Iterator[None]:
    if (steps := settings.current.audit_steps) is None:
        yield
        return
    from megatron.hotpath.job.recording.audit.window import AuditWindow

    if steps[-1] <= args.iteration or steps[0] > args.train_iters:
        console.say(
            f"nothing will be audited: --hotpath-audit-steps is {steps[0]}-{steps[-1]}, "
            f"and this run does steps {args.iteration + 1}-{args.train_iters}"
        )
    window = AuditWindow(steps)
    phases.listeners.append(window)  # and not through `listening`, because it leaves early
    try:
        yield
    finally:
        window.close()


PATCH = Patch(
    name="audit",
    reason="Lists the file calls and host waits in the steps that --hotpath-audit-steps names.",
    swaps=(listening(_auditing),),
    requires=("phases",),
    asked_by=("--hotpath-audit-steps",),
)
